"""Whether a back end got slower between two runs, or only seems to have.

The quantity is the logarithm of the back end's time over eager's in the same round, which a faster or
slower machine leaves as it is. Two runs are compared by Yuen's test of trimmed means, because a busy
machine adds a few long samples, and Holm's method holds the error rate for all cases together.

Where the two runs took turns, each round of one is paired with the same round of the other, which saw the same
machine. The back end's two times are then compared directly, unless eager's has changed too.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from torchparity.results.payloads import CheckData, SweepData
from torchparity.results.record import Performance, Result

FEWEST_SAMPLES = 5
ALPHA = 0.02  # the chance that noise alone makes any case slower
_TRIMMED = 0.2  # of the samples, at each end
# Two processes differ by their memory layout and the like, which the samples of one cannot show.
_BETWEEN_RUNS = 0.02
_STRETCHES, _SHORTEST_STRETCH = 5, 4


class Speed(StrEnum):
    SLOWER = "slower"
    FASTER = "faster"
    SAME = "no change"
    EAGER_MOVED = "eager moved, not the back end"
    BOTH_SLOWER = "slower, but so is eager"
    NOISY = "too noisy to tell"
    BUSY = "timed on a busy machine"
    FEW = "too few samples"
    NO_CONTROL = "no eager control"
    UNLIKE = "other threads or batch size"

    @property
    def judged(self) -> bool:
        return self not in (
            Speed.NOISY,
            Speed.BUSY,
            Speed.FEW,
            Speed.NO_CONTROL,
            Speed.UNLIKE,
        )


@dataclass
class Timing:
    case: Result  # of the new run
    old_ms: float | None
    new_ms: float | None
    ratio: float  # new over old, with eager as the control where there is one
    outcome: Speed
    interval: tuple[float, float] | None = None  # 95%, for this case alone
    p_value: float | None = None  # one-sided, in the direction of the change
    in_turns: bool = False


class _Mean(NamedTuple):
    value: float
    variance: float
    freedom: int


def judge(pairs: Sequence[tuple[Result, Result]], threshold: float) -> tuple[list[Timing], float | None]:
    """The timings of cases that pass in both runs, and the ratio by which eager's changed as a whole."""
    found = [(timing, _eager_ratio(old, new)) for old, new in pairs if (timing := _measure(old, new, threshold))]
    controls = [
        math.log(eager) for timing, eager in found if eager and timing.outcome not in (Speed.UNLIKE, Speed.BUSY)
    ]
    machine = math.exp(statistics.median(controls)) if controls else None
    tested = sorted((timing for timing, _ in found if timing.p_value is not None), key=lambda t: t.p_value or 0)
    for slower in (True, False):
        significant = True
        for rank, timing in enumerate(t for t in tested if (t.ratio > 1) == slower):
            significant = significant and (timing.p_value or 0) * (len(tested) - rank) <= ALPHA
            timing.outcome = _outcome(timing, significant, 1 if timing.in_turns else machine or 1, threshold)
    return [timing for timing, _ in found], machine


def _outcome(timing: Timing, significant: bool, machine: float, threshold: float) -> Speed:
    assert timing.interval
    limit, change = math.log1p(threshold), math.log(timing.ratio)
    # The back end's own time, compared with the whole machine and not with this model's eager.
    own = math.log(timing.new_ms / timing.old_ms / machine) if timing.new_ms and timing.old_ms else change
    if significant and abs(change) > limit:
        if math.copysign(1, change) * own <= limit / 2:
            return Speed.EAGER_MOVED
        return Speed.SLOWER if change > 0 else Speed.FASTER
    if abs(change) > limit or math.log(timing.interval[1]) > 2 * limit:
        return Speed.NOISY
    return Speed.BOTH_SLOWER if own > 2 * limit else Speed.SAME


def _usable(value: object) -> float | None:
    return value if isinstance(value, int | float) and 1e-30 < value < 1e30 else None


def _latency(result: Result) -> float | None:
    return _usable(result.performance and result.performance.backend_ms) or _usable(SweepData.of(result).latency_ms)


def _eager_ratio(old: Result, new: Result) -> float | None:
    def eager_ms(timed: Performance | None) -> float | None:
        if timed and (old.imported or new.imported):  # An imported row has only these two.
            return _usable((timed.backend_ms or 0) * (timed.speedup or 0))
        return _usable(timed and timed.eager_ms)

    before, after = eager_ms(old.performance), eager_ms(new.performance)
    return after / before if before and after else None


