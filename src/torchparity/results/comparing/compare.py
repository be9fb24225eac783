"""Two runs, case by case: what changed, and which changes fail the comparison."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from torchparity.common.errors import UsageError
from torchparity.results import folders, gate, signature, store
from torchparity.results.comparing import baseline, latency
from torchparity.results.comparing.latency import Speed, Timing
from torchparity.results.payloads import SweepData
from torchparity.results.pytorch import pytorch_import
from torchparity.results.pytorch.pytorch_import import UNKNOWN
from torchparity.results.record import Result, Status
from torchparity.results.store import Run

DEFAULT_THRESHOLD = 0.10
# Compile time and memory are measured once a run, so they are shown from these sizes up and never fail.
_COMPILE_SHARE, _COMPILE_SECONDS = 0.25, 1.0
_MEMORY_SHARE, _MEMORY_BYTES = 0.10, 5e6


class Kind(StrEnum):
    WORSE = "worse"
    VANISHED = "vanished"
    MOVED = "moved"
    SLOWER = "slower"
    BETTER = "better"
    CHANGED = "changed"
    ADDED = "added"
    FASTER = "faster"
    GRAPH_BREAKS = "graph breaks"
    COMPILE_TIME = "compile time"
    MEMORY = "memory"


RED_KINDS = (Kind.WORSE, Kind.VANISHED, Kind.MOVED, Kind.SLOWER)


@dataclass(frozen=True)
class Change:
    kind: Kind
    case: Result  # of the new run, unless it vanished
    message: str


@dataclass
class Comparison:
    old: Run
    new: Run
    threshold: float
    allowed: Collection[Kind]
    compared: int = 0
    changes: list[Change] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    machine: float | None = None  # eager's time, new over old
    outputs_compared: int = 0
    other_weights: list[Result] = field(default_factory=list)  # whose outputs could not be compared
    problems: list[str] = field(default_factory=list)  # each fails the comparison
    warnings: list[str] = field(default_factory=list)

    def fails(self, change: Change) -> bool:
        return change.kind in RED_KINDS and change.kind not in self.allowed

    @property
    def failing(self) -> list[Change]:
        return [change for change in self.changes if self.fails(change)]

    @property
    def passed(self) -> bool:
        return not self.problems and not self.failing


def load(path: Path, suites: Sequence[str] = ()) -> Run:
    """A run's folder or its ``results.jsonl``, or CSV files of PyTorch's runner."""
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    folder = path.parent if path.name == folders.RESULTS else path
    if (folder / folders.RESULTS).exists() or folders.has_run(folder):
        return store.load(folder)
    run = pytorch_import.load(path, suites)
    if not run.results:
        raise UsageError(
            f"{path} holds no results: neither {folders.RESULTS} nor rows in a CSV file of PyTorch's runner"
        )
    return run


def compare(old: Run, new: Run, threshold: float = DEFAULT_THRESHOLD, allowed: Collection[Kind] = ()) -> Comparison:
    found = Comparison(old, new, threshold, allowed)
    found.warnings += [*old.warnings, *(f"in OLD: {problem}" for problem in old.problems), *new.warnings]
    found.problems += [f"in NEW: {problem}" for problem in (*new.problems, new.outdated) if problem]
    key = _key(old, new)
    before, after = _by_key(old, key), _by_key(new, key)
    pairs = [(before[name], result) for name, result in after.items() if name in before]
    found.compared = len(pairs)
    if not pairs:
        found.problems.append("nothing was compared: the runs have no case in common")
    for label, run, notes in (("OLD", old, found.warnings), ("NEW", new, found.problems)):
        if faults := gate.incomplete(run):
            example = f"{faults[0].case_id} ({faults[0].message})"
            notes.append(f"{label} does not match its plan in {len(faults)} case(s), such as {example}")
    found.changes += [Change(Kind.VANISHED, r, f"was {r.status}") for k, r in before.items() if k not in after]
    found.changes += [Change(Kind.ADDED, r, f"is {_state(r)}") for k, r in after.items() if k not in before]
    for one, other in pairs:
        found.changes += _status(one, other)
    _outputs(pairs, found)
    alike = [(one, other) for one, other in pairs if one.status == other.status and not one.status.is_failure]
    found.timings, found.machine = latency.judge([p for p in alike if p[0].status == Status.PASS], threshold)
    found.changes += _speed(found.timings)
    # The accuracy case and the performance case share one compilation.
    costs = (change for one, other in alike for change in _costs(one, other))
    found.changes += {(_build(change.case), change.kind, change.message): change for change in costs}.values()
    order = list(Kind)
    found.changes.sort(key=lambda change: order.index(change.kind))
    return found


def _key(old: Run, new: Run) -> Callable[[Result], Hashable]:
    """Cases pair by id. An imported one has no id of ours, and pairs by the axes that its file gives."""
    results = [*old.results, *new.results]
    if not any(result.imported for result in results):
        return lambda result: result.case_id
    named = all(result.backend != UNKNOWN for result in results)
    axes = ["model", "scenario", *(["suite", "backend", "dtype", "mode"] if named else [])]
    axes += ["device"] if all(result.device != UNKNOWN for result in results) else []

    def by(names: Sequence[str]) -> Callable[[Result], Hashable]:
        return lambda result: tuple(getattr(result, name) for name in names)

    # A file's name may leave out the shapes and the batch size, so they count only where they must.
    for key in (by(axes), by([*axes, "shapes"]), by([*axes, "shapes", "batch_size"])):
        twins = [(run, k) for run in (old, new) for k, n in Counter(map(key, run.results)).items() if n > 1]
        if not twins:
            return key
    run, twin = twins[0]
    first, second, *_ = (result for result in run.results if key(result) == twin)
    names = " and ".join(r.detail if r.imported else r.case_id for r in (first, second))
    raise UsageError(
        f"cannot pair the imported rows: {run.folder} has {first.model} more than once ({names}). Give one run's "
        "files, named as BACKEND_SUITE_DTYPE_MODE_DEVICE_SCENARIO.csv"
    )


def _by_key(run: Run, key: Callable[[Result], Hashable]) -> dict[Hashable, Result]:
    """Of two results for one case, the worse counts."""
    found: dict[Hashable, Result] = {}
    for result in run.results:
        if _rank(result.status) > _rank(found.setdefault(key(result), result).status):
            found[key(result)] = result
    return found


def _rank(status: Status) -> int:
    """From best to worst. A wrong answer is worse than an error, because nobody notices it."""
    ranks = {Status.PASS: 0, Status.INCONCLUSIVE: 2, Status.FAIL_ACCURACY: 4}
    return ranks.get(status, 3 if status.is_failure else 1)


def _state(result: Result) -> str:
    return f"{result.status} at {result.stage}" if result.status.is_failure and not result.imported else result.status


def _build(result: Result) -> tuple[object, ...]:
    return (result.suite, result.model, result.backend, result.mode, result.dtype, result.device, *result.qualifiers)


def _status(old: Result, new: Result) -> Iterator[Change]:
    message = f"{_state(old)} -> {_state(new)}" + (f": {new.detail}" if new.detail else "")
    imported = old.imported or new.imported
    if imported and new.scenario == "performance" and old.status.is_failure and new.status.is_failure:
        return  # Such a row says that it failed, but not how.
    news = signature.news(old.cause.signature, new.cause.signature) if old.cause and new.cause else []
    if _rank(new.status) > _rank(old.status):
        yield Change(Kind.WORSE, new, message)
    elif news and old.status == new.status:
        kind = Kind.WORSE if new.status == Status.FAIL_ACCURACY else Kind.CHANGED
        yield Change(kind, new, f"{message} (new: {'; '.join(news)})")
    elif new.status == Status.PASS != old.status:
        yield Change(Kind.BETTER, new, message)
    elif old.status != new.status or (old.stage != new.stage and new.status.is_failure and not imported):
        yield Change(Kind.CHANGED, new, message)


def _outputs(pairs: Sequence[tuple[Result, Result]], found: Comparison) -> None:
    """Every back end of a model shares its reference, so one that moved is named once."""
    seen, elsewhere = set(), baseline.environment_changes(found.old.environment, found.new.environment)
    for old, new in pairs:
        if (drift := baseline.drift(old, new)) is None:
            continue
        identity = (new.suite, new.model, new.mode, new.dtype, new.device, *new.qualifiers, drift.starts)
        if identity in seen:
            continue
        seen.add(identity)
        found.outputs_compared += drift.same_start
        if not drift.same_start:
            found.other_weights.append(new)
        elif drift.how and drift.is_exact and elsewhere:
            found.warnings.append(f"{new.case_id}: the runs are from different environments, and {drift.how}")
        elif drift.how:
            found.changes.append(Change(Kind.MOVED, new, drift.how))


def _speed(timings: Sequence[Timing]) -> Iterator[Change]:
    for timing in timings:
        if timing.outcome in (Speed.SLOWER, Speed.FASTER) and timing.interval:
            low, high = (bound - 1 for bound in timing.interval)
            times = f"; {timing.old_ms:.4g} -> {timing.new_ms:.4g} ms" if timing.old_ms and timing.new_ms else ""
            how = "timed in turns" if timing.in_turns else "against eager"
            message = f"latency {timing.ratio - 1:+.0%} {how} ({low:+.0%} to {high:+.0%}){times}"
            yield Change(Kind(timing.outcome.value), timing.case, message)


def _costs(old: Result, new: Result) -> Iterator[Change]:
    if None not in (old.graph_breaks, new.graph_breaks) and old.graph_breaks != new.graph_breaks:
        yield Change(Kind.GRAPH_BREAKS, new, f"{old.graph_breaks} -> {new.graph_breaks}")
    before, after = (result.compilation and result.compilation.seconds for result in (old, new))
    if text := _notable(before, after, _COMPILE_SHARE, _COMPILE_SECONDS, "s", 1):
        yield Change(Kind.COMPILE_TIME, new, text)
    old_peaks, new_peaks = _peaks(old), _peaks(new)
    for name, peak in old_peaks.items():
        if text := _notable(peak, new_peaks[name], _MEMORY_SHARE, _MEMORY_BYTES, "MB", 1e6):
            yield Change(Kind.MEMORY, new, f"{name} {text}")


def _peaks(result: Result) -> dict[str, object]:
    measured = result.performance and result.performance.backend_peak_bytes
    return {
        "peak": measured or SweepData.of(result).measured_peak_bytes,
        "predicted peak": SweepData.of(result).predicted_peak_bytes,
    }


def _notable(old: object, new: object, share: float, least: float, unit: str, scale: float) -> str | None:
    if not (isinstance(old, int | float) and isinstance(new, int | float) and old > 0 and new > 0):
        return None
    if abs(new - old) < max(least, share * min(old, new)):
        return None
    return f"{old / scale:,.1f} -> {new / scale:,.1f} {unit} ({new / old - 1:+.0%})"
