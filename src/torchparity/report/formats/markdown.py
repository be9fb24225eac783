"""A Document as GitHub's Markdown, within a given size."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence

from torchparity.report.document import Cell, Document, shorten, text_of

SUMMARY_LIMIT = 2**20  # bytes; GitHub drops a larger step summary
_ROW_LIMITS = (50, 10, 3)
_CELL_LIMIT = 500
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")
# Markup, and what GitHub would turn into a link, an emoji or mathematics.
_MARKUP = re.compile(r"[\\`*\[\]~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?! )|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )")
_MARKS = {"bad": "\u274c ", "good": "\u2705 ", "known": "\u26a0\ufe0f "}


def escape(text: str) -> str:
    r"""One line that shows as ``text`` does, in a table or out of one.

    Example:
        >>> print(escape("<b>a|b</b>\n*c* fail_to_run"))
        &lt;b&gt;a&#124;b&lt;/b&gt; \*c\* fail_to_run
    """
    line = shorten(_CONTROL.sub(" ", text).strip(), _CELL_LIMIT)
    return html.escape(_MARKUP.sub(r"\\\g<0>", line), quote=False).replace("|", "&#124;")


def render(document: Document, limit: int = SUMMARY_LIMIT) -> str:
    """As much as fits in ``limit`` bytes: fewer rows first, then the verdict alone, then nothing."""
    for rows in _ROW_LIMITS:
        text = "\n\n".join(_blocks(document, rows)) + "\n\n"
        if len(text.encode(errors="backslashreplace")) <= limit:
            return text
    text = _heading(document) + "\n\n"
    return text if len(text.encode(errors="backslashreplace")) <= limit else ""


def _heading(document: Document) -> str:
    mark = _MARKS["bad" if document.alerts else "good"]
    return f"## {mark}{escape(document.title)}: {document.verdict}\n\n{escape(document.tally)}"


def _blocks(document: Document, most: int) -> Iterator[str]:
    yield _heading(document)
    if document.context:
        yield escape(document.context)
    yield from (f"> **Note:** {escape(warning)}" for warning in document.warnings[:most])
    if document.alerts:
        yield "### Needs attention"
        columns = 3 if any(alert.command for alert in document.alerts[:most]) else 2
        rows = [
            [escape(alert.subject), escape(alert.message), alert.command and f"<code>{escape(alert.command)}</code>"]
            for alert in document.alerts[:most]
        ]
        yield _table(["case", "what", "repeat"][:columns], (row[:columns] for row in rows), len(document.alerts) - most)
    for section in document.sections:
        if section.tables:
            small = sum(len(table.rows) for table in section.tables) <= 16
            yield f"<details{' open' * small}><summary><b>{html.escape(section.title)}</b></summary>"
            if section.note:
                yield escape(section.note)
            for table in section.tables:
                cells = ([_cell(cell) for cell in row] for row in table.rows[:most])
                yield _table([escape(header) for header in table.headers], cells, len(table.rows) - most)
            yield "</details>"


def _cell(cell: Cell | str) -> str:
    return ("" if isinstance(cell, str) else _MARKS.get(cell.tone, "")) + escape(text_of(cell))


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]], left_out: int) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows)]
    return "\n".join(lines) + (f"\n\n{left_out:,} more in the HTML report." if left_out > 0 else "")
