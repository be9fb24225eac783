"""The files of ``--data``, read one example at a time. An example that cannot be read is an error that names it."""

import functools
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from torchparity.common.errors import UsageError, describe, unknown
from torchparity.data import images, numbers, records, text
from torchparity.data.columns import LABELS, Columns
from torchparity.models.examples import Example, Sound

_LOUDEST = 16  # A WAV file of floats may overshoot 1, but not by this much.


@dataclass
class Source:
    path: Path
    columns: Sequence[str] = ()
    label_column: str | None = None
    encoding: str | None = None
    notes: dict[str, None] = field(default_factory=dict)
    arguments: Collection[str] = ()  # of the model

    def check(self) -> None:
        """Before any case runs: read it all, or of a folder's images only their beginnings."""
        if not sum(1 for _ in (_folder(self, images.check) if self.path.is_dir() else self.examples())):
            raise UsageError("; ".join([f"{self.path} has no examples", *self.notes]))
        if self._is_table and all(map(numbers.readings_of, self._texts())):
            for example in self.examples():
                self.numbers(example)

    def examples(self) -> Iterator[Example]:
        suffix = self.path.suffix.lower()
        if self.path.is_dir():
            return _folder(self, images.read)
        if suffix in records.SUFFIXES:
            columns = Columns(self.columns, self.label_column)
            return map(_as_text, records.examples(self.path, columns, self.encoding, self.notes))
        if suffix in (".npz", ".safetensors"):
            return _arrays(self)
        if suffix in (".txt", ".text", ""):
            return _lines(self)
        raise UsageError(
            f"--data cannot read {self.path}: it takes .txt, .csv, .tsv, .jsonl, .parquet, .npz, .safetensors, "
            "a folder of images or WAV files, or file.py:function"
        )

    def numbers(self, example: Example) -> list[Any]:
        """An example's cells, for a model that takes them as they are."""
        return [
            numbers.parse(cell, example.where, lambda: self._decimal_marks, self._usual_mark)
            if isinstance(cell, str)
            else cell
            for cell in _cells(example)
        ]

    @property
    def _is_table(self) -> bool:
        return self.path.is_file() and self.path.suffix.lower() in (".csv", ".tsv")

    @functools.cached_property
    def _usual_mark(self) -> str | None:
        """Semicolons come from the countries that write twelve thousand as 12.000."""
        return None if self._is_table and ";" in text.read(self.path, self.encoding) else "."

    @functools.cached_property
    def _decimal_marks(self) -> set[str]:
        return numbers.decimal_marks(self._texts())

    def _texts(self) -> Iterator[str]:
        return (cell for example in self.examples() for cell in _cells(example) if isinstance(cell, str))


def _lines(source: Source) -> Iterator[Example]:
    """Spreadsheets also save a table as .txt, and its rows are not texts."""
    advice = "a .txt file holds one text a line. If it is a table, call it .csv or .tsv"
    if source.columns or source.label_column:
        raise UsageError(f"{source.path} has no columns to choose from: {advice}")
    for number, line in enumerate(map(str.strip, text.lines(source.path, source.encoding)), 1):
        cells = re.split("[\t,;|]", line) if number == 1 else []
        if len(cells) > 1 and Columns().count_known(cells) >= (1 if "\t" in line else 2):
            raise UsageError(f"{source.path}, line 1 looks like a header, but {advice}")
        if line:
            yield Example(f"{source.path}, line {number}", line)


def _as_text(example: Example) -> Example:
    """One or two cells of text are a text or a pair."""
    cells = example.value
    if len(cells) > 2 or not all(isinstance(cell, str) for cell in cells):
        return example
    return replace(example, value=cells[0] if len(cells) == 1 else tuple(cells))


def _cells(example: Example) -> Sequence[Any]:
    return [example.value] if isinstance(example.value, str) else example.value


def _folder(source: Source, read_image: Callable[[Path], Any]) -> Iterator[Example]:
    """A subfolder's name is the label of the files in it."""
    for path in images.files_of(source.path, (*images.SUFFIXES, ".wav"), source.notes):
        label = path.relative_to(source.path).parts[0] if path.parent != source.path else None
        if path.suffix.lower() == ".wav":
            yield Example(str(path), _sound(path), label)
        else:
            yield Example(str(path), read_image(path), label, picture=path)


def _sound(path: Path) -> Sound:
    from scipy.io import wavfile

    try:
        rate, samples = wavfile.read(path)
    except Exception as error:
        raise UsageError(f"cannot read the sound {path}: {describe(error, 100)}") from None
    if not samples.size:
        raise UsageError(f"the sound {path} has no samples")
    if samples.dtype.kind == "f":
        if not np.abs(samples).max() <= _LOUDEST:
            raise UsageError(f"the sound {path} has floats up to {np.abs(samples).max():g}; scale them to -1 to 1")
        return Sound(samples.astype(np.float32), rate)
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
            usual = (name for name in arrays if name.casefold() in LABELS and name not in source.arguments)
            label = source.label_column or next(usual, "")
            if label and label not in arrays:
                raise unknown("array", label, arrays, str(source.path))
            for number, row in enumerate(zip(*(rows for _, rows in arrays.values()), strict=True), 1):
                values = dict(zip(arrays, row, strict=True))
                own = values[label] if label in source.arguments else values.pop(label, None)
                if own is not None and len(own.reshape(-1)) != 1:
                    source.notes[f"{source.path}: {label} is not one class for each example, and was left out"] = None
                    own = None
                if isinstance(own, np.ndarray | np.generic) and own.dtype.kind == "S":
                    own = np.array(own.item().decode())
                yield Example(f"{source.path}, row {number}", values, None if own is None or own != own else own.item())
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
