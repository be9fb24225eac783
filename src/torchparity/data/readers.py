"""The files of ``--data``, read one example at a time. An example that cannot be read is an error that names it."""

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from torchparity.common.errors import UsageError, describe, unknown
from torchparity.common.files import read_lines
from torchparity.common.tables import column_name, read_table
from torchparity.data import images
from torchparity.models.examples import Example, Sound

_PAIRS = (("sentence1", "sentence2"), ("question", "context"), ("premise", "hypothesis"), ("query", "passage"))
_TEXTS = ("text", "sentence", "prompt", "review", "content", "question", "input")
_LABELS = ("label", "labels")
_Records = Iterator[tuple[str, Mapping[str, Any]]]


@dataclass
class Source:
    path: Path
    columns: Sequence[str] = ()
    label_column: str | None = None
    notes: dict[str, None] = field(default_factory=dict)

    def check(self) -> None:
        """Before any case runs: read it all, or of a folder's images only their beginnings."""
        if not self.path.is_dir():
            count = sum(1 for _ in self.examples())
        else:
            files = [
                path for path in images.visible_files(self.path) if path.suffix.lower() in (*images.SUFFIXES, ".wav")
            ]
            count = len([(_sound if path.suffix.lower() == ".wav" else images.check)(path) is None for path in files])
        if not count:
            raise UsageError(f"{self.path} has no examples")

    def examples(self) -> Iterator[Example]:
        suffix = self.path.suffix.lower()
        records = {".csv": _table, ".tsv": _table, ".jsonl": _json_lines, ".ndjson": _json_lines, ".parquet": _parquet}
        if self.path.is_dir():
            return _folder(self)
        if suffix in records:
            return _from_records(self, records[suffix](self))
        if suffix in (".npz", ".safetensors"):
            return _arrays(self)
        if suffix in (".txt", ".text", ""):
            lines = ((number, line.strip()) for number, line in read_lines(self.path))
            return (Example(f"{self.path}, line {number}", line) for number, line in lines if line)
        raise UsageError(
            f"--data cannot read {self.path}: it takes .txt, .csv, .tsv, .jsonl, .parquet, .npz, .safetensors, "
            "a folder of images or WAV files, or file.py:function"
        )


def _table(source: Source) -> _Records:
    known = {*map(column_name, source.columns)} or {*_TEXTS, *_LABELS, *(name for pair in _PAIRS for name in pair)}
    table = read_table(source.path, lambda cells: bool(known & set(map(column_name, cells))), free_text=True)
    if table.header is None:
        table = read_table(source.path, lambda cells: True, free_text=True)
    for row in table.rows:
        if row.is_comment and len(row.cells) == 1 < len(table.names):
            source.notes[f"rows of {source.path} that have only a cell beginning with # were taken for comments"] = None
        else:
            yield f"{source.path}, line {row.line}", table.values(row)


def _json_lines(source: Source) -> _Records:
    for number, line in read_lines(source.path):
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            try:
                record = json.loads(line)
            except ValueError as error:
                raise UsageError(f"{source.path}, line {number} is not JSON: {error}") from None
            yield f"{source.path}, line {number}", record if isinstance(record, dict) else {"text": record}


