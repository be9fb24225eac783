"""The user's own data: CSV, JSON Lines, plain text, and folders of these or of images."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchparity.common.errors import UsageError
from torchparity.common.files import read_text
from torchparity.common.tables import column_name, read_table
from torchparity.data import images
from torchparity.workflows.finetune.corpus import Corpus, Examples, columns, label_text
from torchparity.workflows.finetune.tasks import IMAGES, LANGUAGE, Setup

_TABLES, _JSON, _TEXTS = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json"), (".txt", ".md", ".rst", ".raw", "")
_IMAGES_CHECKED = 2000

_Record = tuple[str, dict[str, Any]]  # with its place in the file


def load(path: Path, setup: Setup) -> Corpus:
    notes: list[str] = []
    if not path.is_dir():
        return Corpus(_file(path, setup, notes), None, notes)
    train, held_out = (_split(path, names) for names in (images.TRAIN_NAMES, images.EVALUATION_NAMES))
    if train is None:
        return Corpus(_part(path, setup, notes), None, notes)
    return Corpus(_part(train, setup, notes), _part(held_out, setup, notes) if held_out else None, notes)


def _split(folder: Path, names: tuple[str, ...]) -> Path | None:
    files = {path.stem.casefold(): path for path in sorted(folder.iterdir()) if path.is_file()}
    known = {stem: path for stem, path in files.items() if path.suffix.lower() in (*_TABLES, *_JSON, *_TEXTS)}
    return next((known[name] for name in names if name in known), None) or images.split_folder(folder, names)


def _part(path: Path, setup: Setup, notes: list[str]) -> Examples:
    if not path.is_dir():
        return _file(path, setup, notes)
    if setup.task == IMAGES:
        files, labels = zip(*images.labelled(path), strict=True)
        return _pictures(list(files), [label_text(label) for label in labels])
    texts = [file for file in images.visible_files(path) if file.suffix.lower() in _TEXTS]
    if setup.task != LANGUAGE:
        texts = [file for file in texts if file.parent != path]
    if not texts:
        layout = "text files" if setup.task == LANGUAGE else "text files in a folder for each class"
        raise UsageError(f"{path} has neither train.csv, train.jsonl nor {layout}")
    classes = [] if setup.task == LANGUAGE else [label_text(file.relative_to(path).parts[0]) for file in texts]
    return Examples(lambda index: (read_text(texts[index]),), range(len(texts)), classes)


def _pictures(files: list[Path], labels: list[str]) -> Examples:
    for file in files[:: 1 + len(files) // _IMAGES_CHECKED]:
        images.check(file)
    return Examples(lambda index: images.read(files[index]), range(len(files)), labels)


def _file(path: Path, setup: Setup, notes: list[str]) -> Examples:
    suffix = path.suffix.lower()
    if suffix in _TEXTS and setup.task == LANGUAGE:
        return Examples.of([(read_text(path),)])
    if suffix not in (*_TABLES, *_JSON, ".txt"):
        raise UsageError(f"{path} is not a kind of file for {setup.task}; save it as CSV or JSON Lines")
    records = list(_json_records(path) if suffix in _JSON else _table_records(path, setup, notes))
    if not records:
        raise UsageError(f"{path} has no examples")
    inputs, labels = [], []
    input_columns, label_column = columns({key: 0 for _, record in records for key in record}, setup, str(path))
    for place, record in records:
        for name in filter(None, (*input_columns, label_column)):
            value = record.get(name)
            if isinstance(value, list | dict):
                raise UsageError(f"{path}, {place}: {name!r} must be one value, not a {type(value).__name__}")
            if value is None or (name == label_column and not label_text(value)):
                raise UsageError(f"{path}, {place}: there is no value for {name!r}")
        inputs.append(tuple(str(record[name]).encode(errors="replace").decode() for name in input_columns))
        labels += [label_text(record[label_column])] if label_column else []
    if setup.task == IMAGES:
        return _pictures([path.parent / name.replace("\\", "/") for (name,) in inputs], labels)
    return Examples.of(inputs, labels)


def _json_records(path: Path) -> Iterator[_Record]:
    """An object on each line, or one list of them."""
    text = read_text(path)
    is_list = text.lstrip().startswith("[")
    for line, piece in [(1, text)] if is_list else enumerate(text.split("\n"), 1):
        if not piece.strip() or piece.lstrip().startswith(("#", "//")):
            continue
        try:
            value = json.loads(piece)
        except (ValueError, RecursionError) as error:
            where = f"{path}, line {line + getattr(error, 'lineno', 1) - 1}"
            raise UsageError(f"{where}: not JSON: {getattr(error, 'msg', 'too deep or long')}") from None
        for number, record in enumerate(value, 1) if is_list else [(line, value)]:
            place = f"{'example' if is_list else 'line'} {number}"
            if not isinstance(record, dict):
                raise UsageError(f'{path}, {place}: each example must be an object, as in {{"text": "..."}}')
            yield place, record


def _table_records(path: Path, setup: Setup, notes: list[str]) -> Iterator[_Record]:
    def is_header(cells: list[str]) -> bool:
        try:
            return bool(columns(cells, setup, ""))
        except UsageError:
            return False

    table = read_table(path, is_header, free_text=True)
    if (header := table.header or next(iter(table.rows), None)) is None:
        return
    inputs, label = columns(header.cells, setup, str(path))
    for name in filter(None, [*inputs, label]):
        if table.names.count(column_name(name)) > 1:
            raise UsageError(f"{path}, line {header.line}: two columns are called {name!r}")
    padded = ((row, row.cells + [""] * len(header.cells)) for row in table.rows if row.cells != header.cells)
    records = [(row, dict(zip(header.cells, cells, strict=False))) for row, cells in padded]
    # A text may begin with a hashtag. A comment has a space after its mark, and no label that an example has.
    marked = {row.line for row, _ in records if label and re.match(r"#+(\s|$)", row.cells[0])}
    labels = {record.get(label or "") for row, record in records if row.line not in marked}
    comments = [row.line for row, record in records if row.line in marked and record[label or ""] not in labels]
    if comments:
        notes.append(f"{path}: left out {len(comments)} row(s) as comments, from line {comments[0]}")
    for row, record in records:
        if row.line not in marked or record[label or ""] in labels:
            table.values(row)  # This refuses a row that has too many cells.
            yield f"line {row.line}", record
