"""Applying a workaround. One that would be ignored, or that would change eager as well, is refused."""

import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchparity.backends.base import BaseBackend
from torchparity.backends.protocol import Request
from torchparity.backends.workaround import merged
from torchparity.common.errors import UsageError, unknown
from torchparity.models.loaded import LoadedModel


def apply(backend: BaseBackend, request: Request, loaded: LoadedModel) -> Request:
    file, workaround = backend.workaround, backend._workaround
    if not file:
        return request
    if loaded.generation and (workaround.example or workaround.dynamic_axes):
        raise UsageError(f"{file}: example and DYNAMIC_AXES do not apply to the graphs of --generate")
    model = loaded.generation.model if loaded.generation else request.module
    classes = dict.fromkeys(kind for layer in model.modules() for kind in type(layer).__mro__)
    if workaround.rewrite:
        returned = workaround.rewrite(model)
        if isinstance(returned, torch.nn.Module) and returned not in model.modules():
            raise UsageError(f"{file}: rewrite returned another model, but it must edit the given one in place")
    if workaround.example:
        args, kwargs = workaround.example(request.args, request.kwargs)
        request = replace(request, args=tuple(args), kwargs=dict(kwargs))
    if patched := next(_patched(list(classes), Path(file)), None):
        raise UsageError(
            f"{file} replaces {patched}, and so changes the reference too. "
            "In rewrite(model), set forward on the layer itself, or replace the layer"
        )
    tensors = loaded.example.tensors()
    for name, dims in workaround.dynamic_axes.items():
        if name not in tensors:
            raise unknown("tensor input", name, tensors, f"DYNAMIC_AXES of {file}")
        if not set(dims) <= set(range(tensors[name].dim())):
            raise UsageError(f"{file}: DYNAMIC_AXES has {list(dims)}, but {name} has {tensors[name].dim()} dimensions")
    return replace(request, dynamic_axes=merged(request.dynamic_axes, workaround.dynamic_axes))


def _patched(classes: list[type], file: Path) -> Iterator[str]:
    """Where a function of this file has been put into torch, the model's classes, or their Python modules."""
    homes = dict.fromkeys(filter(None, (sys.modules.get(kind.__module__) for kind in classes)))
    source = str(file.resolve())
    owners: list[Any] = [*classes, torch.Tensor, torch, torch.nn.functional, torch.linalg, torch.special, *homes]
    for owner in owners:
        if getattr(owner, "__file__", None) == source:
            continue
        for name, value in list(vars(owner).items()):
            function = value.func if isinstance(value, functools.partial | functools.partialmethod) else value
            function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
            is_imported = inspect.ismodule(owner) and name in ("rewrite", "example", "repair")
            if inspect.isfunction(function) and function.__code__.co_filename == source and not is_imported:
                yield f"{owner.__name__}.{name}"
