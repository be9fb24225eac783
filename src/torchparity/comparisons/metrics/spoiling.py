"""The proof that a requirement could have failed: it is tried on wrong answers that are made from eager's own."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from torchparity.common.errors import UsageError
from torchparity.comparisons.metrics import series
from torchparity.comparisons.metrics.pair import Pair
from torchparity.comparisons.metrics.requirement import Requirement
from torchparity.comparisons.metrics.series import Series
from torchparity.comparisons.metrics.summary import Summary

ANOTHER, NEGATED, RESCALED, ZEROED = "another example's answer", "negated", "rescaled", "one column zeroed"
SHIFTED = "shifted"
_FACTOR = 1.5
_SHIFT = 0.35  # of the distance between two examples, which is about half of what the output varies by
_MOST_EXAMPLES, _MOST_ELEMENTS, _FEWEST_EXAMPLES = 512, 2**22, 8


def _spoiled(pair: Pair, first: Tensor) -> Iterator[tuple[str, Tensor]]:
    """``first`` is eager's answer for the first example."""
    if first.dim() == pair.eager.dim():
        for dim, size in enumerate(pair.eager.shape):
            first = first.index_select(dim, torch.arange(size) % first.shape[dim])
        yield ANOTHER, first
        if pair.is_float:
            yield SHIFTED, pair.eager + _SHIFT * replace(pair, got=first).errors.square().mean().sqrt().item()
    if not pair.is_float:
        yield NEGATED, ~pair.eager
        return
    yield NEGATED, -pair.eager
    yield RESCALED, pair.eager * _FACTOR
    smallest = pair.by_position(pair.values[0]).abs().sum((0, 1)).argmin()
    yield ZEROED, pair.eager.index_fill(pair.feature_dim, smallest, 0)


class Spoiling:
    """For one output. The first examples are enough."""

    def __init__(self, metrics: Collection[str]) -> None:
        self._series: dict[str, dict[str, Series]] = {metric: {} for metric in metrics}
        self._first: Tensor | None = None
        self._examples = self._elements = 0

    def add(self, pair: Pair) -> None:
        has_enough = self._elements >= _MOST_ELEMENTS and self._examples >= _FEWEST_EXAMPLES
        if has_enough or self._examples >= _MOST_EXAMPLES or not self._series:
            return
        if self._first is None:
            self._first = pair.eager[:1].clone()
        self._examples += len(pair.eager)
        self._elements += pair.eager.numel()
        for how, wrong in _spoiled(pair, self._first):
            spoiled = replace(pair, got=wrong)
            for metric, by_kind in self._series.items():
                with suppress(UsageError):  # The metric of a user may have no value for a wrong answer.
                    by_kind.setdefault(how, series.create(metric, pair)).add(spoiled)

    def seen_by(self, asked: Requirement) -> set[str]:
        """The ways of spoiling that make the requirement fail."""
        seen = set()
        for how, own in self._series[asked.metric].items():
            values = own.values()
            if len(values) and not asked.holds(Summary(asked.metric, values, quantile=asked.quantile).value):
                seen.add(how)
        return seen
