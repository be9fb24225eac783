"""The user's own data: CSV, JSON Lines, plain text, and folders of these or of images."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchparity.errors import UsageError
from torchparity.experiments.finetune.corpus import Corpus, Examples, columns, label_text
from torchparity.experiments.finetune.tasks import IMAGES, LANGUAGE, Setup
from torchparity.experiments.training import images
from torchparity.files import read_rows, read_text

_TABLES, _JSON, _TEXTS = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json"), (".txt", ".md", ".rst", ".raw", "")
_IMAGES_CHECKED = 2000
_TITLE_ROWS = 10

_Record = tuple[int, dict[str, Any]]  # with its line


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
    for line, record in records:
        for name in filter(None, (*input_columns, label_column)):
            value = record.get(name)
            if isinstance(value, list | dict):
                raise UsageError(f"{path}, line {line}: {name!r} must be one value, not a {type(value).__name__}")
            if value is None or (name == label_column and not label_text(value)):
                raise UsageError(f"{path}, line {line}: there is no value for {name!r}")
        inputs.append(tuple(str(record[name]).encode(errors="replace").decode() for name in input_columns))
        labels += [label_text(record[label_column])] if label_column else []
    if setup.task == IMAGES:
        return _pictures([path.parent / name.replace("\\", "/") for (name,) in inputs], labels)
    return Examples.of(inputs, labels)


def _json_records(path: Path) -> Iterator[_Record]:
    """One object after another, on a line each or not, or a list of them."""
    text, decoder, position, line = read_text(path), json.JSONDecoder(), 0, 1
    while position < len(text):
        end = position + 1
        if text.startswith(("#", "//"), position):
            end = text.find("\n", position) % (len(text) + 1)
        elif not text[position].isspace() and text[position] not in "[],":
            try:
                record, end = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                raise UsageError(
                    f"{path}, line {line}: not JSON: {getattr(error, 'msg', 'too deep or long')}"
                ) from None
            if not isinstance(record, dict):
                raise UsageError(f'{path}, line {line}: each example must be an object, as in {{"text": "..."}}')
            yield line, record
        line, position = line + text.count("\n", position, end), end


def _table_records(path: Path, setup: Setup, notes: list[str]) -> Iterator[_Record]:
    rows = read_rows(path)
    start = 0
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        with suppress(UsageError):
            columns(row.cells, setup, "")
            start = index
            break
    if not rows:
        return
    header = rows[start].cells
    for name in filter(None, columns(header, setup, str(path))[0] + [columns(header, setup, "")[1]]):
        if header.count(name) > 1:
            raise UsageError(f"{path}, line {rows[start].line}: two columns are called {name!r}")
    for line, cells in rows[start + 1 :]:
        if any(cells[len(header) :]):
            raise UsageError(f"{path}, line {line}: more cells than the header has columns; put the text in quotes")
        if cells != header:
            yield line, dict(zip(header, cells + [""] * len(header), strict=False))
    # A text may begin with a hashtag, so the reader should know that such rows were not used.
    kept = {row.line + offset for row in rows for offset in range(1 + "".join(row.cells).count("\n"))}
    lines = enumerate(read_text(path).split("\n"), 1)
    left = [n for n, text in lines if n > rows[start].line and n not in kept and text.lstrip(' \t"').startswith("#")]
    if left:
        notes.append(f"{path}: left out {len(left)} row(s) that begin with #, as comments, from line {left[0]}")
