"""What a report says, apart from its format. HTML, Markdown and annotations are all made from a Document."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Tone = Literal["", "good", "bad", "known", "quiet"]
SEVERITY: dict[Tone, int] = {"bad": 0, "known": 1, "quiet": 2, "good": 3, "": 4}


class Cell(NamedTuple):
    text: str
    order: float | None = None  # what the column sorts by, where the text would not do
    tone: Tone = ""
    aside: str = ""  # lesser text after it
    details: Sequence[int] = ()  # the entries of Document.details that a click opens
    picture: str = ""  # a JPEG in base 64


@dataclass
class Table:
    headers: Sequence[str]
    rows: list[list[Cell | str]]
    page_rows: int = 25

    def compact(self) -> "Table":
        """Without the columns that stay empty."""
        used = [index for index in range(len(self.headers)) if any(row[index] for row in self.rows)]
        if len(used) == len(self.headers):
            return self
        rows = [[row[index] for index in used] for row in self.rows]
        return Table([self.headers[index] for index in used], rows, self.page_rows)


@dataclass
class View:
    """Plotly figures side by side. Of a section's views, the reader sees one at a time."""

    label: str
    figures: list[dict[str, Any]]


@dataclass
class Section:
    title: str
    note: str = ""
    tables: list[Table] = field(default_factory=list)
    views: list[View] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tables = [table.compact() for table in self.tables if table.rows]

    def __bool__(self) -> bool:
        return bool(self.tables or self.views)


class Alert(NamedTuple):
    """One reason why a run or a comparison fails."""

    subject: str
    message: str
    command: str = ""
    details: Sequence[int] = ()
    name: str = ""  # shorter than the subject, where a click shows the rest


@dataclass
class Document:
    title: str
    tally: str
    context: str = ""
    alerts: list[Alert] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    details: list[dict[str, Any]] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return "FAILED" if self.alerts else "PASSED"


def number(value: object, unit: str = "", scale: float = 1) -> Cell | str:
    """A figure to three significant digits, or nothing where there is none.

    Example:
        >>> number(12_345_678, " MB", 1e6).text, number(2048.4).text, number(None)
        ('12.3 MB', '2,048', '')
    """
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    if not math.isfinite(value):
        return str(value)
    scaled = value / scale
    return Cell((f"{scaled:,.0f}" if abs(scaled) >= 999.5 else f"{scaled:.3g}") + unit, scaled)


def count(value: int, tone: Tone = "") -> Cell | str:
    return Cell(f"{value:,}", value, tone) if value else ""


def text_of(cell: Cell | str) -> str:
    return cell if isinstance(cell, str) else f"{cell.text} {cell.aside}".rstrip()


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
