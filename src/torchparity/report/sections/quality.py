"""The sections of a report on real data and on generation. The terminal shows their tables too."""

import math
from collections.abc import Sequence

from torchparity.report import cases
from torchparity.report.cases import Entry
from torchparity.report.document import Cell, Section, Table, Tone, View, number
from torchparity.report.sections import figures
from torchparity.results.payloads import CheckData
from torchparity.results.record import Estimate, Metric, Result

_MOST_VIEWS = 100
_OUTCOMES: dict[bool | None, tuple[str, Tone]] = {
    True: ("met", "good"),
    False: ("missed", "bad"),
    None: ("open", "known"),
}


def _has_figures(result: Result) -> bool:
    accuracy, timed = result.accuracy, result.performance
    return bool((accuracy and (accuracy.quality or accuracy.step_errors)) or (timed and timed.eager_generation))


def _one_for_each_build(entries: Sequence[Entry]) -> list[tuple[Entry, Result]]:
    """The performance case, where there is one, holds all that its accuracy case does."""
    chosen = (entry for entry in entries if entry.result and _has_figures(entry.result))
    ordered = sorted(chosen, key=lambda entry: entry.case.scenario)
    found = {(e.case.model, e.case.backend, cases.axes(e.case)): (e, e.result) for e in ordered if e.result}
    return sorted(found.values(), key=lambda pair: pair[0].index)


def _file(entry: Entry) -> str:
    return entry.case.backend.partition("=")[2] or entry.case.backend


def _figure(metric: Metric) -> str:
    """With enough digits to tell the ends of the interval apart."""
    low, high = metric.interval
    size = max(abs(low), abs(high))
    digits = min(8, max(3, 1 + math.ceil(math.log10(size / (high - low))))) if 0 < high - low < math.inf else 3
    return f"{metric.value:.{digits}g} ({low:.{digits}g} to {high:.{digits}g})"


def quality(entries: Sequence[Entry]) -> Section:
    measured = [
        (e, r, r.accuracy.quality) for e, r in _one_for_each_build(entries) if r.accuracy and r.accuracy.quality
    ]
    several = len({entry.case.model for entry, _, _ in measured}) > 1
    summary: list[list[Cell | str]] = []
    details: list[list[Cell | str]] = []
    points: dict[str, dict[str, list[tuple[float, object]]]] = {}
    for entry, result, found in (each for each in measured if each[2].metrics):
        first, timed, model = found.metrics[0], result.performance, entry.case.model if several else ""
        timed = None if timed and timed.disturbed else timed
        row: list[Cell | str] = [model, _file(entry), Cell(entry.label, tone=entry.tone, details=[entry.index])]
        row += [Cell(f"{first.name} {_figure(first)}", first.value), number(CheckData.of(result).file_bytes, scale=1e6)]
        row += [number(timed and timed.speedup, "x"), number(timed and timed.backend_ms)]
        summary.append([*row, number(timed and timed.backend_peak_bytes, scale=1e6)])
        for metric in found.metrics:
            asked = ", ".join(f"{text} {_OUTCOMES[met][0]}" for text, met in metric.requirements.items())
            figure = Cell(_figure(metric), metric.value)
            details.append([model, _file(entry), metric.output, metric.name, asked, figure, number(found.examples)])
            if timed and timed.backend_ms and math.isfinite(metric.value):
                label = f"{model} {metric.name} of {metric.output}".strip()
                points.setdefault(label, {})[_file(entry)] = [(timed.backend_ms, metric.value)]
    drawn = ((label, figures.points(series, "latency, ms", label)) for label, series in points.items())
    untimed = "" if points or not summary else " --performance adds speed and memory."
    return Section(
        "Quality on real data",
        f"Each figure is a mean over examples unless its name says otherwise, with its 95% interval.{untimed}",
        [
            Table(["model", "back end or file", "status", "quality", "size MB", "speed-up", "ms", "peak MB"], summary),
            Table(["model", "back end or file", "output", "metric", "requirement", "value", "examples"], details),
        ],
        [View(label, [figure]) for label, figure in drawn][:_MOST_VIEWS],
    )


def worst_examples(entries: Sequence[Entry]) -> Section:
    rows: list[list[Cell | str]] = [
        [
            _file(entry),
            each.where,
            Cell(each.text, picture=each.picture) if each.text or each.picture else "",
            f"{found.metrics[0].name} {each.value:.5g}",
        ]
        for entry, result in _one_for_each_build(entries)
        if result.accuracy and (found := result.accuracy.quality) and found.metrics
        for each in found.worst
    ]
    return Section("Worst examples", "", [Table(["back end or file", "worst examples", "example", "value"], rows)])


def _estimate(estimate: Estimate | None) -> Cell | str:
    if estimate is None:
        return ""
    spread = "({:.4g} to {:.4g})".format(*estimate.interval) if estimate.interval else ""
    return Cell(f"{estimate.value:.4g}", estimate.value, aside=spread)


def generation(entries: Sequence[Entry]) -> Section:
    rows: list[list[Cell | str]] = []
    views: list[View] = []
    for entry, result in _one_for_each_build(entries):
        if (timed := result.performance) and timed.eager_generation and timed.backend_generation:
            sides = [("eager's generate", timed.eager_generation, timed.eager_peak_bytes)]
            for name, speed, peak in [*sides, (_file(entry), timed.backend_generation, timed.backend_peak_bytes)]:
                figures_ = [
                    _estimate(speed.first_token_ms),
                    _estimate(speed.tokens_per_second),
                    number(peak, scale=1e6),
                ]
                rows.append([entry.case.model, name, *figures_])
        errors = result.accuracy.step_errors if result.accuracy and len(views) < _MOST_VIEWS else {}
        curves = {name: [(step, each or None) for step, each in enumerate(own, 1)] for name, own in errors.items()}
        if figure := figures.lines(curves, "step", "worst error over the tolerance"):
            views.append(View(f"{entry.case.model}, {_file(entry)}", [figures.with_limit(figure, 1)]))
    note = "An error above 1 fails. " * bool(views) + "Speeds are of one sequence, with their 95% intervals." * bool(
        rows
    )
    headers = ["model", "run by", "ms to the first token", "tokens a second", "peak MB"]
    return Section("Step by step", note.strip(), [Table(headers, rows)], views)
