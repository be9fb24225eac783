"""The values of one metric of one output, example by example."""

import functools
import math
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchparity.common.errors import UsageError, describe
from torchparity.comparisons.metrics import formulas, requirement
from torchparity.comparisons.metrics.pair import Pair
from torchparity.models import names
from torchparity.results import provenance

MOST_VECTORS = 4096  # among which nearest neighbours are looked for
_QUERIES = 256  # at a time


class Series:
    """It keeps one number for each example."""

    def __init__(self, metric: str) -> None:
        self.metric = metric
        self.step = 0.0  # the least by which the values of two examples can differ, if they are counts
        self._values = array("d")

    def of(self, pair: Pair) -> Tensor | None:
        """The values of these examples, or None if they depend on the other examples."""
        return formulas.values(self.metric, pair).nan_to_num(0)

    def add(self, pair: Pair) -> Tensor | None:
        values = self.of(pair)
        assert values is not None
        self._values.extend(values.tolist())
        if requirement.traits(self.metric).is_counted:
            counted = pair.real_positions.sum() * (1 if pair.is_float else pair.width)
            self.step = max(self.step, len(values) / max(int(counted), 1))
        return values

    def values(self) -> np.ndarray:
        return np.array(self._values)


class _Users(Series):
    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = names.resolve(names.split(self.metric))
        return function

    def of(self, pair: Pair) -> Tensor:
        function, values = self._function, []
        sides = (side.masked_fill(~pair.real, 0).split(1) for side in (pair.eager, pair.got))
        try:
            with provenance.users_code():
                for eager, got in zip(*sides, strict=True):
                    values.append(float(torch.as_tensor(function(eager, got), dtype=torch.float64).mean()))
        except Exception as error:
            how = "it is called with eager's output and the back end's, and --output chooses the outputs"
            raise UsageError(f"the metric {self.metric} gave no number ({how}): {describe(error)}") from None
        if not all(map(math.isfinite, values)):
            raise UsageError(f"the metric {self.metric} gave NaN or infinity, of which there is no mean")
        return torch.tensor(values, dtype=torch.float64)


class _AcrossNumbers(Series):
    """Of one number for each example, on both sides. Of two classes, that is the difference of their scores."""

    def of(self, pair: Pair) -> None:
        return None

    def add(self, pair: Pair) -> None:
        both = torch.stack([side.flatten(1) for side in pair.values], 1)
        self._values.extend((both.diff() if both.shape[-1] == 2 else both[..., 0]).flatten().tolist())

    def values(self) -> np.ndarray:
        ours, theirs = torch.from_numpy(super().values()).view(-1, 2).T
        if self.metric == "rank_correlation":  # The mean of these is Spearman's correlation.
            ours, theirs = formulas.standard_ranks(ours), formulas.standard_ranks(theirs)
            if ours.any() and not theirs.any():
                return np.zeros(len(ours))
            return np.asarray(1 - (ours - theirs).square() / 2)
        # The cosine of two numbers is only their sign. Here the examples together make one vector.
        return np.asarray(1 - ((ours - theirs).square() / (2 * ours.square().mean())).nan_to_num(0).clamp(max=2))


class _Neighbours(Series):
    """The share of an example's nearest neighbours among the other examples that are eager's too, by cosine."""

    def __init__(self, metric: str) -> None:
        super().__init__(metric)
        self._k = int(metric.partition("@")[2])
        self.step = 1 / self._k
        self._kept: list[Tensor] = []
        self._room = MOST_VECTORS

    def of(self, pair: Pair) -> None:
        return None

    def add(self, pair: Pair) -> None:
        both = torch.stack([side.flatten(1)[: self._room] for side in pair.values])
        if self._kept and both.shape[-1] != self._kept[0].shape[-1]:
            raise UsageError(f"{self.metric} needs vectors of one length; choose such an output with --output")
        if self._room:
            self._kept.append(torch.nn.functional.normalize(both.float(), dim=-1))
            self._room -= both.shape[1]

    def values(self) -> np.ndarray:
        if MOST_VECTORS - self._room < 2 * self._k:  # Nearly every example would be a neighbour.
            return np.empty(0)
        vectors, found = torch.cat(self._kept, 1), []
        for start in range(0, vectors.shape[1], _QUERIES):
            similarities = vectors[:, start : start + _QUERIES] @ vectors.mT
            similarities.diagonal(start, 1, 2).fill_(-math.inf)
            found.append(formulas.overlaps(similarities[0], similarities[1], self._k))
        return np.asarray(torch.cat(found))


def create(metric: str, like: Pair) -> Series:
    if requirement.is_users(metric):
        return _Users(metric)
    if requirement.RECALL.fullmatch(metric):
        return _Neighbours(metric)
    if like.eager[0].numel() <= {"cosine": 1, "rank_correlation": 2}.get(metric, 0):
        return _AcrossNumbers(metric)
    return Series(metric)
