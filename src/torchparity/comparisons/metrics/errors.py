"""What the errors of one output add up to: by example, by column, and in length and direction."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparity.comparisons.metrics.pair import Pair

_ROUNDING = 1e-6
_MOST_KEPT, _KEPT_OF_AN_EXAMPLE = 2**16, 256  # values
_GROUPS, _FEWEST_IN_A_GROUP = 16, 8
_GARBAGE, _FAR_OUTSIDE = 0.9, 20  # times a position's own size, and times the usual error of its example


class Columns(NamedTuple):
    """For each index along one dimension, sums over all else."""

    elements: Tensor
    total: Tensor  # of eager's values
    magnitude: Tensor
    square: Tensor
    error_square: Tensor
    got_square: Tensor
    error_total: Tensor

    @property
    def variation(self) -> Tensor:
        """The sum of squares about the column's mean."""
        return (self.square - self.total**2 / self.elements.clamp(min=1)).clamp(min=0)


class Errors:
    """It keeps a few numbers for each example and each column, a sample of values, and one answer of eager's."""

    def __init__(self) -> None:
        self._errors, self._sizes, self._got_sizes = array("d"), array("d"), array("d")
        self._sample = array("d")  # values of eager's, each followed by its error
        # For each value of an integer output, the examples that have it, and those where the back end has it too.
        self.classes, self.kept_classes = Counter[int](), Counter[int]()
        self._columns: dict[int, Tensor] = {}
        self._first: Tensor | None = None
        self._worst = (-1.0, 0, "")  # error, with the number and the place of its example
        self._squared_error = self._squared_distance = self._squared_length_error = 0.0
        self.feature_dim, self.elements = 1, 0  # of an example
        self.is_float = self.are_probabilities = True
        self.largest_value = 0.0
        self.garbage_positions, self.first_garbage = 0, ""  # their number, and the place of the first

    def add(self, pair: Pair, places: Sequence[str]) -> None:
        errors = worst_errors(pair)
        worst = int(errors.argmax())
        self._worst = max(self._worst, (float(errors[worst]), len(self._errors) + worst, places[worst]))
        self._errors.extend(errors.tolist())
        self._sizes.extend(pair.sizes.tolist())
        self._squared_error += float(pair.errors.square().sum())
        self._add_distances(pair)
        self.is_float, self.elements = pair.is_float, pair.eager[0].numel()
        self.are_probabilities &= pair.are_probabilities
        self._add_columns(pair)
        if pair.is_float:
            self.largest_value = max(self.largest_value, float(pair.values[0].max()))
            self._got_sizes.extend(pair.mean(pair.values[1].square()).sqrt().tolist())
            self._add_sample(pair)
            self._add_positions(pair, places)
            ours, theirs = (side.norm(dim=pair.feature_dim).double() for side in pair.values)
            self._squared_length_error += float((ours - theirs).square().sum())
        else:
            self._add_classes(pair)

    def _add_positions(self, pair: Pair, places: Sequence[str]) -> None:
        """One wrong token hardly shows in the error of a long text. A probability may flip in a sound model."""
        if min(pair.positions, pair.width) < _FEWEST_IN_A_GROUP or pair.are_probabilities:
            return
        squares = (pair.squared_errors, pair.values[0].square())
        errors, sizes = (each.mean(pair.feature_dim).flatten(1).sqrt() for each in squares)
        usual = errors.where(pair.real_positions, math.nan).nanmedian(1, keepdim=True).values
        is_garbage = (errors > _GARBAGE * sizes.maximum(pair.sizes[:, None])) & (errors > _FAR_OUTSIDE * usual)
        if is_garbage.any() and not self.garbage_positions:
            row, position = is_garbage.nonzero()[0].tolist()
            self.first_garbage = f"position {position} of {places[row]}"
        self.garbage_positions += int(is_garbage.sum())

    def _add_sample(self, pair: Pair) -> None:
        if len(self._sample) >= 2 * _MOST_KEPT:
            return
        count, most = pair.eager.numel(), _KEPT_OF_AN_EXAMPLE * len(pair.eager)
        places = torch.from_numpy(np.random.default_rng(self.count).choice(count, min(count, most), replace=False))
        places = places[pair.counts.expand(pair.eager.shape).take(places)]
        ours, theirs = (side.take(places) for side in pair.values)
        self._sample.extend(torch.stack([ours, theirs - ours], 1).flatten().tolist())

    def _add_classes(self, pair: Pair) -> None:
        if len(self.classes) >= _MOST_KEPT:
            return
        for ours, theirs, counts in zip(pair.eager, pair.got, pair.counts.expand(pair.eager.shape), strict=True):
            self.classes.update(ours[counts].unique().tolist())
            self.kept_classes.update(ours[counts & (ours == theirs)].unique().tolist())

    def _add_distances(self, pair: Pair) -> None:
        """From the first example's answer, at the places that both have."""
        ours = pair.values[0]
        if self._first is None:
            self._first = ours[:1].clone()
        if self._first.dim() == ours.dim():
            sizes = zip(self._first.shape[1:], ours.shape[1:], strict=True)
            common = (slice(None), *(slice(min(both)) for both in sizes))
            distances = pair.squared_distances(ours[common], self._first[common]) * pair.counts[common]
            counts = pair.counts[common].expand(distances.shape).flatten(1).sum(1)
            self._squared_distance += float((distances.flatten(1).sum(1) / counts.clamp(min=1)).sum())

    def _add_columns(self, pair: Pair) -> None:
        ours, theirs = pair.values
        self.feature_dim = pair.feature_dim % ours.dim()
        terms = [pair.counts.expand(ours.shape), ours, ours.abs(), ours.square()]
        terms += [pair.squared_errors, theirs.square(), theirs - ours]
        for dim in range(1, ours.dim()):
            others = [other for other in range(ours.dim()) if other != dim]
            sums = torch.stack([term.sum(others).double() for term in terms])
            both = (sums, self._columns.get(dim, sums[:, :0]))
            self._columns[dim] = torch.nn.utils.rnn.pad_sequence([each.T for each in both]).sum(1).T

    @property
    def count(self) -> int:
        return len(self._errors)

    @property
    def columns(self) -> dict[int, Columns]:
        return {dim: Columns(*sums) for dim, sums in self._columns.items()}

    @property
    def error(self) -> float:
        """The root mean square over all examples, as ``size`` and ``spread`` are."""
        return math.sqrt(self._squared_error / self.count)

    @property
    def size(self) -> float:
        return math.sqrt(np.square(self._sizes).mean())

    @property
    def spread(self) -> float:
        """How much eager's answer varies between examples. It is 0 for a constant output."""
        variance = self._squared_distance / max(self.count - 1, 1) / 2
        if self.is_float:
            features = self.columns[self.feature_dim]
            variance = min(variance, float(features.variation.sum() / features.elements.sum().clamp(min=1)))
        return math.sqrt(variance) if variance > (_ROUNDING * self.size) ** 2 else 0.0

    @property
    def length_error(self) -> float:
        """By how much the lengths of the vectors are off, as a share."""
        return math.sqrt(self._squared_length_error / float(self.columns[self.feature_dim].square.sum()))

    def systematic_share(self, *, with_shift: bool) -> float:
        """How much of the squared error is settled by eager's value alone, as that of a shift or of clipping is."""
        values, errors = np.array(self._sample).reshape(-1, 2).T
        count = min(_GROUPS, len(values) // _FEWEST_IN_A_GROUP)
        if not (count and errors.any()):
            return 0.0
        groups = np.array_split(errors[values.argsort()], count)
        noise = sum(group.var() * len(group) for group in groups) / (len(errors) - count)
        total = np.square(errors).mean()
        return max(float(((total if with_shift else errors.var()) - noise) / total), 0.0)

    def bias_share(self, *, with_shift: bool) -> float:
        """How much of the squared error is a constant for each column."""
        sums = self.columns[self.feature_dim]
        explained = (sums.error_total.square() / sums.elements.clamp(min=1)).sum()
        if not with_shift:
            explained -= sums.error_total.sum().square() / sums.elements.sum()
        return float(explained / sums.error_square.sum())

    def factors(self) -> np.ndarray:
        """For each example, how many times as large as eager's answer it is."""
        ours = np.array(self._sizes)
        return np.divide(self._got_sizes, ours, out=np.ones_like(ours), where=ours > 0)

    def by_example(self) -> np.ndarray:
        return self.comparable(np.array(self._errors), np.array(self._sizes))

    def comparable(self, errors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """An example with larger values than usual may have larger errors too."""
        usual = float(np.median(self._sizes)) or self.size
        return errors / np.maximum(sizes / usual, 1) if usual else errors

    def place_of(self, number: int) -> str:
        return self._worst[2] if number == self._worst[1] else f"example {number + 1}"


def worst_errors(pair: Pair) -> Tensor:
    """For each example. Without a batch dimension, an example may hide in any position, so that is the worst one's."""
    if pair.has_rows or not pair.is_float:
        return pair.errors
    return pair.by_position(pair.squared_errors).mean(-1).amax(1).double().sqrt()
