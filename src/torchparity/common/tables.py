"""Tables as people save them, read with the csv module, and the CSV files that torchparity writes."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torchparity.common.errors import UsageError
from torchparity.common.files import MAX_TEXT_BYTES, read_text

_DELIMITERS = ",;\t|"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "#")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# In a file split by tabs, a cell that begins with a quote but is not enclosed in quotes: the file quotes nothing.
_LITERAL_QUOTE = re.compile(r'(?:^|\t)"(?!(?:[^"\t]|"")*+" *(?:\t|$))', re.MULTILINE)

csv.field_size_limit(max(MAX_TEXT_BYTES, csv.field_size_limit()))


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#")

    @property
    def texts(self) -> list[str]:
        return list(map(_unguard, self.cells))


@dataclass(frozen=True)
class Table:
    path: Path
    header: Row | None  # None where no line is a header
    rows: list[Row]  # below the header, less blank ones. Comments are among them.
    lines: list[str]  # of the whole file
    delimiter: str

    @property
    def preamble(self) -> list[str]:
        """The lines above the header."""
        return self.lines[: self.header.line - 1] if self.header else []

    @property
    def names(self) -> list[str]:
        return [column_name(cell) for cell in self.header.cells] if self.header else []

    def records(self) -> Iterable[tuple[int, dict[str, str]]]:
        """Each row's line and values by column, less comments and repeats of the header."""
        for row in self.rows:
            if not row.is_comment and list(map(column_name, row.cells[: len(self.names)])) != self.names:
                cells = filled(row.texts, len(self.names), f"{self.path}, line {row.line}")
                yield row.line, dict(zip(self.names, cells, strict=True))


def filled(cells: list[str], width: int, where: str) -> list[str]:
    """One cell for each column."""
    if any(cells[width:]):
        raise UsageError(f"{where}: more cells than the header has columns; put text in quotes")
    return cells[:width] + [""] * (width - len(cells))


def column_name(cell: str) -> str:
    """A header cell in the form that code uses.

    Example:
        >>> column_name(" Graph breaks ")
        'graph_breaks'
    """
    return re.sub(r"[\s_-]+", "_", cell.strip().casefold())


def read_table(path: Path, is_header: Callable[[list[str]], bool], *, limit: int = MAX_TEXT_BYTES) -> Table:
    """A table with known columns. What stands above its header is a title, and the header tells the delimiter."""
    lines = read_text(path, limit).split("\n")
    content = {n: line for n, line in enumerate(lines) if line.strip() and not re.match(r'[\s"]*(#|sep=)', line)}
    start = next((n for n, line in content.items() if is_header(_names(line))), None)
    delimiter = delimiter_of(lines[start] if start is not None else next(iter(content.values()), ""))
    # In a comment, a quote that is never closed must not open a cell.
    body = [re.sub(r'^(\s*#[^"]*[,;\t|] *)"(?=[^"\s,;|][^"]*$)', r"\1", line) for line in lines]
    rows = []
    for number, cells in split_rows(path, body, start or 0, delimiter):
        if not any(cells[1:]) and "\n" not in cells[0]:  # Shell scripts and spreadsheets put whole lines in quotes.
            cells = split_line(cells[0], delimiter)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(number, cells))
    header = rows.pop(0) if start is not None else None
    return Table(path, header, rows, lines, delimiter)


def _names(line: str) -> list[str]:
    return [cell.strip(" \"'") for cell in line.split(delimiter_of(line))]


def delimiter_of(header: str) -> str:
    return max(_DELIMITERS, key=header.count)


def split_line(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def split_rows(path: Path, lines: list[str], start: int, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
    """The rows from ``lines[start]`` on, less blank ones. Without ``strict``, text may follow a closing quote."""
    body = [f"{line}\n" for line in lines[start:]]
    is_plain = delimiter == "\t" and _LITERAL_QUOTE.search("".join(body))
    form: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True, "quotechar": None if is_plain else '"'}
    reader, done = csv.reader(body, **form), 0
    for cells in reader:
        row = Row(start + done + 1, [cell.strip() for cell in cells])
        source, done = body[done : reader.line_num], reader.line_num
        if strict or any("\n" in cell for cell in cells):
            try:
                list(csv.reader([re.sub('" +', '"', line) for line in source], strict=True, **form))
            except csv.Error:
                raise UsageError(
                    f"{path}, line {row.line}: a cell begins with a quote that is not closed at its end; "
                    'write a " inside quotes as ""'
                ) from None
        if any(row.cells):
            yield row


def _guard(cell: object) -> object:
    if type(cell) is int or (type(cell) is str and cell[:1].isalnum()):  # Nearly every cell of a large table
        return cell
    text = "" if cell is None else str(cell)
    return "'" + text if text.lstrip("'").startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text) else text


def _unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell.lstrip("'").startswith(_FORMULA_STARTS) else cell


def format_csv(rows: Iterable[Iterable[object]], delimiter: str = ",") -> str:
    """CSV text. A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(
        [_guard(cell) for cell in row] for row in rows
    )
    return buffer.getvalue()
