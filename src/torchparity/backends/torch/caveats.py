"""What ``torch.compile`` does unlike eager for every model. A model that it concerns gets a note, and does not fail."""

import inspect
import re
from contextlib import suppress
from typing import Any

import torch

from torchparity.backends.protocol import Request
from torchparity.calls.quantity import OUTPUT
from torchparity.models import tree

_ADDS_HOOK = re.compile(r"register_(forward|full_backward)(_pre)?_hook")


def notes(request: Request, compiler: str) -> list[str]:
    found = []
    if torch._dynamo.config.skip_nnmodule_hook_guards and _uses_hooks(request.module):
        found.append("the model uses hooks, and torch.compile ignores a hook that is added after the first call")
    pair = _dependent_outputs(request) if request.training and compiler != "eager" else None
    if pair:
        found.append(
            f"{pair[0]} is computed from {pair[1]}, but torch.compile has no gradient between two outputs: "
            f"autograd.grad, retain_grad or a hook on {pair[1]} does not get the gradient of {pair[0]}"
        )
    return found


def _uses_hooks(module: torch.nn.Module) -> bool:
    """Whether a layer has a hook, or a method of its own that adds one."""
    if any(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks for layer in module.modules()):
        return True
    kinds = {type(layer) for layer in module.modules()}
    methods = [method for kind in kinds for method in vars(kind).values() if inspect.isfunction(method)]
    return any(_ADDS_HOOK.fullmatch(name) for method in methods for name in method.__code__.co_names)


def _dependent_outputs(request: Request) -> tuple[str, str] | None:
    """An output, and another one from which eager computes it."""
    leaves = tree.leaves(request._example_output, OUTPUT).values()
    if sum(torch.is_tensor(leaf) and leaf.is_floating_point() for leaf in leaves) < 2:
        return None
    flat, outputs = request.flatten(), tuple[torch.Tensor, ...]()
    with torch.enable_grad(), suppress(RuntimeError):  # The model may refuse a gradient for some input.
        outputs = flat(*(x.requires_grad_().clone() if x.is_floating_point() else x for x in flat.inputs))
    paths = {(y.grad_fn, y.output_nr): path for path, y in zip(flat.output_paths, outputs, strict=False) if y.grad_fn}
    seen: set[Any] = set()
    for (start, _), path in paths.items():
        waiting = list(start.next_functions)
        while waiting:
            edge = waiting.pop()
            if edge in paths:
                return path, paths[edge]
            if edge[0] is not None and edge[0] not in seen:
                seen.add(edge[0])
                waiting += edge[0].next_functions
    return None
