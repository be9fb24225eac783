"""A sweep as tables: a row for each point, and the answers for each model and mode."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torchparity.common.files import write_text
from torchparity.common.tables import format_csv
from torchparity.report import terminal
from torchparity.results import folders
from torchparity.results.gate import Gate
from torchparity.results.payloads import SweepData
from torchparity.results.record import Case, Result, Status
from torchparity.results.store import Run

POINTS, SUMMARY = "sweep.csv", "sweep-summary.csv"
_FIGURES = ("predicted_peak_bytes", "measured_peak_bytes", "latency_ms", "throughput")
_USES = ("parameters", "buffers", "activations", "gradients", "optimizer_state")
_MORE = ("process_peak_bytes", "memory_budget_bytes", "prediction")
_AXES = ("backend", "dtype", "device", "optimizer", "seq_len", "seed")
_MOST_POINTS_SHOWN = 60


@dataclass(frozen=True)
class Series:
    """The points of one model in one mode, from the smallest batch up."""

    points: list[Result]

    @property
    def budget(self) -> int | None:
        """What was free may differ between appended or resumed runs. The least is the one that always held."""
        return min((size for point in self.points if (size := SweepData.of(point).memory_budget_bytes)), default=None)

    @property
    def largest_swept(self) -> Result | None:
        """The largest point that is predicted to fit, and did not fail."""
        sound = [point for point in self.points if not point.status.is_failure]
        return next(
            (p for p in reversed(sound) if 0 < (SweepData.of(p).predicted_peak_bytes or 0) <= (self.budget or 0)), None
        )

    @property
    def largest_possible(self) -> int | None:
        """The same over all batch sizes, swept or not; None where it cannot be told."""
        sizes = [size for point in self.points if (size := SweepData.of(point).largest_batch) is not None]
        ran_out = [point.batch_size or 0 for point in self.points if point.status == Status.OOM]
        return min(sizes) if sizes and all(min(sizes) < batch for batch in ran_out) else None

    @property
    def fastest(self) -> Result | None:
        timed = [point for point in self.points if point.status == Status.PASS and SweepData.of(point).throughput]
        return max(timed, key=lambda point: SweepData.of(point).throughput or 0, default=None)


def size_text(size: float | None) -> str:
    """Bytes for people.

    Example:
        >>> size_text(603_300_000), size_text(3 * 2**40)
        ('575.4 MiB', '3 TiB')
    """
    if size is None:
        return ""
    power = next((power for power in range(5) if size < 1024 ** (power + 1)), 5)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def _axes(point: Result) -> tuple[object, ...]:
    optimizer = point.variant.get("optimizer", "sgd" if point.mode == "training" else None)
    return (
        point.backend,
        point.dtype,
        point.device,
        optimizer,
        point.variant.get("seq_len"),
        point.variant.get("seed", 0),
    )


def series(run: Run) -> list[Series]:
    groups: dict[tuple[object, ...], list[Result]] = defaultdict(list)
    for result in run.results:
        groups[result.model, result.mode, *_axes(result)].append(result)
    return [Series(sorted(points, key=lambda point: point.batch_size or 0)) for points in groups.values()]


def _rounded(value: object) -> object:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def file_names(cases: Sequence[Case]) -> list[str]:
    return [POINTS, SUMMARY]


def write_all(run: Run) -> None:
    folders.claim(run.folder, file_names(run.results))
    points: list[list[object]] = [
        [
            "model",
            "mode",
            "batch_size",
            "status",
            *_FIGURES,
            *(f"{use}_bytes" for use in _USES),
            *_MORE,
            *_AXES,
            "detail",
        ]
    ]
    answers = ("largest_swept_batch", "largest_batch", "best_batch", "best_throughput")
    summary: list[list[object]] = [["model", "mode", *answers, "memory_budget_bytes", *_AXES]]
    for group in series(run):
        for point in group.points:
            row: list[object] = [point.model, point.mode, point.batch_size, point.status]
            row += [_rounded(getattr(SweepData.of(point), name)) for name in _FIGURES]
            row += [SweepData.of(point).breakdown.get(use) for use in _USES]
            points.append([*row, *(getattr(SweepData.of(point), name) for name in _MORE), *_axes(point), point.detail])
        first, largest, fastest = group.points[0], group.largest_swept, group.fastest
        best = [fastest.batch_size, _rounded(SweepData.of(fastest).throughput)] if fastest else [None, None]
        sizes = [largest and largest.batch_size, group.largest_possible]
        summary.append([first.model, first.mode, *sizes, *best, group.budget, *_axes(first)])
    write_text(run.folder / POINTS, format_csv(points))
    write_text(run.folder / SUMMARY, format_csv(summary))


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _words(point: Result) -> list[str]:
    return [point.backend, point.dtype, point.device, *(f"{key}={value}" for key, value in point.variant.items())]


def show(run: Run, gate: Gate) -> None:
    groups = series(run)
    if not groups:
        return
    common = [word for word in _words(run.results[0]) if all(word in _words(g.points[0]) for g in groups)]

    def label(point: Result) -> list[object]:
        return [point.model, point.mode, " ".join(word for word in _words(point) if word not in common)]

    budgets = sorted({group.budget for group in groups if group.budget})
    budget = " to ".join(dict.fromkeys(size_text(size) for size in budgets[:1] + budgets[-1:]))
    terminal.say()
    terminal.say(" ".join(common) + (f", memory budget {budget}" if budget else ""), "dim")
    points = [point for group in groups for point in group.points]
    if len(points) <= _MOST_POINTS_SHOWN:
        headers = ["model", "mode", "", "status", "batch", "predicted", "measured", "ms", "samples/s"]
        terminal.table(headers, ([*label(point), *_point_cells(point, gate)] for point in points), left=4)
        _reasons(groups)
        terminal.say()
    headers = ["model", "mode", "", "largest swept that fits", "needs", "largest of any", "fastest batch", "samples/s"]
    terminal.table(headers, ([*label(group.points[0]), *_answer_cells(group)] for group in groups), left=3)
    if len(points) > _MOST_POINTS_SHOWN:
        _reasons(groups, (Status.SKIPPED,))
    for model in dict.fromkeys(point.model for point in points if SweepData.of(point).prediction_allocated):
        terminal.say(f"{model}: predicting took real tensors; its log says why", "dim")
    for model in dict.fromkeys(p.model for p in points if p.performance and p.performance.disturbed):
        terminal.say(f"{model}: other programs used the cores during the timing, so its latencies are too high", "dim")
    terminal.say(f"points: {run.folder / POINTS}")


def _point_cells(point: Result, gate: Gate) -> list[object]:
    status = terminal.status_text(point.status, point.case_id in gate.known_failures)
    sizes = [size_text(getattr(SweepData.of(point), name)) for name in _FIGURES[:2]]
    return [status, point.batch_size, *sizes, *(_number(getattr(SweepData.of(point), name)) for name in _FIGURES[2:])]


def _answer_cells(group: Series) -> list[object]:
    largest, fastest = group.largest_swept, group.fastest
    fits = [largest.batch_size, size_text(SweepData.of(largest).predicted_peak_bytes)] if largest else ["none", ""]
    best = [fastest.batch_size, _number(SweepData.of(fastest).throughput)] if fastest else ["", ""]
    return [*fits, "none" if group.largest_possible == 0 else group.largest_possible, *best]


def _reasons(groups: list[Series], statuses: tuple[Status, ...] = (Status.SKIPPED, Status.PREDICTED)) -> None:
    """For each series, why its smallest such point has no measurement. The larger ones are in the file."""
    for group in groups:
        for status in statuses:
            left = (p for p in group.points if p.status == status and not SweepData.of(p).predict_only)
            if point := next(left, None):
                terminal.say(f"{point.model}, {point.mode}, batch {point.batch_size}: {point.detail}", "dim")
