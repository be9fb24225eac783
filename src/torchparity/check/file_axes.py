"""The dynamic axes that an existing file declares, as axes of the model that it is checked against."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction

import torch

from torchparity.backends.existing import FreeDim, FreeDims
from torchparity.calls import device_asserts, state
from torchparity.calls.observe import call_once
from torchparity.hardware import devices
from torchparity.models import dynamic
from torchparity.models.axis import Axis
from torchparity.models.built import Built
from torchparity.models.dynamic import BoundAxis
from torchparity.models.loaded import LoadedModel

Place = tuple[str, int]  # an input of the model, and one of its dimensions


def narrow(built: Built, loaded: LoadedModel, free_dims: Callable[[LoadedModel], FreeDims]) -> LoadedModel:
    """The axes that a flag such as ``--dynamic-batch`` has added keep to the file's range. The user's own stay."""
    own = built.target.dynamic_axes if loaded.weights == "user" else ()
    added = [bound for bound in loaded.axes if bound.axis not in own]
    taken = free_dims(loaded) if added else {}
    free = {(name, dim): each for name in taken for dim, each in taken[name].items()}
    limited = {place for place, each in free.items() if each.min > 1 or each.max or each.step > 1}
    axes = []
    for bound in loaded.axes:
        part = _within(bound, free, loaded) if bound in added and _places(bound) & limited else None
        axes.append(replace(bound, axis=part.axis, is_cut_short=True) if part else bound)
    return replace(loaded, axes=axes)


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
        if place not in left or len(free[place].factors) > 1:  # A sum changes along with each of its terms.
            continue
        if any(symbol in free[other].factors for other in declared & free.keys()):
            del left[place]  # It cannot change apart from an axis of the target.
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
    if unvaried := dict.fromkeys(_name(place, free) for place in free if place in left):
        notes.append(f"the file leaves {', '.join(unvaried)} open, but the model ran only at the example's size")
    if tied:
        dimensions = ", ".join(map(_dimension, sorted(tied)))
        notes.append(f"the file ties {dimensions} to a formula; to check other sizes, declare an Axis")
    return replace(loaded, axes=axes, notes=notes)


def _within(bound: BoundAxis, free: Mapping[Place, FreeDim], loaded: LoadedModel) -> BoundAxis | None:
    """The part of an axis that is in the file's range, unless that is only the example's size."""
    axis, size, places = bound.axis, bound.size(loaded.example), _places(bound) & free.keys()
    dims = [free[place] for place in places if _size(loaded, place) == size]  # The other ranges follow from these.
    step = math.lcm(*(each.step for each in dims))
    least = min(size, max([axis.min, *(each.min for each in dims)]))
    most = min(filter(None, [axis.max, *(each.max for each in dims)]), default=None)
    wanted = axis.sizes
    if step > 1 and not wanted:
        last = most or 4 * size
        wanted = [size + step, least + (size - least) % step, last - (last - size) % step]
    sizes = [each for each in wanted if least <= each <= (most or each) and each != size and (each - size) % step == 0]
    if (most and most <= least) or (wanted and not sizes):
        return None
    axis = replace(axis, min=least, max=most, sizes=list(dict.fromkeys(sizes)))
    return replace(bound, axis=axis, may_be_refused=any(free[place].may_be_refused for place in places))


def _places(bound: BoundAxis) -> set[Place]:
    return {(name, dim) for name, dims in bound.dims.items() for dim in dims}


def _size(loaded: LoadedModel, place: Place) -> int:
    return loaded.example.tensors()[place[0]].shape[place[1]]


def _name(place: Place, free: Mapping[Place, FreeDim]) -> str:
    """torch replaces the user's names with symbols such as ``s77``, which say nothing."""
    return _dimension(place) if free[place].factors else free[place].symbol or _dimension(place)


def _dimension(place: Place) -> str:
    return f"{place[0]}.shape[{place[1]}]"


def _in_formulas(free: Mapping[Place, str]) -> set[Place]:
    """A size such as ``past + sequence`` ties several dimensions together, so none of them can change alone."""
    formulas = [symbol for symbol in free.values() if re.search(r"[+*/(]|- *\d", symbol)]
    tied = {*formulas, *(word for formula in formulas for word in re.findall(r"\w+", formula))}
    return {place for place, symbol in free.items() if symbol in tied}


def _groups(
    loaded: LoadedModel, place: Place, left: Mapping[Place, str], free: Mapping[Place, FreeDim]
) -> list[list[Place]]:
    """The dimensions that may have to change along with this one, in the order in which they are tried.

    Exporters often give each input's batch or sequence a name of its own, so equal sizes are first changed together,
    unless the file says exactly which belong together.
    """
    symbol, size = left[place], _size(loaded, place)
    equal = [other for other in left if _size(loaded, other) == size]
    named = [other for other in equal if other == place or (symbol and left[other] == symbol)]
    aligned = [other for other in equal if other in named or other[1] == place[1]]
    if not free[place].factors:
        return [aligned, named, equal]
    tied = [other for other, each in free.items() if symbol in each.factors]
    tied.sort(key=lambda other: (len(free[other].factors), _size(loaded, other)))
    return [tied, *(list(dict.fromkeys([*tied, *others])) for others in (aligned, equal))]


def _tried(
    loaded: LoadedModel, place: Place, left: Mapping[Place, str], free: Mapping[Place, FreeDim]
) -> BoundAxis | None:
    """The axis of this dimension, with the others that must change with it for the model to run."""
    symbol = left[place]
    factors = {other: each.factors[symbol] for other, each in free.items() if symbol in each.factors}
    for group in dict.fromkeys(map(tuple, _groups(loaded, place, left, free))):
        first, size = group[0], _size(loaded, group[0])
        dims = {name: tuple(dim for each, dim in group if each == name) for name, _ in group}
        rates = {each: Fraction(factors.get(each, factors[place]), factors[first]) for each in group if factors}
        axis = Axis(_name(first if factors else place, free), dims)
        # The model may take only multiples of some number, or the example may be as large as it can be.
        for each in (axis, replace(axis, sizes=[2 * size]), *([replace(axis, max=size)] if size > 1 else [])):
            bound = _within(BoundAxis(each, dims, rates=rates), free, loaded)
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
