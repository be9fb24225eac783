"""Speed-ups and their intervals."""

import math
import statistics
from collections.abc import Sequence

from torchparity.results.record import Estimate, GenerationSpeed, Performance

CONFIDENCE = 0.95


def speedup(eager: Sequence[float], backend: Sequence[float]) -> tuple[float, tuple[float, float] | None]:
    """The geometric mean of the rounds' ratios, with Student's interval; none for a single round.

    Example:
        >>> value, (low, high) = speedup([20, 22, 21], [10, 10, 10])
        >>> round(value, 2), low < value < high
        (2.1, True)
    """
    logs = [math.log(a / b) for a, b in zip(eager, backend, strict=True)]
    mean = statistics.fmean(logs)
    if len(logs) < 2:
        return math.exp(mean), None
    from scipy.special import stdtrit  # Slow to import, and only timed cases need it.

    half = float(stdtrit(len(logs) - 1, (1 + CONFIDENCE) / 2)) * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), (math.exp(mean - half), math.exp(mean + half))


def paired(eager: list[float], backend: list[float], threads: int, contention: float | None) -> Performance:
    """The record of two sides that were timed in turns, from their samples in milliseconds."""
    ratio, interval = speedup(eager, backend)
    timed = Performance(
        threads=threads,
        contention=contention,
        eager_samples_ms=eager,
        backend_samples_ms=backend,
        eager_ms=statistics.median(eager),
        backend_ms=statistics.median(backend),
    )
    return timed if timed.disturbed else timed.model_copy(update={"speedup": ratio, "speedup_interval": interval})


def generation_speed(first_ms: Sequence[float], whole_ms: Sequence[float], count: int) -> GenerationSpeed:
    """From the times to the first token and to the last."""

    def estimate(values: Sequence[float]) -> Estimate:
        value, interval = speedup(values, [1.0] * len(values))
        return Estimate(value=value, interval=interval)

    later = [each - statistics.median(first_ms) for each in whole_ms]
    rate = estimate([1000 * (count - 1) / each for each in later]) if count > 1 and min(later) > 0 else None
    return GenerationSpeed(first_token_ms=estimate(first_ms), tokens_per_second=rate)
