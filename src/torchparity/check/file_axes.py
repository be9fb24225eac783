"""The dynamic axes that an existing file declares, as axes of the model that it is checked against."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from torchparity.backends.existing import FreeDims, match_inputs
from torchparity.backends.flat import identifiers
from torchparity.calls import device_asserts, state
from torchparity.calls.observe import call_once
from torchparity.common.errors import UsageError
from torchparity.hardware import devices
from torchparity.models import dynamic
from torchparity.models.axis import Axis
from torchparity.models.built import Built
from torchparity.models.dynamic import BoundAxis
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel

Place = tuple[str, int]  # an input of the model, and one of its dimensions


def attach(built: Built, loaded: LoadedModel, in_file: FreeDims) -> LoadedModel:
    """The target's own axes come first. The example stays as it is, since nothing is traced and it may be timed."""
    tensors = loaded.example.tensors()
    try:
        places = match_inputs(list(in_file), identifiers(tensors))
    except UsageError:  # The back end says so, at its own stage.
        return loaded
    taken = {list(tensors)[place]: dims for place, dims in zip(places, in_file.values(), strict=True)}
    free = {(name, dim): symbol for name in taken for dim, symbol in taken[name].items() if dim < tensors[name].dim()}
    # An input that the file does not take changes along with the others.
    followers = {(name, dim): "" for name in tensors if name not in taken for dim in range(tensors[name].dim())}
    covered = {place for bound in loaded.axes for place in _places(bound)} | _in_formulas(free)
    left = {place: symbol for place, symbol in (free | followers).items() if place not in covered}
    usual = [dynamic.bind(axis, loaded.example) for axis in built.usual_axes()] if left.keys() & free else []
    axes = list(loaded.axes)
    for place, symbol in free.items():
        if place not in left:
            continue
        known = (bound for bound in usual if place in _places(bound) and _places(bound) <= left.keys())
        bound = next(known, None) or _tried(loaded, place, left)
        if bound:
            name = bound.axis.name
            if any(name == other.axis.name for other in axes):
                name = f"{symbol or name} of {_dimension(place)}"
            axes.append(replace(bound, axis=replace(bound.axis, name=name), is_from_file=True))
            left = {other: each for other, each in left.items() if other not in _places(bound)}
    notes = list(loaded.notes)
    if unvaried := dict.fromkeys(left[place] or _dimension(place) for place in free if place in left):
        notes.append(f"the file leaves {', '.join(unvaried)} open, but the model ran only at the example's size")
    more = [*loaded.more_inputs, *_larger_batch(loaded, axes)]
    return replace(loaded, axes=axes, notes=notes, more_inputs=more)


def _places(bound: BoundAxis) -> set[Place]:
    return {(name, dim) for name, dims in bound.dims.items() for dim in dims}


def _dimension(place: Place) -> str:
    return f"{place[0]}.shape[{place[1]}]"


def _in_formulas(free: Mapping[Place, str]) -> set[Place]:
    """A size such as ``past + sequence`` ties several dimensions together, so none of them can change alone."""
    formulas = [symbol for symbol in free.values() if re.search(r"[+*/(]|- *\d", symbol)]
    tied = {*formulas, *(word for formula in formulas for word in re.findall(r"\w+", formula))}
    return {place for place, symbol in free.items() if symbol in tied}


def _tried(loaded: LoadedModel, place: Place, left: Mapping[Place, str]) -> BoundAxis | None:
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
        bound = BoundAxis(Axis(symbol or _dimension(place), dims), dims)
        if _runs(loaded, bound, size + 3):
            return bound
        if _runs(loaded, bound, 2 * size):  # It may take only multiples of some number.
            return replace(bound, axis=replace(bound.axis, sizes=[2 * size]))
        if size > 1 and _runs(loaded, bound, size - 1):  # The example may be as large as it can be.
            return replace(bound, axis=replace(bound.axis, max=size))
    return None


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
        if len(parts) > 1:
            yield loaded.example.with_leaves({name: torch.cat([part[name] for part in parts]) for name in tensors})
