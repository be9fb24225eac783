"""Whether a back end of the user's answers with a model of its own. Every part of the model would then look wrong."""

from dataclasses import replace
from typing import Any

import torch

from torchparity.backends.base import BaseBackend
from torchparity.calls.observe import Observation
from torchparity.check.pipeline import prepare_backend, request_for
from torchparity.check.workspace import Workspace
from torchparity.comparisons.reference import determinism
from torchparity.comparisons.reference.reference import Reference
from torchparity.models import tree
from torchparity.models.case_options import CaseOptions

NOTE = (
    "this back end ignores the module that it is given: it answers the same for another one. So it cannot be tried on "
    "a part of the model, and no layer is blamed. Name the other implementation with --candidate, and explain compares "
    "the two layer by layer"
)


class _Other(torch.nn.Module):
    """It takes the model's inputs, and gives other answers."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.inner, self.training = model, model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        def changed(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return ~leaf if leaf.dtype == torch.bool else 1 - 3 * leaf

        return tree.rebuild(self.inner(*args, **kwargs), "", changed)


def ignores_its_module(reference: Reference, backend: BaseBackend, options: CaseOptions, workspace: Workspace) -> bool:
    loaded = reference.loaded

    def answer(module: torch.nn.Module) -> Observation:
        request = replace(request_for(reference, options, workspace), module=module)
        prepared = prepare_backend(backend, reference, request, workspace.steps)
        with prepared.settings():
            return reference.observe(prepared.call, loaded.example)

    try:
        usual, other = answer(loaded.module), answer(_Other(loaded.module))
        shows = determinism.difference(
            usual, reference.observe(_Other(loaded.module), loaded.example), loaded.precision
        )
    except Exception:  # It has looked at the module.
        return False
    return bool(shows) and not determinism.difference(usual, other, loaded.precision)