def _parquet(source: Source) -> _Records:
    import pyarrow.parquet

    try:
        rows = (row for part in pyarrow.parquet.ParquetFile(source.path).iter_batches(256) for row in part.to_pylist())
        yield from ((f"{source.path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"cannot read {source.path} as Parquet: {describe(error, 150)}") from None


def _columns(source: Source, names: Sequence[str]) -> tuple[Sequence[str], str | None]:
    for name in (*source.columns, *filter(None, [source.label_column])):
        if column_name(name) not in names:
            raise unknown("column", name, names, str(source.path))
    label = column_name(source.label_column or "") or next((name for name in _LABELS if name in names), None)
    others = [name for name in names if name != label]
    usual = (list(each) for each in (*_PAIRS, *([name] for name in _TEXTS)) if set(each) <= set(others))
    chosen = [*map(column_name, source.columns)] or next(usual, others if len(others) == 1 else [])
    if not chosen:
        raise UsageError(f"{source.path} has the columns {', '.join(names)}; name the model's input with --column")
    return chosen, label


def _from_records(source: Source, records: _Records) -> Iterator[Example]:
    chosen, label = None, None
    for where, raw in records:
        record = {column_name(str(name)): value for name, value in raw.items()}
        if chosen is None:
            chosen, label = _columns(source, list(record))
        for name in filter(None, (*chosen, label)):
            if record.get(name) in (None, ""):
                raise UsageError(f"{where}: {name!r} is empty")
        values = [record[name] for name in chosen]
        is_text = len(values) <= 2 and all(isinstance(value, str) for value in values)
        value = (values[0] if len(values) == 1 else tuple(values)) if is_text else values
        yield Example(where, value, record[label] if label else None)


def _folder(source: Source) -> Iterator[Example]:
    """A subfolder's name is the label of the files in it."""
    for path in images.visible_files(source.path):
        label = path.relative_to(source.path).parts[0] if path.parent != source.path else None
        if path.suffix.lower() in images.SUFFIXES:
            yield Example(str(path), images.read(path), label, picture=path)
        elif path.suffix.lower() == ".wav":
            yield Example(str(path), _sound(path), label)
        elif len(source.notes) < 5:
            source.notes[f"{path} is neither an image nor a WAV file, and was left out"] = None


def _sound(path: Path) -> Sound:
    from scipy.io import wavfile

    try:
        rate, samples = wavfile.read(path)
    except Exception as error:
        raise UsageError(f"cannot read the sound {path}: {describe(error, 100)}") from None
    if samples.dtype.kind == "f":
        return Sound(samples, rate)
    half = 2 ** (8 * samples.itemsize - 1)
    return Sound((samples.astype(np.float32) - half * (samples.dtype.kind == "u")) / half, rate)


def _arrays(source: Source) -> Iterator[Example]:
    """Each array has a row for each example, and the name of an argument."""
    try:
        with ExitStack() as files:
            arrays = (_npz if source.path.suffix.lower() == ".npz" else _safetensors)(source.path, files)
            if len({count for count, _ in arrays.values()}) != 1:
                counts = ", ".join(f"{name} has {count}" for name, (count, _) in arrays.items()) or "there are none"
                raise UsageError(f"{source.path}: all arrays must have one row for each example, but {counts}")
            label = source.label_column or next((name for name in _LABELS if name in arrays), "")
            for number, row in enumerate(zip(*(rows for _, rows in arrays.values()), strict=True), 1):
                values = dict(zip(arrays, row, strict=True))
                own = values.pop(label, None)
                is_class = own is not None and not own.ndim
                yield Example(f"{source.path}, row {number}", values, own.item() if is_class else None)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot read {source.path}: {describe(error, 150)}") from None


def _npz(path: Path, files: ExitStack) -> dict[str, tuple[int, Iterator[Any]]]:
    archive = files.enter_context(zipfile.ZipFile(path))

    def rows(name: str) -> tuple[int, Iterator[Any]]:
        member, layout = files.enter_context(archive.open(name)), np.lib.format
        read_header = (
            layout.read_array_header_1_0 if layout.read_magic(member)[0] == 1 else layout.read_array_header_2_0
        )
        (count, *shape), is_fortran, dtype = read_header(member)
        if is_fortran or dtype.hasobject:  # NumPy reads the first whole, and refuses the second, which is a pickle.
            return count, iter(layout.read_array(archive.open(name), allow_pickle=False))
        size = dtype.itemsize * int(np.prod(shape))
        return count, (np.frombuffer(member.read(size), dtype).reshape(shape).copy() for _ in range(count))

    return {name.removesuffix(".npy"): rows(name) for name in archive.namelist()}


def _safetensors(path: Path, files: ExitStack) -> dict[str, tuple[int, Iterator[Any]]]:
    import safetensors

    file = files.enter_context(safetensors.safe_open(path, "pt"))

    def rows(array: Any) -> tuple[int, Iterator[Any]]:
        return array.get_shape()[0], (array[row : row + 1][0] for row in range(array.get_shape()[0]))

    return {name: rows(file.get_slice(name)) for name in file.keys()}  # noqa: SIM118
