"""The sections of a report that hold figures: speed, compile time, batch sizes and training."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

from torchparity.report import cases
from torchparity.report.cases import Entry, speedup_of
from torchparity.report.document import Cell, Section, Table, View, count, number
from torchparity.report.sections import figures
from torchparity.report.sections.figures import Bar
from torchparity.report.sections.sweep import Series
from torchparity.results.payloads import SweepData, TrainingData
from torchparity.results.record import Case, Status

_CHART_ROWS, _MOST_VIEWS, _MOST_CURVES = 15, 200, 12


def _namer(entries: Iterable[Entry]) -> Callable[[Case], str]:
    """A model with as much of its configuration as tells it from its namesakes."""
    by_model: dict[str, set[tuple[str, ...]]] = {}
    for entry in entries:
        by_model.setdefault(entry.case.model, set()).add(cases.axes(entry.case))
    spell = {model: cases.distinguish(own) for model, own in by_model.items() if len(own) > 1}
    return lambda case: (
        f"{case.model} {spell[case.model](cases.axes(case))}".rstrip() if case.model in spell else case.model
    )


def _pages(bars: Sequence[Bar], draw: Callable[[Sequence[Bar]], figures.Figure]) -> list[View]:
    """Charts of a few rows each, from the largest value down. Of very many, only the two ends."""
    rows: dict[str, list[Bar]] = {}
    for bar in sorted(bars, key=lambda bar: -bar.value):
        rows.setdefault(bar.row, []).append(bar)
    ranked = list(rows.values())
    starts = list(range(0, len(ranked), _CHART_ROWS))
    return [
        View(
            f"ranks {start + 1:,} to {min(start + _CHART_ROWS, len(ranked)):,} of {len(ranked):,}" * (len(starts) > 1),
            [draw([bar for row in ranked[start : start + _CHART_ROWS] for bar in row])],
        )
        for start in (starts if len(starts) <= 20 else starts[:10] + starts[-10:])
    ]


def speedups(entries: Sequence[Entry]) -> Section:
    timed = [(entry, value) for entry in entries if (value := speedup_of(entry))]
    name = _namer(entry for entry, _ in timed)
    rows: list[list[Cell | str]] = []
    bars = []
    for entry, value in timed:
        assert entry.result and entry.result.performance
        figure = entry.result.performance
        interval = figure.speedup_interval
        interval = interval if interval and all(map(math.isfinite, interval)) else None
        bars.append(Bar(name(entry.case), entry.case.backend, value, interval))
        spread = "({:.2f} to {:.2f})".format(*interval) if interval else "(no interval)"
        spread += ", on a software driver" * figure.software_driver
        rows.append(
            [
                entry.link(bars[-1].row),
                entry.case.backend,
                Cell(f"{value:.2f}x", value, aside=spread),
                number(figure.eager_ms),
                number(figure.backend_ms),
                number(figure.eager_peak_bytes, scale=1e6),
                number(figure.backend_peak_bytes, scale=1e6),
            ]
        )
    headers = ["model", "back end", "speed-up (95%)", "eager ms", "back end ms", "eager peak MB", "back end peak MB"]
    return Section(
        "Speed-ups",
        "Eager's time over the back end's, both taken in turns. Only cases that pass are timed, so the means of "
        "two back ends may cover different models.",
        [_means(entries), Table(headers, rows)],
        _pages(bars, lambda page: figures.ratios(page, "speed-up over eager, with its 95% interval")),
    )


def _means(entries: Sequence[Entry]) -> Table:
    wanted = (entry for entry in entries if entry.case.scenario == "performance")
    groups = cases.grouped(wanted, lambda case: (case.backend, case.mode, case.dtype, case.device, case.shapes))
    spell = cases.distinguish(key[1:] for key in groups)
    rows: list[list[Cell | str]] = []
    for (backend, *axes), members in sorted(groups.items()):
        if values := [value for entry in members if (value := speedup_of(entry))]:
            ratios = [statistics.geometric_mean(values), min(values), max(values)]
            timed = Cell(f"{len(values):,} of {len(members):,}", len(values))
            rows.append([backend, spell(axes), timed, *(Cell(f"{ratio:.2f}x", ratio) for ratio in ratios)])
    return Table(["back end", "configuration", "timed", "geometric mean", "lowest", "highest"], rows)


def compile_times(entries: Sequence[Entry]) -> Section:
    # The accuracy case and the performance case share one export or compilation.
    built = {
        (entry.case.suite, entry.case.model, entry.case.backend, cases.axes(entry.case)): (entry, compiled)
        for entry in entries
        if entry.result and (compiled := entry.result.compilation) and 0 < compiled.seconds < math.inf
    }.values()
    name = _namer(entry for entry, _ in built)
    bars = [Bar(name(entry.case), entry.case.backend, compiled.seconds) for entry, compiled in built]
    rows: list[list[Cell | str]] = []
    for backend in sorted({bar.series for bar in bars}):
        seconds = [bar.value for bar in bars if bar.series == backend]
        breaks = sum(compiled.stats.get("graph_breaks", 0) for e, compiled in built if e.case.backend == backend)
        times = [statistics.median(seconds), max(seconds), sum(seconds)]
        rows.append([backend, count(len(seconds)), *map(number, times), count(breaks)])
    table = Table(["back end", "builds", "median s", "longest s", "total s", "graph breaks"], rows)
    return Section("Export and compile time", "", [table], _pages(bars, figures.durations))


def _figure(entry: Entry, key: str) -> float | None:
    value = getattr(SweepData.of(entry.result), key)
    return value if isinstance(value, int | float) and 0 < value < math.inf else None


def batch_sizes(entries: Sequence[Entry]) -> Section:
    points = [entry for entry in entries if entry.case.experiment == "sweep" and entry.case.batch_size]
    groups = cases.grouped(points, lambda case: (case.model, case.backend, *_but_batch(case)))
    spell = cases.distinguish(key[1:] for key in groups)
    rows: list[list[Cell | str]] = []
    views = []
    for (model, *axes), members in groups.items():
        members.sort(key=lambda entry: entry.case.batch_size or 0)
        memory = {kind: _by_batch(members, f"{kind}_peak_bytes", 1e9) for kind in ("predicted", "measured")}
        speed = {"measured": _by_batch(members, "throughput", 1)}
        drawn = [
            figures.lines(memory, "batch size", "peak memory, GB", log=True),
            figures.lines(speed, "batch size", "throughput, samples a second", log=True),
        ]
        if any(drawn):
            views.append(View(f"{model} {spell(axes)}".rstrip(), [figure for figure in drawn if figure]))
        ran = sum(entry.label == Status.PASS for entry in members)
        answers = Series([entry.result for entry in members if entry.result])
        fits, best = answers.largest_swept, answers.fastest
        row: list[Cell | str] = [model, spell(axes), Cell(f"{ran} of {len(members)}", ran)]
        row += [number(answers.budget, scale=1e9), number(fits.batch_size) if fits else "none"]
        row += [number(answers.largest_possible), number(best and best.batch_size)]
        rows.append([*row, number(SweepData.of(best).throughput)])
    headers = ["model", "configuration", "points run", "budget GB", "largest swept that fits", "largest of any"]
    headers += ["fastest batch", "samples/s"]
    note = "Every point has a predicted peak. Only the points that ran have measurements."
    return Section("Batch sizes", note + _left_out(views), [Table(headers, rows)], views[:_MOST_VIEWS])


def _but_batch(case: Case) -> list[str]:
    return [axis for axis in cases.axes(case) if axis != f"batch={case.batch_size}"]


def _by_batch(entries: Sequence[Entry], key: str, scale: float) -> list[tuple[float, object]]:
    return [(entry.case.batch_size or 0, value / scale) for entry in entries if (value := _figure(entry, key))]


def _left_out(views: Sequence[View]) -> str:
    return f" The first {_MOST_VIEWS} of {len(views):,} are drawn." if len(views) > _MOST_VIEWS else ""


def training(entries: Sequence[Entry]) -> Section:
    trained = [entry for entry in entries if (data := TrainingData.of(entry.result)).curves or data.metrics]
    spell = cases.distinguish((entry.case.model, entry.case.backend, *cases.axes(entry.case)) for entry in trained)
    views = []
    rows: list[list[Cell | str]] = []
    for entry in trained:
        label = spell((entry.case.model, entry.case.backend, *cases.axes(entry.case))) or entry.case.model
        curves = list(TrainingData.of(entry.result).curves.items())
        drawn = [
            figures.lines({n: enumerate(losses, 1) for n, losses in curves[at : at + _MOST_CURVES]}, "step", "loss")
            for at in range(0, len(curves), _MOST_CURVES)
        ]
        if any(drawn):
            views.append(View(label, [figure for figure in drawn if figure]))
        rows += [
            [entry.link(label), name, _metric(value)] for name, value in TrainingData.of(entry.result).metrics.items()
        ]
    table = Table(["case", "metric", "value"], rows)
    return Section("Training", _left_out(views).strip(), [table], views[:_MOST_VIEWS])


def _metric(value: object) -> Cell | str:
    """With more digits than a timing, since the arms of one experiment are meant to be close."""
    return Cell(f"{value:.5g}", value) if isinstance(value, int | float) and math.isfinite(value) else number(value)
