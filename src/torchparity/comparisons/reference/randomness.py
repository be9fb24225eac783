"""Which outputs of a model depend on random draws."""

from dataclasses import replace
from typing import Any

import torch

from torchparity.calls.flow import Flow, Labels
from torchparity.calls.observe import Observation, observe
from torchparity.comparisons.reference import determinism
from torchparity.comparisons.reference.reference import Reference
from torchparity.hardware import devices
from torchparity.models.inputs import Calls

_OTHER_SEEDS = 3
_RANDOM = frozenset(["random"])


class _Draws(Flow):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Labels) -> tuple[Any, Labels]:
        before = devices.torch_random_state(self._device)
        result = func(*args, **kwargs)
        return result, labels if before == devices.torch_random_state(self._device) else _RANDOM


def find_random_outputs(reference: Reference, first: Observation) -> None:
    """By following the draws, since a rare choice may not show in a few runs. Other seeds find NumPy's draws too."""
    loaded = reference.loaded
    reference.observe(loaded.module, loaded.example, flow := _Draws(loaded.device))
    random, shapes = {name.path for name, labels in flow.outputs.items() if labels}, set()
    for seed in range(loaded.seed + 1, loaded.seed + 1 + _OTHER_SEEDS):
        other = observe(loaded.module, replace(loaded, seed=seed), Calls.single(loaded.example))
        for name, value in first.values.items():
            theirs = other.values.get(name)
            if determinism.difference(Observation({name: value}), Observation({name: theirs}), loaded.precision):
                random.add(name.path)
                shapes |= {name.path} if getattr(value, "shape", ()) != getattr(theirs, "shape", ()) else set()
    reference.random, reference.random_shapes = frozenset(random), frozenset(shapes)
