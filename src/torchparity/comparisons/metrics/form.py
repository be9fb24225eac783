"""What must be as in eager however lossy a model is: structure, shapes, dtypes, and where the values are finite."""

from typing import Any

import torch

from torchparity.calls.observe import Observation
from torchparity.comparisons.base import Sides
from torchparity.comparisons.mismatches import Deviations, differs


def deviations(sides: Sides, eager: Observation, got: Observation) -> Deviations:
    for path in eager.containers | got.containers:
        ours, theirs = (side.get(path, "single value") for side in (eager.containers, got.containers))
        if ours != theirs:
            return {path: differs(f"is a {theirs}, but a {ours} in eager")}
    wanted, given = eager.with_effects(sides.effects), got.with_effects(sides.effects)
    found: Deviations = {}
    for name in wanted | given:
        if not sides.compares(name):
            continue
        is_effect = name in eager.effects or name in got.effects
        if name not in wanted:
            words = "is changed, but eager leaves it as it was" if is_effect else "is not among eager's outputs"
            found[name] = differs(words)
        elif name not in given:
            found[name] = differs("is left as it was, but eager changes it" if is_effect else "is missing")
        elif difference := _difference(wanted[name], given[name]):
            found[name] = differs(*difference)
    return found


def _type(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.") if isinstance(value, torch.Tensor) else type(value).__name__


def _difference(eager: Any, got: Any) -> tuple[str, str] | None:
    """In words, and its kind for the signature."""
    if _type(eager) != _type(got):
        return f"is {_type(got)}, but {_type(eager)} in eager", "dtype"
    if not isinstance(eager, torch.Tensor | bool | int | float | complex):
        is_same = repr(got) == repr(eager) or got == eager
        return None if is_same else (f"is {got!r}, but {eager!r} in eager", "values")
    eager, got = torch.as_tensor(eager), torch.as_tensor(got)
    if eager.shape != got.shape:
        return f"has shape {tuple(got.shape)}, but {tuple(eager.shape)} in eager", "shape"
    if eager.element_size() == 1:  # The 8-bit floats have few operators.
        eager, got = eager.float(), got.float()
    is_finite = eager.isfinite() & got.isfinite()
    if is_finite.all():
        return None
    wrong = ~(is_finite | (eager == got) | (eager.isnan() & got.isnan()))
    if wrong.any():
        return f"differs in being NaN or infinite, at {int(wrong.sum())} of {wrong.numel()} values", "not finite"
    return None
