"""Sizes that nobody declared, for code that was written by hand. A kernel may be right only for whole blocks."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torchparity.calls.trial import Proposal
from torchparity.models import dynamic
from torchparity.models.axis import Axis
from torchparity.models.inputs import Calls, Inputs
from torchparity.probes.base import Probe
from torchparity.probes.values import edges

Place = tuple[str, int]  # a tensor, and one of its dimensions
_SMALLER, _LARGER = (-1, -2, -4, -8), (3, 2, 4, 8)  # The first that the model takes is tried.
_FIXED_BY_NATURE = 4  # Up to this size, a dimension after the first holds such things as colours or coordinates.
_MOST_SIZES, _MOST_SUBSETS = 6, 14


class OtherSizes(Probe):
    def budget(self) -> float:
        return 0.4

    def fewest(self) -> int:
        return 4

    def proposals(self) -> Iterator[Proposal]:
        if not self.reach.is_handwritten or self.loaded.generation or self.loaded.samples:
            return
        inputs = self.profile.real_input or self.example
        groups = list(itertools.islice(self._by_size(inputs), _MOST_SIZES))
        smaller = [change for places in groups if (change := self._accepted(inputs, places, _SMALLER))]
        together = {place: step for change in smaller for place, step in change.items()}
        if len(smaller) > 1:
            yield self._proposal(inputs, together)
        for places in groups:
            if larger := self._accepted(inputs, places, _LARGER):
                yield self._proposal(inputs, larger)
        yield from (self._proposal(inputs, change) for change in smaller)

    def _by_size(self, inputs: Inputs) -> list[list[Place]]:
        """The dimensions that no axis covers. Those of one size change together, so that a square stays one."""
        declared = {(name, dim) for bound in self.loaded.axes for name, dims in bound.dims.items() for dim in dims}
        groups: dict[int, list[Place]] = defaultdict(list)
        for name, tensor in edges.dense(inputs).items():
            for dim, size in enumerate(tensor.shape):
                if (name, dim) not in declared:
                    groups[size].append((name, dim))
        return [
            places
            for size, places in sorted(groups.items(), reverse=True)
            if size > _FIXED_BY_NATURE or (size > 1 and any(dim == 0 for _, dim in places))
        ]

    def _accepted(self, inputs: Inputs, places: Sequence[Place], steps: Sequence[int]) -> dict[Place, int]:
        """All of these dimensions, or else some: one may equal a layer's width by chance."""
        name, dim = places[0]
        steps = [step for step in steps if inputs.tensors()[name].shape[dim] + step > 1]
        fewer = (each for count in range(1, len(places)) for each in itertools.combinations(places, count))
        choices = [(places, step) for step in steps]
        choices += [(some, step) for some in itertools.islice(fewer, _MOST_SUBSETS) for step in steps[:1]]
        for chosen, step in choices:
            change = dict.fromkeys(chosen, step)
            if self.reference.try_eager(Calls.single(_resized(inputs, change)))[0] is not None:
                return change
        return {}

    def _proposal(self, inputs: Inputs, change: Mapping[Place, int]) -> Proposal:
        shapes = {name: list(inputs.tensors()[name].shape) for name, _ in change}
        for (name, dim), step in change.items():
            shapes[name][dim] += step
        return Proposal(
            " and ".join(f"{name} of shape {tuple(shape)}" for name, shape in shapes.items()),
            functools.partial(_resized, inputs, change),
            is_real=self.loaded.data is not None,
            has_new_values=False,
            may_be_refused=True,
        )


def _resized(inputs: Inputs, change: Mapping[Place, int]) -> Inputs:
    for (name, dim), step in change.items():
        bound = dynamic.bind(Axis(name, {name: dim}), inputs)
        inputs = bound.resize(inputs, bound.size(inputs) + step)
    return inputs
