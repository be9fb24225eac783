"""The dynamic axes that an existing file declares, as axes of the model that it is checked against."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from torchparity.backends.existing import FreeDim, FreeDims
from torchparity.calls import device_asserts, state
from torchparity.calls.observe import call_once
from torchparity.hardware import devices
from torchparity.models import dynamic
from torchparity.models.axis import Axis
from torchparity.models.built import Built
from torchparity.models.dynamic import BoundAxis
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel

Place = tuple[str, int]  # an input of the model, and one of its dimensions


def attach(built: Built, loaded: LoadedModel, taken: FreeDims) -> LoadedModel:
    """The target's own axes come first. The example stays as it is, since nothing is traced and it may be timed."""
    tensors = loaded.example.tensors()
    free = {(name, dim): each for name in taken for dim, each in taken[name].items() if dim < tensors[name].dim()}
    symbols = {place: each.symbol for place, each in free.items()}
    # An input that the file does not take changes along with the others.
    followers = {(name, dim): "" for name in tensors if name not in taken for dim in range(tensors[name].dim())}
    declared = {place for bound in loaded.axes for place in _places(bound)}
    tied = _in_formulas(symbols) - declared
    left = {place: symbol for place, symbol in (symbols | followers).items() if place not in declared | tied}
    usual = [dynamic.bind(axis, loaded.example) for axis in built.usual_axes()] if left.keys() & free else []
    axes = list(loaded.axes)
    for place, symbol in symbols.items():
        if place not in left:
            continue
        known = (bound for bound in usual if place in _places(bound) and _places(bound) <= left.keys())
        bound = next(known, None)
        bound = _within(bound, free, loaded) if bound else _tried(loaded, place, left, free)
        if bound:
            name = bound.axis.name
            if any(name == other.axis.name for other in axes):
                name = f"{symbol or name} of {_dimension(place)}"
            axes.append(replace(bound, axis=replace(bound.axis, name=name), is_from_file=True))
            left = {other: each for other, each in left.items() if other not in _places(bound)}
    notes = list(loaded.notes)
    if unvaried := dict.fromkeys(left[place] or _dimension(place) for place in free if place in left):
        notes.append(f"the file leaves {', '.join(unvaried)} open, but the model ran only at the example's size")
    if tied:
        dimensions = ", ".join(map(_dimension, sorted(tied)))
        notes.append(f"a formula of the file ties {dimensions} together; to check other sizes, declare an Axis")
    more = [*loaded.more_inputs, *_larger_batch(loaded, axes)]
    return replace(loaded, axes=axes, notes=notes, more_inputs=more)


def _within(bound: BoundAxis, free: Mapping[Place, FreeDim], loaded: LoadedModel) -> BoundAxis | None:
    """The part of an axis that is in the file's range, unless that is only the example's size."""
    dims = [free[place] for place in _places(bound) if place in free]
    axis, size, step = bound.axis, bound.size(loaded.example), math.lcm(*(each.step for each in dims))
    least = min(size, max(axis.min, *(each.min for each in dims)))
    most = min(filter(None, [axis.max, *(each.max for each in dims)]), default=None)
    wanted = axis.sizes or ([size + step, least, most or 4 * size] if step > 1 else [])
    sizes = [each for each in wanted if least <= each <= (most or each) and each != size and each % step == 0]
    if (most and most <= least) or (wanted and not sizes):
        return None
    axis = replace(axis, min=least, max=most, sizes=list(dict.fromkeys(sizes)))
    return replace(bound, axis=axis, may_be_refused=any(each.may_be_refused for each in dims))


def _places(bound: BoundAxis) -> set[Place]:
    return {(name, dim) for name, dims in bound.dims.items() for dim in dims}


def _dimension(place: Place) -> str:
    return f"{place[0]}.shape[{place[1]}]"


def _in_formulas(free: Mapping[Place, str]) -> set[Place]:
    """A size such as ``past + sequence`` ties several dimensions together, so none of them can change alone."""
    formulas = [symbol for symbol in free.values() if re.search(r"[+*/(]|- *\d", symbol)]
    tied = {*formulas, *(word for formula in formulas for word in re.findall(r"\w+", formula))}
    return {place for place, symbol in free.items() if symbol in tied}


def _tried(
    loaded: LoadedModel, place: Place, left: Mapping[Place, str], free: Mapping[Place, FreeDim]
) -> BoundAxis | None:
    """The axis of this dimension, with the others that must change with it for the model to run.

    Exporters often give each input's batch or sequence a name of its own, so equal sizes are first changed together.
    """
    tensors, symbol = loaded.example.tensors(), left[place]
    size = tensors[place[0]].shape[place[1]]
    equal = [other for other in left if tensors[other[0]].shape[other[1]] == size]
    named = [other for other in equal if other == place or (symbol and left[other] == symbol)]
    aligned = [other for other in equal if other in named or other[1] == place[1]]
    for group in dict.fromkeys(map(tuple, (aligned, named, equal))):
        dims = {name: tuple(dim for each, dim in group if each == name) for name, _ in group}
        axis = Axis(symbol or _dimension(place), dims)
        # The model may take only multiples of some number, or the example may be as large as it can be.
        for each in (axis, replace(axis, sizes=[2 * size]), *([replace(axis, max=size)] if size > 1 else [])):
            bound = _within(BoundAxis(each, dims), free, loaded)
            if bound and _runs(loaded, bound, _neighbour(bound.axis, size)):
                return bound
    return None


def _neighbour(axis: Axis, size: int) -> int:
    if axis.sizes:
        return axis.sizes[0]
    return size - 1 if axis.max == size else min(size + 3, axis.max or size + 3)


def _runs(loaded: LoadedModel, bound: BoundAxis, size: int) -> bool:
    try:
        inputs = bound.resize(loaded.example.clone(), size, turn=False)
        with torch.no_grad(), devices.settings_restored(), state.restored(loaded.module):
            if not loaded.accepts(inputs):
                return False
            with device_asserts.as_errors(loaded.device):
                call_once(loaded.module, loaded, inputs)
    except Exception:
        return False
    return True


def _larger_batch(loaded: LoadedModel, axes: list[BoundAxis]) -> Iterator[Inputs]:
    """A library's inputs as one batch. Copies of a single row would hide a file that mixes its rows up."""
    tensors = loaded.example.tensors()
    batch = next((bound for bound in axes if bound.dims == dict.fromkeys(tensors, (0,))), None)
    if batch and batch.is_from_file and batch.size(loaded.example) == 1 and loaded.has_made_up_inputs:
        parts = [inputs.tensors() for inputs in loaded.more_inputs]
        if 1 < len(parts) <= (batch.axis.max or len(parts)) and not batch.axis.sizes:
            yield loaded.example.with_leaves({name: torch.cat([part[name] for part in parts]) for name in tensors})
