"""A confidence interval for a mean over examples, which holds for skewed values too.

It is Gaffke's: each end is a quantile of the mean under random (Dirichlet) weights, after one more example has been
added far out on that side. That example stands for a tail which the sample has not shown. For values of 0 and 1 this is
the interval of Clopper and Pearson.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from torchparity.measure.statistics import CONFIDENCE

# The added example lies this many times as far from the median as the farthest real one on its side, and the second
# number over the squared count more. Both come from simulations on values as skewed as KL divergences.
_REACH, _REACH_OF_FEW = 3, 1500
_MOST_EXAMPLES = 1e7


def _quantile(values: np.ndarray, added: float, share: float, copies: float) -> float:
    """From the exact first three moments of the weighted mean, as a gamma distribution."""
    from scipy.special import gammaincinv, ndtri

    count = len(values) * copies + 1
    mean = (values.sum() * copies + added) / count
    second, third = ((((values - mean) ** n).sum() * copies + (added - mean) ** n) / count for n in (2, 3))
    if (spread := math.sqrt(second / (count + 1))) < 1e-100:
        return float(mean)
    skew = 2 * third / ((count + 1) * (count + 2)) / spread**3
    if abs(skew) < 1e-4:
        return float(mean + spread * ndtri(share))
    shape = 4 / skew**2
    return float(mean + spread * skew / 2 * (gammaincinv(shape, share if skew > 0 else 1 - share) - shape))


def of_mean(
    sample: Sequence[float], bounds: tuple[float, float] = (-math.inf, math.inf), step: float = 0, copies: float = 1
) -> tuple[float, float]:
    """``step`` is the least by which two values can differ. ``copies`` gives the interval of a larger such sample.

    Example:
        >>> [round(end, 2) for end in of_mean([1.0] * 64, (0, 1), step=1)]
        [0.94, 1.0]
    """
    values = np.asarray(sample, dtype=np.float64)
    middle, tail = float(np.median(values)), (1 - CONFIDENCE) / 2
    reach = _REACH + _REACH_OF_FEW / (len(values) * copies) ** 2
    below, above = (
        reach * max(abs(float(end) - middle), float(values.std()), step) for end in (values.min(), values.max())
    )
    low = _quantile(values, max(bounds[0], middle - below), tail, copies)
    high = _quantile(values, min(bounds[1], middle + above), 1 - tail, copies)
    return float(max(bounds[0], min(low, values.mean()))), float(min(bounds[1], max(high, values.mean())))


def examples_needed(count: int, decides: Callable[[float], bool]) -> int | None:
    """About how many examples like these would decide. ``decides`` takes a number of copies of the sample."""
    copies = 1.0
    while (copies := copies * 1.25) * count < _MOST_EXAMPLES:
        if decides(copies):
            return int(float(f"{math.ceil(copies * count):.2g}"))
    return None
