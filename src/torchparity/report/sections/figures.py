"""Charts, as the plain data that plotly.js draws. Colours and fonts come from the page."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torchparity.report.document import shorten

Figure = dict[str, Any]
_MOST_POINTS = 2000


class Bar(NamedTuple):
    row: str
    series: str
    value: float
    interval: tuple[float, float] | None = None


def _text(label: str) -> str:
    """Plotly reads tags and entities in its labels."""
    return html.escape(" ".join(label.split()), quote=False)


def _tick(label: str) -> str:
    return _text(label if len(label) <= 48 else f"{label[:15]}...{label[-30:]}")


def _by_row(bars: Sequence[Bar], title: str, style: dict[str, Any]) -> Figure:
    # Rows are placed by number, since two labels may be alike once they are shortened.
    rows = {row: place for place, row in enumerate(dict.fromkeys(bar.row for bar in bars))}
    names = sorted({bar.series for bar in bars})
    step = 0.7 / len(names)
    traces = []
    for place, name in enumerate(names):
        own = [bar for bar in bars if bar.series == name]
        trace = style | {
            "name": _text(shorten(name, 60)),
            "x": [bar.value for bar in own],
            "y": [rows[bar.row] + (place - (len(names) - 1) / 2) * step for bar in own],
            "width": step,
            "hovertext": [_text(f"{bar.row}: {bar.value:.3g}") for bar in own],
            "hoverinfo": "text+name",
        }
        if any(bar.interval for bar in own):
            above = [bar.interval[1] - bar.value if bar.interval else 0 for bar in own]
            below = [bar.value - bar.interval[0] if bar.interval else 0 for bar in own]
            trace["error_x"] = {"array": above, "arrayminus": below, "width": 3, "thickness": 1.5}
        traces.append(trace)
    ticks = {"tickvals": list(rows.values()), "ticktext": [_tick(row) for row in rows]}
    layout = {
        "height": 120 + len(rows) * (10 + 10 * len(names)),
        "xaxis": {"title": {"text": title}, "rangemode": "tozero"},
        "yaxis": ticks | {"range": [len(rows) - 0.5, -0.5], "showgrid": False, "zeroline": False, "fixedrange": True},
    }
    return {"data": traces, "layout": layout}


def ratios(bars: Sequence[Bar], title: str) -> Figure:
    figure = _by_row(bars, title, {"mode": "markers", "marker": {"size": 8}})
    line = {"type": "line", "x0": 1, "x1": 1, "yref": "paper", "y0": 0, "y1": 1}
    figure["layout"]["shapes"] = [line | {"line": {"color": "#888", "dash": "dot", "width": 1.5}}]
    return figure


def durations(bars: Sequence[Bar]) -> Figure:
    return _by_row(bars, "seconds", {"type": "bar", "orientation": "h"})


def lines(
    series: Mapping[str, Iterable[tuple[float, object]]], x_title: str, y_title: str, *, log: bool = False
) -> Figure | None:
    """A line for each series, with a gap where a value is not finite. None if there is nothing to draw."""
    traces: list[dict[str, Any]] = []
    for name, pairs in series.items():
        points = [(x, y if isinstance(y, int | float) and math.isfinite(y) else None) for x, y in pairs]
        points = points[:: len(points) // _MOST_POINTS + 1]
        if any(y is not None for _, y in points):
            # Curves that agree lie on top of each other, and dashes let the lower one show.
            dash = ("solid", "dash", "dot", "dashdot")[len(traces) % 4]
            x, y = zip(*points, strict=True)
            mode = "lines+markers" if len(points) <= 30 else "lines"
            traces.append({"name": _text(shorten(name, 60)), "x": x, "y": y, "mode": mode, "line": {"dash": dash}})
    if not traces:
        return None
    x_axis: dict[str, Any] = {"title": {"text": x_title}}
    y_axis: dict[str, Any] = {"title": {"text": y_title}}
    places = sorted({x for trace in traces for x in trace["x"]})
    if len(places) <= 14:
        x_axis["tickvals"] = places
    if log:
        x_axis["type"] = y_axis["type"] = "log"
        y_axis["minorloglabels"] = "complete"
    return {"data": traces, "layout": {"height": 360, "xaxis": x_axis, "yaxis": y_axis, "hovermode": "x unified"}}


def with_limit(figure: Figure, limit: float) -> Figure:
    """On a logarithmic scale, with a line at ``limit``."""
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": limit, "y1": limit}
    figure["layout"]["shapes"] = [line | {"line": {"color": "#888", "dash": "dot", "width": 1.5}}]
    figure["layout"]["yaxis"] |= {"type": "log", "exponentformat": "e", "autorangeoptions": {"include": 2 * limit}}
    return figure


def points(series: Mapping[str, Iterable[tuple[float, object]]], x_title: str, y_title: str) -> Figure:
    figure = lines(series, x_title, _text(y_title))
    assert figure
    figure["data"] = [trace | {"mode": "markers", "marker": {"size": 12}} for trace in figure["data"]]
    figure["layout"] |= {"xaxis": {"title": {"text": x_title}, "rangemode": "tozero"}, "hovermode": "closest"}
    return figure
