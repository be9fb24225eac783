"""From the examples' values to one figure with its interval, and to a conclusion about a requirement."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torchparity.comparisons.conclusion import Conclusion, Finding, requirement_item
from torchparity.comparisons.metrics import requirement
from torchparity.comparisons.metrics.requirement import Requirement
from torchparity.measure import intervals
from torchparity.measure.statistics import CONFIDENCE
from torchparity.results import signature

FEWEST_EXAMPLES = 5
_SLACK, _MOST_SLACK, _DECIBELS_OF_SLACK = 0.5, 0.1, 1.0


def shown(metric: str, value: float) -> float:
    return math.exp(min(value, 700)) if metric == "perplexity_ratio" else float(value)


@dataclass
class Summary:
    metric: str
    values: np.ndarray
    step: float = 0
    quantile: float | None = None  # None for the mean, and 0 or 1 for the worst example
    is_by_call: bool = False  # It has one value for each batch, where other outputs have one for each example.

    @cached_property
    def value(self) -> float:
        if self.quantile is None:
            return shown(self.metric, self.values.mean())
        return shown(self.metric, np.quantile(self.values, self.quantile, method="inverted_cdf"))

    def interval(self, copies: float = 1) -> tuple[float, float]:
        """``copies`` gives that of a larger such sample. The worst example is a fact, and has no interval."""
        if self.quantile in (0, 1):
            return self.value, self.value
        low, high = requirement.traits(self.metric).bounds
        if self.metric == "perplexity_ratio":
            low = -math.inf
        bounds = (min(low, self.values.min()), high)
        if self.quantile is None:
            ends = intervals.of_mean(self.values.tolist(), bounds, self.step, copies)
        else:
            ends = _of_quantile(self.values, self.quantile, bounds, copies)
        return shown(self.metric, max(low, ends[0])), shown(self.metric, ends[1])

    def meets(self, asked: Requirement) -> bool | None:
        if self.is_by_call and all(asked.holds(shown(self.metric, value)) for value in self.values):
            return True
        if len(self.values) < FEWEST_EXAMPLES and self.quantile not in (0, 1):
            return None
        return asked.decide(*self.interval())

    def conclusion(self, asked: Requirement, output: str, worst: str) -> Conclusion:
        item, is_met, count = requirement_item(str(asked)), self.meets(asked), len(self.values)
        if is_met:
            return Conclusion(item, Finding.HELD)
        interval = "" if asked.summary == requirement.WORST else " ({:.4g} to {:.4g})".format(*self.interval())
        words = f"{asked.subject} of {output} is {self.value:.4g}{interval} on {count:,} examples"
        if is_met is False:
            reason = f"{words}, which misses {asked}" + (f". The worst example is {worst}" if worst else "")
            accepted = self.value + (-self._slack() if asked.at_least else self._slack())
            missed = {f"{asked.subject} of {output}": signature.measured(self.value, accepted)}
            return Conclusion(item, Finding.DIFFERS, reason, differences=missed)
        needed = intervals.examples_needed(count, lambda copies: asked.decide(*self.interval(copies)) is not None)
        advice = f"about {max(needed, 2 * FEWEST_EXAMPLES):,} examples would" if needed else "it lies on the limit"
        return Conclusion(item, Finding.NOT_CHECKED, f"{words}, which does not decide {asked}; {advice}", advice="")

    def _slack(self) -> float:
        """By how much a recorded miss may get worse, as it does from one processor to the next."""
        if self.metric == "snr":
            return _DECIBELS_OF_SLACK
        perfect = requirement.traits(self.metric).perfect
        if perfect is None:
            return _MOST_SLACK * min(abs(self.value), abs(1 - self.value))
        distance = abs(self.value - perfect)
        return min(_SLACK * distance, _MOST_SLACK * max(distance, 0.5))


def _of_quantile(values: np.ndarray, share: float, bounds: tuple[float, float], copies: float) -> tuple[float, float]:
    """Two of the sorted values, which holds for any distribution. Too few examples leave an end open."""
    from scipy.stats import binom

    ends = np.concatenate([bounds[:1], np.sort(values), bounds[1:]])
    low, high = binom.interval(CONFIDENCE, round(len(values) * copies), share)
    return float(ends[math.ceil(low / copies)]), float(ends[min(math.ceil((high + 1) / copies), len(ends) - 1)])
