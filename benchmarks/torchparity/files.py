"""Reading files as people save them, and writing files without ever leaving half of one."""

import codecs
import csv
import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torchparity.errors import UsageError

MAX_TEXT_BYTES = 32 * 2**20
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A text file in UTF-8, UTF-16 or Windows-1252, with any byte order mark and line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit // 2**20} MiB")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UsageError(f"{path} is not a text file; save it as CSV or plain text in UTF-8")
    return re.sub(r"\r+\n?", "\n", text).removesuffix("\x1a")


def read_rows(path: Path) -> list[Row]:
    """The rows of a table split by commas, semicolons, tabs or bars, less blank and ``#`` rows."""
    lines = read_text(path).split("\n")
    content = [line for line in lines if not _is_comment(line) and line.strip()][:20]
    delimiter = max(",;\t|", key=lambda mark: (sum(mark in line for line in content), _first(content, mark)))
    rows = []
    at_row_start = True

    def feed() -> Iterator[str]:
        nonlocal at_row_start
        for line in lines:
            # A comment may hold a lone quote, so the CSV parser must not see it.
            hidden = at_row_start and _is_comment(line)
            at_row_start = False
            yield "\n" if hidden else line + "\n"

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True)
    first_line = 1
    try:
        for cells in reader:
            if cells and not any(cells[1:]) and delimiter in cells[0]:  # a whole line in quotes
                cells = next(csv.reader([cells[0].replace("\n", " ")], delimiter=delimiter))
            cells = [_unguard(cell.strip()) for cell in cells]
            if any(cells):
                rows.append(Row(first_line, cells))
            at_row_start, first_line = True, reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {first_line}: {error}") from None
    return rows


def _is_comment(line: str) -> bool:
    return line.lstrip(' \t"').startswith("#") or re.fullmatch(r'"?sep=."?\s*', line) is not None


def _first(lines: Sequence[str], mark: str) -> int:
    return lines[0].count(mark) if lines else 0


def column_name(cell: str) -> str:
    """A header cell in the form that code uses.

    Example:
        >>> column_name(" Graph breaks ")
        'graph_breaks'
    """
    return re.sub(r"[\s_-]+", "_", cell.strip().casefold())


def _guard(cell: object) -> object:
    if type(cell) is int or (type(cell) is str and cell[:1].isalnum()):  # Nearly every cell of a large table
        return cell
    text = "" if cell is None else str(cell)
    risky = text.lstrip("'").startswith((*_FORMULA_STARTS, "#")) and not _NUMBER.fullmatch(text)
    return "'" + text if risky else text


def _unguard(cell: str) -> str:
    guarded = cell.startswith("'") and cell.lstrip("'").startswith((*_FORMULA_STARTS, "#"))
    return cell[1:] if guarded else cell


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """CSV text. A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([_guard(cell) for cell in row] for row in rows)
    return buffer.getvalue()


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Replace ``path`` in one step, so that a crash or a full disk leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.writelines([text] if isinstance(text, str) else text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest(path: Path) -> str:
    """A hash of a file, or of every file in a folder."""
    total = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            with file.open("rb") as stream:
                total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()[:16]


def near(path: Path) -> str:
    """An absolute path, from the current folder if it lies within."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def safe_name(text: str) -> str:
    """A short file name that any file system and artifact store accepts, unique to ``text``."""
    stem = re.sub(r"[^A-Za-z0-9._-]+", "_", text).strip("._-")[:120]
    return f"{stem}-{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}"