def _measure(old: Result, new: Result, threshold: float) -> Timing | None:
    old_ms, new_ms = _latency(old), _latency(new)
    if any(result.performance and result.performance.disturbed for result in (old, new)):
        return Timing(new, None, None, 1.0, Speed.BUSY)
    before, after = (_usable(result.performance and result.performance.speedup) for result in (old, new))
    if not (before and after and old.performance and new.performance):
        return Timing(new, old_ms, new_ms, new_ms / old_ms, Speed.NO_CONTROL) if old_ms and new_ms else None
    sizes = [result.batch_size or CheckData.of(result).batch_size for result in (old, new)]
    threads = [old.performance.threads, new.performance.threads]
    if any(all(pair) and pair[0] != pair[1] for pair in (sizes, threads)):
        return Timing(new, old_ms, new_ms, before / after, Speed.UNLIKE)
    rounds = [_log_ratios(old.performance), _log_ratios(new.performance)]
    if min(map(len, rounds)) < FEWEST_SAMPLES:
        return Timing(new, old_ms, new_ms, before / after, Speed.FEW)
    from scipy.special import stdtr, stdtrit  # Slow to import, and only timed cases need it.

    if in_turns := bool(old.performance.turns and old.performance.turns == new.performance.turns):
        rounds = [_paired_changes(old.performance, new.performance, threshold)]
    means = [_trimmed_mean(values) for values in rounds]
    change = means[0].value if in_turns else means[1].value - means[0].value
    variance = sum(mean.variance + _drift(values, mean) for values, mean in zip(rounds, means, strict=True))
    variance += 2 * _BETWEEN_RUNS**2
    # Welch and Satterthwaite's degrees of freedom. Uncapped, samples that agree by luck would count as certain.
    freedom = variance**2 / max(sum(side.variance**2 / side.freedom for side in means), 1e-12)
    freedom = min(freedom, sum(side.freedom for side in means))
    half = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
    p_value = float(stdtr(freedom, -abs(change) / math.sqrt(variance)))
    interval = (math.exp(change - half), math.exp(min(change + half, 100)))
    return Timing(new, old_ms, new_ms, math.exp(change), Speed.SAME, interval, p_value, in_turns)


def _paired_changes(old: Performance, new: Performance, threshold: float) -> list[float]:
    """For each round, the logarithm of new over old. Eager's is taken off only where the model itself has changed."""

    def changes(before: Sequence[float], after: Sequence[float]) -> list[float]:
        return [math.log((_usable(b) or 1) / (_usable(a) or 1)) for a, b in zip(before, after, strict=False)]

    eager = changes(old.eager_samples_ms, new.eager_samples_ms)
    backend = changes(old.backend_samples_ms, new.backend_samples_ms)
    if abs(_trimmed_mean(eager).value) < math.log1p(threshold):
        return backend
    return [own - control for own, control in zip(backend, eager, strict=False)]


def _log_ratios(timed: Performance) -> list[float]:
    rounds = zip(timed.eager_samples_ms, timed.backend_samples_ms, strict=False)
    return [math.log(backend / eager) for eager, backend in rounds if _usable(eager) and _usable(backend)]


def _trimmed_mean(values: Sequence[float]) -> _Mean:
    cut = int(len(values) * _TRIMMED)
    kept = sorted(values)[cut : len(values) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    centre = statistics.fmean(winsorised)
    squares = sum((value - centre) ** 2 for value in winsorised)
    return _Mean(statistics.fmean(kept), squares / (len(kept) * (len(kept) - 1)), len(kept) - 1)


def _drift(values: Sequence[float], mean: _Mean) -> float:
    """The variance that slow changes of pace add to a run's mean, which its rounds taken one by one do not show.

    A shared machine holds a pace for a second or so, so a run is taken to have seen two of them.
    """
    if len(values) < _STRETCHES * _SHORTEST_STRETCH:
        return 0.0
    edges = [len(values) * place // _STRETCHES for place in range(_STRETCHES + 1)]
    medians = [statistics.median(values[start:end]) for start, end in itertools.pairwise(edges)]
    return max(0.0, statistics.variance(medians) - _STRETCHES * mean.variance) / 2
