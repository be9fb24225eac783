"""A Document as one HTML file that needs no network.

The page gets its content as JSON and builds every element with ``textContent``, so no text of a user's is
ever parsed as markup.
"""

import json
from collections.abc import Iterator
from importlib import resources, util
from pathlib import Path

import jinja2

from torchparity import __version__
from torchparity.common.errors import TorchParityError
from torchparity.report.document import Cell, Document, Section, Table, shorten

_MOST_WARNINGS = 20


def render(document: Document) -> Iterator[str]:
    attention = Table(
        ["case", "what"],
        [[Cell(a.name or a.subject, details=a.details), shorten(a.message, 400)] for a in document.alerts],
        page_rows=10,
    )
    sections = [section for section in (Section("Needs attention", tables=[attention]), *document.sections) if section]
    content = {
        "sections": [{"tables": list(map(vars, s.tables)), "views": list(map(vars, s.views))} for s in sections],
        "details": document.details,
    }
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(_asset("page.html"))
    return template.generate(
        document=document,
        warnings=document.warnings[:_MOST_WARNINGS],
        sections=sections,
        version=__version__,
        # Without "<", nothing in it can end its script element or open a comment.
        content=json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        style=_asset("page.css"),
        script=_asset("page.js"),
        plotly=_plotly() if any(section.views for section in sections) else "",
    )


def _asset(name: str) -> str:
    return (resources.files("torchparity.report.formats") / "page" / name).read_text(encoding="utf-8")


def _plotly() -> str:
    """The library's JavaScript, read without importing its Python package."""
    spec = util.find_spec("plotly")
    path = Path(spec.origin).with_name("package_data") / "plotly.min.js" if spec and spec.origin else None
    if path is None or not path.is_file():
        raise TorchParityError("the report needs plotly for its charts: pip install plotly")
    return path.read_text(encoding="utf-8")
