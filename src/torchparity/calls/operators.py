"""Following an eager call at the level of ATen's operators, which covers its backward pass and its fused paths too."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from torchparity.calls.flow import Monitor, tensors_in
from torchparity.common import private_api
from torchparity.models.inputs import Inputs

Arguments = tuple[Any, ...]


class _Mode(private_api.get("torch.utils._python_dispatch:TorchDispatchMode")):  # type: ignore[misc]
    supports_higher_order_operators = True  # One such as torch.cond counts as a single operator.

    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self._call = call

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})


class _ModeWithoutDynamo(_Mode):
    """torch hides a mode from dynamo, and imports that to do so, which takes longer than most checks."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})


class OperatorMonitor(Monitor):
    """Its ``call`` gets ATen's operators, below autograd and autocast."""

    def watching(self) -> AbstractContextManager[Any]:
        # A model that compiles a part of itself has imported dynamo in the plain call that comes first.
        kind = _Mode if "torch._dynamo" in sys.modules else _ModeWithoutDynamo
        mode: AbstractContextManager[Any] = kind(self.call)
        return mode

    @contextmanager
    def calling(self, inputs: Inputs) -> Iterator[None]:
        with self.watching():
            yield

    def differentiating(self) -> AbstractContextManager[Any]:
        return self.watching()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are simply in its storage, unlike those of a sparse, nested or quantised tensor."""
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def is_real(tensor: torch.Tensor) -> bool:
    """Whether it holds floats that torch can compute with."""
    return (tensor.is_floating_point() and tensor.element_size() > 1) or tensor.is_complex()


def operands_of(args: Arguments, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return tensors_in([*args, *kwargs.values()])


@functools.cache
def _parameters(func: Any) -> list[Any]:
    schema = getattr(func, "_schema", None)
    return list(schema.arguments) if schema else []


def by_name(func: Any, args: Arguments, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments of an operator, with their defaults."""
    defaults = {each.name: each.default_value for each in _parameters(func)}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@functools.cache
def _written_names(func: Any) -> list[str]:
    return [each.name for each in _parameters(func) if each.alias_info and each.alias_info.is_write]


def written_by(func: Any, args: Arguments, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    names = _written_names(func)
    return tensors_in([by_name(func, args, kwargs)[name] for name in names]) if names else []


@functools.cache
def is_view(func: Any) -> bool:
    """Whether it changes no value, but only how memory is read."""
    if getattr(func, "is_view", False) or torch.Tag.inplace_view in getattr(func, "tags", ()):
        return True
    return func.__name__.startswith(("_unsafe_view", "unsafe_split", "unsafe_chunk"))
