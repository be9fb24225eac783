"""Which output of an existing file stands for which output of the model.

Names settle it where they are equal. The others are paired by their values on the example. That never makes up for a
wrong file: outputs of one shape keep their order, and an output of the model that nothing resembles is still compared
with what the file has in its place.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

_RESEMBLES = 0.5  # Unrelated values are about 1.4 apart, and those of a file quantised to 4 bits up to 0.4.


@dataclass
class Pairing:
    places: dict[str, str] = field(default_factory=dict)  # for an output of the file, the model's
    how: dict[str, str] = field(default_factory=dict)  # for those that no name has settled
    swapped: list[str] = field(default_factory=list)

    def add(self, theirs: str, ours: str, how: str) -> None:
        if theirs not in self.places and ours not in self.places.values():
            self.places[theirs], self.how[theirs] = ours, how


def pair(in_file: Mapping[str, Any], in_model: Mapping[str, Any], optional: Collection[str]) -> Pairing:
    """``optional`` are the model's outputs that files often lack.

    Example:
        >>> pair({"mean": torch.ones(2), "y": torch.ones(3)}, {"tokens": torch.ones(3)}, ()).places
        {'y': 'tokens'}
    """
    found = Pairing({name: name for name in in_file if name in in_model})
    theirs = [name for name in in_file if name not in in_model]
    ours = [name for name in in_model if name not in in_file]
    alike = [(a, b) for a in theirs for b in ours if _shape(in_file[a]) == _shape(in_model[b])]
    distances = {(a, b): _distance(in_file[a], in_model[b]) for a, b in alike}
    for a, b in sorted(alike, key=distances.__getitem__):
        if distances[a, b] < _RESEMBLES:
            found.add(a, b, "value")
    for a, b in alike:
        if b not in optional:
            found.add(a, b, "shape and order")
    if len(theirs) == len(ours):
        for a, b in zip(theirs, ours, strict=True):
            if b not in optional:
                found.add(a, b, "order")
    _keep_order(found, in_file, list(in_model))
    return found


def _keep_order(found: Pairing, in_file: Mapping[str, Any], order: list[str]) -> None:
    """A caller can tell nameless outputs of one shape apart only by their order."""
    by_shape: dict[Any, list[str]] = {}
    for name, value in in_file.items():
        if name in found.how:
            by_shape.setdefault(_shape(value), []).append(name)
    for names in by_shape.values():
        in_order = sorted((found.places[name] for name in names), key=order.index)
        for name, place in zip(names, in_order, strict=True):
            if place != found.places[name]:
                if found.how[name] == "value":
                    found.swapped.append(f"{name} holds the values of {found.places[name]}")
                found.places[name], found.how[name] = place, "order"


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(torch.as_tensor(value).shape) if isinstance(value, torch.Tensor | int | float) else None


def _distance(one: Any, other: Any) -> float:
    """Relative to the larger of the two."""
    first, second = (torch.as_tensor(value).detach().cpu().double().nan_to_num(0, 0, 0) for value in (one, other))
    size = max(float(first.norm()), float(second.norm()), math.ulp(0))
    return float((first - second).norm()) / size
