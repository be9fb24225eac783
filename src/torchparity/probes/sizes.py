"""Sizes across the whole range of each dynamic axis. Those that find the most come first."""

import functools
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping

from torchparity.models.dynamic import BoundAxis
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.probes.edges import in_turns
from torchparity.probes.proposal import Candidate

# An axis without a `max` is tried as far as this many times the example, or this size, and past each boundary.
_OPEN_GROWTH, _OPEN_SIZE, _FARTHEST_BOUNDARY = 16, 512, 2**17
_MOST_BOUNDARIES, _MOST_SIZES = 24, 4096


def changed(loaded: LoadedModel, inputs: Inputs) -> dict[str, int]:
    """The sizes of the axes that are not as in the example."""
    sizes = ((bound, bound.size(inputs)) for bound in loaded.axes)
    return {bound.axis.name: size for bound, size in sizes if size != bound.size(loaded.example)}


def resized(loaded: LoadedModel, sizes: Mapping[str, int]) -> Inputs:
    """New slices are variations of the old, unless the target calls only exact copies valid."""
    for turn in (True, False):
        inputs = loaded.example
        for bound in loaded.axes:
            inputs = bound.resize(inputs, sizes[bound.axis.name], turn=turn) if bound.axis.name in sizes else inputs
        if loaded.accepts(inputs):
            break
    return inputs


def candidate(loaded: LoadedModel, sizes: Mapping[str, int], *, required: bool = False) -> Candidate:
    name = " and ".join(f"{axis} {size}" for axis, size in sizes.items())
    return Candidate(name, functools.partial(resized, loaded, sizes), sizes, required=required)


def _allows(bound: BoundAxis, size: int) -> bool:
    return not bound.axis.sizes and bound.axis.min <= size <= (bound.axis.max or _FARTHEST_BOUNDARY)


def required(loaded: LoadedModel, limits: Mapping[str, Iterable[int]]) -> Iterator[Candidate]:
    """Each `max`, and the sizes at which the back end says that its graph stops being valid."""
    for bound in loaded.axes:
        sizes = [*limits.get(bound.axis.name, ()), *filter(None, [bound.axis.max])]
        for size in (size for size in dict.fromkeys(sizes) if _allows(bound, size)):
            yield candidate(loaded, {bound.axis.name: size}, required=True)


def across(loaded: LoadedModel, numbers: Iterable[float]) -> Iterator[Candidate]:
    """``numbers`` are those in the model's code and settings, any of which may be a boundary."""
    boundaries = list(dict.fromkeys(number for number in numbers if isinstance(number, int) and number > 3))

    def along(bound: BoundAxis) -> Iterator[Candidate]:
        return (candidate(loaded, {bound.axis.name: size}) for size in _sizes(bound, loaded, boundaries))

    return in_turns(*map(along, loaded.axes), _corners(loaded))


def _sizes(bound: BoundAxis, loaded: LoadedModel, numbers: list[int]) -> list[int]:
    axis, size = bound.axis, bound.size(loaded.example)
    top = axis.max or max(size * _OPEN_GROWTH, _OPEN_SIZE)
    boundaries = [number for number in numbers if _allows(bound, number)][:_MOST_BOUNDARIES]
    powers = [2**exponent for exponent in range(2, top.bit_length())]
    everything = range(axis.min, top + 1)
    sizes = [1, 2, size - 1, 2 * size + 1, *(n + 1 for n in boundaries), top, *(n + 1 for n in powers), top - 1]
    sizes += [*boundaries, *powers, *(n - 1 for n in (*boundaries, *powers)), *range(axis.min, axis.min + 16)]
    # The rest come in a fixed random order so that any budget spans the range.
    sizes += random.Random(loaded.seed).sample(everything, min(len(everything), _MOST_SIZES if axis.max else 32))
    return [other for other in dict.fromkeys(sizes) if other != size and _allows(bound, other)]


def _corners(loaded: LoadedModel) -> Iterator[Candidate]:
    """Several axes at once: all at their least, and two at the same size, which a tracer may take for one."""
    free = [bound for bound in loaded.axes if not bound.axis.sizes]
    if len(free) > 1:
        yield candidate(loaded, {bound.axis.name: bound.axis.min for bound in free})
    for pair in itertools.combinations(free, 2):
        for size in dict.fromkeys(bound.size(loaded.example) for bound in pair):
            if all(_allows(bound, size) for bound in pair):
                yield candidate(loaded, {bound.axis.name: size for bound in pair})
