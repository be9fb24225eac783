"""Tables as people save them, read with pandas, and the CSV files that torchparity writes."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torchparity.common.errors import UsageError
from torchparity.common.files import MAX_TEXT_BYTES, read_text

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # that may stand above the header, apart from comments
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "#")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# In a file split by tabs, a cell that begins with a quote but is not enclosed in quotes: the file quotes nothing.
_LITERAL_QUOTE = re.compile(r'(?:^|\t)"(?!(?:[^"\t]|"")*+" *(?:\t|$))', re.MULTILINE)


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

    def values(self, row: Row) -> dict[str, str]:
        if any(row.cells[len(self.names) :]):
            raise UsageError(
                f"{self.path}, line {row.line}: more cells than the header has columns; put text in quotes"
            )
        return dict.fromkeys(self.names, "") | dict(zip(self.names, row.texts, strict=False))

    def records(self) -> Iterable[tuple[int, dict[str, str]]]:
        """Each row's line and values by column, less comments and repeats of the header."""
        for row in self.rows:
            if not row.is_comment and list(map(column_name, row.cells[: len(self.names)])) != self.names:
                yield row.line, self.values(row)


def column_name(cell: str) -> str:
    """A header cell in the form that code uses.

    Example:
        >>> column_name(" Graph breaks ")
        'graph_breaks'
    """
    return re.sub(r"[\s_-]+", "_", cell.strip().casefold())


def read_table(
    path: Path, is_header: Callable[[list[str]], bool], *, free_text: bool = False, limit: int = MAX_TEXT_BYTES
) -> Table:
    """The header tells the delimiter. ``free_text`` says that the first column may hold anything, a ``#`` too."""
    lines = read_text(path, limit).split("\n")
    content = [(number, line) for number, line in enumerate(lines) if line.strip() and not _is_comment(line)]
    candidates = [(number, line, _delimiter(line)) for number, line in content[:_TITLE_LINES]]
    headers = (
        (n, mark) for n, line, mark in candidates if is_header([cell.strip(" \"'") for cell in line.split(mark)])
    )
    start, delimiter = next(headers, (None, candidates[0][2] if candidates else ","))
    body = lines[start or 0 :]
    body = body if free_text else list(_without_quotes_in_comments(body))
    rows = _parse(path, body, (start or 0) + 1, delimiter)
    if not free_text or (rows and len(rows[0].cells) == 1):
        # Shell scripts, and spreadsheets that expect another delimiter, put whole lines in quotes.
        rows = [
            _split_again(path, row, delimiter) if not free_text or delimiter in rows[0].cells[0] else row
            for row in rows
        ]
    header = rows.pop(0) if start is not None else None
    return Table(path, header, rows, lines, delimiter)


def _is_comment(line: str) -> bool:
    return line.lstrip(' \t"').startswith("#") or re.fullmatch(r'"?sep=."?\s*', line) is not None


def _delimiter(line: str) -> str:
    return max(_DELIMITERS, key=line.count)


def _without_quotes_in_comments(lines: list[str]) -> Iterator[str]:
    """A quote in a comment must not open a cell. Inside a quoted cell, a line that begins with ``#`` is text."""
    quotes = 0
    for line in lines:
        line = line.replace('"', "") if line.lstrip().startswith("#") and quotes % 2 == 0 else line
        quotes += line.count('"')
        yield line


def _parse(path: Path, lines: list[str], first_line: int, delimiter: str) -> list[Row]:
    import pandas  # It takes a third of a second to import, and most commands read no table.

    # The last line closes a quote that is still open. If none is, that line comes back as a row of its own.
    text, end = "\n".join(lines), 'end"'
    literal = delimiter == "\t" and _LITERAL_QUOTE.search(text)
    width = 1 + min(text.count(delimiter), 2 * max(line.count(delimiter) for line in lines))
    try:
        frame = pandas.read_csv(
            io.StringIO(f"{text}\n{end}"),
            sep=delimiter,
            names=range(width),
            index_col=False,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        )
    except pandas.errors.ParserError as error:
        raise UsageError(f"{path} cannot be read as a table: {error}") from None
    rows, line = [], first_line
    for cells in frame.to_numpy().tolist():
        span = 1 + sum(cell.count("\n") for cell in cells)
        source = "\n".join(lines[line - first_line : line - first_line + span])
        if span > 1 and not all('"{}"'.format(cell.replace('"', '""')) in source for cell in cells if "\n" in cell):
            raise UsageError(
                f'{path}, line {line}: a cell begins with a quote that is not closed; write a " inside quotes as ""'
            )
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        rows += [Row(line, cells)] if cells and source else []
        line += span
    return rows


def _split_again(path: Path, row: Row, delimiter: str) -> Row:
    if len(row.cells) > 1 or row.is_comment or delimiter not in row.cells[0]:
        return row
    return next(iter(_parse(path, [row.cells[0].replace("\n", " ")], row.line, delimiter)), row)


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
