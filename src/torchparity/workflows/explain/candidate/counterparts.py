"""Which values of a candidate are the model's, whatever their layers are called, and where the two first part.

A value of the model may be missing from a right candidate, which has fused it away. What follows from it is then found
again. So the fault lies among the values from which nothing that is found follows.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchparity.workflows.explain.candidate.trace import Call, Trace, Value

_ALIKE, _CLOSE, _SLIGHT = 0.6, 0.3, 0.01  # errors, as shares of the norm
_HIDDEN = 1e4  # A value this many times the usual size is a mask.


def _arrangements(tensor: Tensor, shape: torch.Size) -> Iterator[Tensor]:
    yield tensor.reshape(shape)
    if sorted(tensor.shape) == sorted(shape) and tensor.dim() <= 5:
        for order in itertools.islice(itertools.permutations(range(tensor.dim())), 1, None):
            if tensor.permute(order).shape == shape:
                yield tensor.permute(order)


def difference(ours: Tensor, theirs: Tensor) -> Tensor:
    """In the arrangement that fits best. NaN and infinities agree with themselves, and are far from all else."""
    gaps = (
        (each - ours).abs().nan_to_num(1e30, 1e30).masked_fill((each == ours) | (each.isnan() & ours.isnan()), 0)
        for each in _arrangements(theirs.to(ours), ours.shape)
    )
    return min(gaps, key=lambda gap: float(gap.double().norm()))


def _norm(tensor: Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).norm())


def error(ours: Tensor, theirs: Tensor) -> float:
    return _norm(difference(ours, theirs)) / (_norm(ours) or 1e-30)


@dataclass
class Divergence:
    ours: Value
    theirs: Value | None
    fused: list[Call]  # the layers before it that have no value in the candidate


class Counterparts:
    """``names`` gives each of the candidate's layers the paths that it may have in the model."""

    def __init__(self, model: Trace, other: Trace, names: Mapping[object, Collection[str]]) -> None:
        self._model, self._other = model, other
        self._by_size: dict[int, list[Value]] = defaultdict(list)
        for value in other.values:
            self._by_size[value.tensor.numel()].append(value)
        self._norms = {value: _norm(value.tensor) for value in (*model.values, *other.values)}
        self._namesakes: dict[tuple[str, int], list[Call]] = defaultdict(list)
        for call in other.calls:
            for name in names.get(call.layer, [""]):
                self._namesakes[name, call.occurrence].append(call)
        self.found: dict[Value, list[Value]] = {}  # for each of the model's values, those that equal it
        self._claimed: dict[Value, set[int]] = {}  # the same the other way round

    def least_gap(self, ours: Value) -> float:
        alike = (each for each in self._by_size[ours.tensor.numel()] if each.is_between_layers)
        return min((float(difference(ours.tensor, each.tensor).max()) for each in alike), default=math.inf)

    def match(self, allowed: Mapping[Value, float]) -> None:
        for ours in self._model.values:
            reach = allowed[ours] * ours.tensor.numel() ** 0.5
            near = (v for v in self._by_size[ours.tensor.numel()] if abs(self._norms[v] - self._norms[ours]) <= reach)
            self.found[ours] = [each for each in near if difference(ours.tensor, each.tensor).max() <= allowed[ours]]
            for each in self.found[ours]:
                self._claimed.setdefault(each, set()).add(ours.number)

    def named(self, ours: Value) -> list[Value]:
        """What the layers of the same names return, or else take."""
        found: list[Value] = []
        for side, calls in (("outputs", ours.made_by), ("inputs", ours.taken_by)):
            for call in calls if not found else ():
                place = getattr(call, side).index(ours)
                for theirs in self._namesakes[call.path, call.occurrence]:
                    found += getattr(theirs, side)[place : place + 1]
        return [each for each in found if each.tensor.numel() == ours.tensor.numel()]

    def _from_the_same_input(self, ours: Value) -> list[Value]:
        given = (each for call in ours.made_by for first in call.inputs[:1] for each in self.found[first])
        outputs = (value for each in given for call in each.taken_by for value in call.outputs)
        return [value for value in outputs if value.tensor.numel() == ours.tensor.numel()]

    def _wrong_counterpart(self, ours: Value) -> Value | None:
        """A value that stands in its place, and equals none of the model's.

        One that is found may have such a value too: a layer can compute the right thing, and then spoil it.
        """
        is_found = bool(self.found[ours])
        earlier = frozenset() if is_found else ours.ancestors  # A layer that leaves a step out gives one of those.
        choices = [
            (self.named(ours), math.inf, earlier),
            (self._from_the_same_input(ours), _CLOSE if is_found else math.inf, earlier),
            ([] if is_found else self._by_size[ours.tensor.numel()], _ALIKE, frozenset()),
        ]
        for values, limit, may_equal in choices:
            free = (each for each in values if self._claimed.get(each, set()) <= may_equal)
            errors = {each: error(ours.tensor, each.tensor) for each in free}
            best = min(errors, key=errors.__getitem__, default=None)
            if best and errors[best] < limit:
                return best
        return None

    def _suspects(self, values: Sequence[Value]) -> list[Value]:
        telling = (each for each in values if self.found[each] and each.tensor.min() != each.tensor.max())
        cleared = frozenset().union(*(each.ancestors for each in telling))
        return [each for each in values if each.number not in cleared or self._is_slightly_wrong(each, values)]

    def _is_slightly_wrong(self, ours: Value, values: Sequence[Value]) -> bool:
        """Such an error passes through the next layer, and may then vanish in a sum with larger values."""
        if self.found[ours]:
            return False
        following = next((each for each in values if ours.number in each.ancestors), None)
        errors = (error(ours.tensor, each.tensor) for each in self.named(ours) if each not in self._claimed)
        return following is not None and not self.found[following] and any(each < _SLIGHT for each in errors)

    def first_divergence(self, values: Sequence[Value]) -> Divergence | None:
        """Among these values of the model."""
        suspects = self._suspects([each for each in values if each.owner and not _is_mask(each)])
        for index, ours in enumerate(suspects):
            theirs = self._wrong_counterpart(ours)
            if theirs is None:
                continue
            limit = min(error(ours.tensor, theirs.tensor) / 2, _CLOSE)
            later = (v for v in suspects[index + 1 :] if v.tensor.numel() == theirs.tensor.numel())
            # After a fusion, a layer's name may stand for a later layer's result.
            if not any(error(each.tensor, theirs.tensor) < limit for each in later):
                return Divergence(ours, theirs, self._lost_layers(ours, suspects))
        lost = next((each for each in suspects if not self.found[each]), None)
        return Divergence(lost, None, []) if lost else None

    def _lost_layers(self, ours: Value, suspects: Sequence[Value]) -> list[Call]:
        lost = (each for each in suspects if each.number in ours.ancestors and not self.found[each])
        return [each.made_by[0] for each in lost if each.made_by]


def _is_mask(value: Value) -> bool:
    """Each implementation has its own way to hide a position."""
    return bool(value.tensor.min() < -_HIDDEN) and value.tensor.unique().numel() <= 3
