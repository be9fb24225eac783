"""Did the compiled arm train the same model? Plain numbers in, a status out.

Two tests complement each other. Over the first steps, rounding has not yet grown, so the loss and the
gradient's norm must follow eager's as closely as eager follows itself from jittered weights. At the end,
the paired difference of each metric must be small beside eager's own spread over seeds.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from torchparity.check.checklist import Checklist
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.results.record import Status

EARLY_STEPS = 10
JITTERS = 2  # runs from disturbed weights, for each seed
# The relative size of the jitter. In float32 it is 16 epsilons, since a compiler also reorders long sums.
ROUNDING = {"float32": 2.0**-19, "amp_fp16": 2.0**-11, "amp_bf16": 2.0**-8}
NOISE_FACTOR, SPREAD_FACTOR = 8, 2
_LEAST_RELATIVE_SPREAD = 1e-4
_LEAST_LOSS_DROP = 0.01
_CONFIDENCE = 0.95  # of each end of the interval, as in two one-sided tests
_EARLY = "the early steps"
_SERIES = {"losses": "loss", "gradient_norms": "gradient's norm"}


@dataclass(frozen=True)
class Curve:
    losses: list[float]
    gradient_norms: list[float]  # not finite at a step that overflowed


@dataclass(frozen=True)
class Trained:
    curve: Curve
    final: dict[str, float]  # the metrics, and "loss"


@dataclass(frozen=True)
class Pair:
    """Everything of one seed."""

    seed: int
    untrained: dict[str, float]
    eager: Trained
    jittered: Sequence[Curve]
    compiled: Trained


@dataclass(frozen=True)
class Early:
    steps: int  # that could be compared
    worst: float  # the largest gap, as a multiple of the allowed one
    first_excess: str | None


@dataclass(frozen=True)
class Difference:
    """Compiled less eager, over the seeds."""

    mean: float
    low: float
    high: float
    margin: float


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str
    early: list[Early]
    final: dict[str, Difference]


def _comparable_steps(first: Curve, second: Curve) -> int:
    """Once one run has skipped a step for overflow and the other has not, they rightly part."""
    norms = list(zip(first.gradient_norms, second.gradient_norms, strict=False))[:EARLY_STEPS]
    return next((step for step, (a, b) in enumerate(norms) if math.isfinite(a) != math.isfinite(b)), len(norms))


def _gap(reference: float, value: float) -> float:
    if not math.isfinite(reference):
        return 0.0
    return abs(value - reference) / max(abs(reference), 1e-30) if math.isfinite(value) else math.inf


def allowed_gaps(pairs: Sequence[Pair], series: str, dtype: str) -> list[float]:
    """For each early step, the relative gap from eager that rounding can explain."""
    noise = [ROUNDING[dtype]] * EARLY_STEPS
    for pair in pairs:
        for curve in pair.jittered:
            for step in range(_comparable_steps(pair.eager.curve, curve)):
                gap = _gap(getattr(pair.eager.curve, series)[step], getattr(curve, series)[step])
                noise[step] = max(noise[step], gap if math.isfinite(gap) else 0.0)
    return [NOISE_FACTOR * value for value in itertools.accumulate(noise, max)]


def _early(pair: Pair, allowed: dict[str, list[float]], dtype: str) -> Early:
    eager, compiled = pair.eager.curve, pair.compiled.curve
    steps = min(EARLY_STEPS, len(eager.losses))
    # Only float16 has a scaler. With it, overflows that a lower scale does not end are a fault too.
    if dtype == "amp_fp16" and any(map(math.isfinite, compiled.gradient_norms[:EARLY_STEPS])):
        steps = _comparable_steps(eager, compiled)
    worst, first = 0.0, None
    for step, (series, label) in itertools.product(range(steps), _SERIES.items()):
        theirs, ours, limit = getattr(eager, series)[step], getattr(compiled, series)[step], allowed[series][step]
        worst = max(worst, _gap(theirs, ours) / limit)
        if worst > 1 and first is None:
            first = (
                f"with seed {pair.seed}, the {label} at step {step + 1} is {ours:.7g} against eager's {theirs:.7g}, "
                f"where rounding explains a gap of {limit * abs(theirs):.2g}"
            )
    return Early(steps, worst, first)


def _difference(pairs: Sequence[Pair], metric: str, dtype: str, held_out: int) -> Difference:
    eager = [pair.eager.final[metric] for pair in pairs]
    gaps = [pair.compiled.final[metric] - value for pair, value in zip(pairs, eager, strict=True)]
    # Seeds may agree by luck, but no spread is smaller than what one example, or rounding, can change.
    rounding = statistics.fmean(eager) * max(ROUNDING[dtype], _LEAST_RELATIVE_SPREAD)
    margin = SPREAD_FACTOR * max(statistics.stdev(eager), rounding if metric == "perplexity" else 1 / held_out)
    mean = statistics.fmean(gaps)
    half = float(stdtrit(len(gaps) - 1, _CONFIDENCE)) * statistics.stdev(gaps) / math.sqrt(len(gaps))
    return Difference(mean, mean - half, mean + half, margin)


def _is_finite(outcome: Trained) -> bool:
    return all(map(math.isfinite, outcome.final.values()))


def _learned_nothing(pairs: Sequence[Pair], chance: dict[str, float], held_out: int) -> str | None:
    metric = next(iter(chance))
    score, level = statistics.fmean(pair.eager.final[metric] for pair in pairs), chance[metric]
    if metric == "perplexity":
        beats_chance = score < level * (1 - _LEAST_LOSS_DROP)
    else:
        beats_chance = score > level + 2 * math.sqrt(level * (1 - level) / held_out)
    if not beats_chance:
        return f"its {metric} of {score:.4g} is not clearly better than chance, {level:.4g}"
    before = statistics.fmean(pair.untrained["loss"] for pair in pairs)
    after = statistics.fmean(pair.eager.final["loss"] for pair in pairs)
    # A classifier that has grown too sure of itself has learned, though its loss may have risen.
    gain = score - statistics.fmean(pair.untrained[metric] for pair in pairs)
    gained = metric != "perplexity" and gain > 1 / math.sqrt(held_out)
    if after > before * (1 - _LEAST_LOSS_DROP) and not gained:
        return f"its held-out loss went from {before:.4g} to {after:.4g}"
    return None


def judge(pairs: Sequence[Pair], dtype: str, chance: dict[str, float], held_out: int) -> Verdict:
    """``chance`` names the metrics, the main one first; ``held_out`` is the number of examples scored."""
    allowed = {series: allowed_gaps(pairs, series, dtype) for series in _SERIES}
    early = [_early(pair, allowed, dtype) for pair in pairs]
    measurable = len(pairs) > 1 and all(_is_finite(pair.eager) and _is_finite(pair.compiled) for pair in pairs)
    final = {metric: _difference(pairs, metric, dtype, held_out) for metric in chance} if measurable else {}
    checklist = Checklist([_EARLY, *chance])
    if diverged := [pair.seed for pair in pairs if not _is_finite(pair.eager)]:
        reason = f"eager itself diverged with seed {diverged[0]}; lower --learning-rate"
        checklist.add([Conclusion(_EARLY, Finding.NOT_CHECKED, reason)])
    else:
        if why := _learned_nothing(pairs, chance, held_out):
            advice = "try more --steps, another --learning-rate or more data"
            reason = f"eager learned nothing, so agreement shows little: {why}; {advice}"
            checklist.add([Conclusion(next(iter(chance)), Finding.NOT_CHECKED, reason)])
        checklist.add([_of_early_steps(early)])
        checklist.add(_of_final_metrics(pairs, final, next(iter(chance))))
    outcome = checklist.decide()
    return Verdict(outcome.status, outcome.detail, early, final)


def _more_seeds(seeds: int) -> str:
    return f"run more seeds, such as --seeds {max(3, 2 * seeds)}"


def _of_early_steps(early: list[Early]) -> Conclusion:
    seeds, parted = len(early), [each.first_excess for each in early if each.first_excess]
    agreeing = [each for each in early if each.steps and not each.first_excess]
    # One seed in several may cross a kink, such as ReLU's, that no jittered run crossed. A fault shows in most.
    if 2 * len(parted) > seeds:
        reason = f"the early curves part in {len(parted)} of {seeds} seed(s): {parted[0]}"
        return Conclusion(_EARLY, Finding.DIFFERS, reason)
    if 4 * len(agreeing) < 3 * seeds:
        why = parted[0] if parted else "only one arm overflowed at the first step"
        reason = f"the early curves agree in {len(agreeing)} of {seeds} seeds: {why}; {_more_seeds(seeds)}"
        return Conclusion(_EARLY, Finding.NOT_CHECKED, reason)
    steps = min(each.steps for each in agreeing)
    return Conclusion(_EARLY, Finding.HELD, f"the first {steps} steps agree in {len(agreeing)} of {seeds} seeds")


def _of_final_metrics(pairs: Sequence[Pair], final: dict[str, Difference], main: str) -> Iterator[Conclusion]:
    more_seeds = _more_seeds(len(pairs))
    if diverged := [pair.seed for pair in pairs if not _is_finite(pair.compiled)]:
        reason = f"with seed {diverged[0]}, the compiled arm's held-out loss is not finite"
        yield Conclusion(main, Finding.DIFFERS, reason)
    elif not final:
        reason = f"the early curves agree, but one seed has no spread to judge by; {more_seeds}"
        yield Conclusion(main, Finding.NOT_CHECKED, reason)
    for metric, gap in final.items():
        if gap.low > gap.margin or gap.high < -gap.margin:
            yield Conclusion(metric, Finding.DIFFERS, _describe(metric, gap))
        elif gap.low < -gap.margin or gap.high > gap.margin:
            yield Conclusion(metric, Finding.NOT_CHECKED, f"{_describe(metric, gap)}; {more_seeds}")
        else:
            yield Conclusion(metric, Finding.HELD, _describe(metric, gap) if metric == main else "")


def _describe(metric: str, gap: Difference) -> str:
    return (
        f"the final {metric} differs from eager's by {gap.mean:+.2g} (90% interval {gap.low:+.2g} to {gap.high:+.2g}), "
        f"and eager's spread over seeds allows {gap.margin:.2g}"
    )


def break_even(extra_ms: float, eager_ms: float, compiled_ms: float) -> int | None:
    """After how many steps the time saved has paid for ``extra_ms`` of compiling; None for never.

    Example:
        >>> break_even(1000, 10, 6), break_even(1000, 10, 12)
        (250, None)
    """
    return max(1, math.ceil(extra_ms / (eager_ms - compiled_ms))) if compiled_ms < eager_ms else None
