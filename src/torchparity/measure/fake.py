"""Tensors with a shape, a dtype and a device but no memory. Torch's private API for them is used only here.

Unlike tensors on the meta device, these make torch choose the kernels that the real device would get.
That matters: fused attention keeps far less for the backward pass than the plain formula does.
"""

import copy
import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchparity.common import private_api
from torchparity.measure.ledger import constants

fake_tensor = private_api.get("torch._subclasses.fake_tensor:")

_NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.UnsupportedFakeTensorException,
)
_KEEPS_THE_LAYER = 0.999


class _Mode(fake_tensor.FakeTensorMode):  # type: ignore[name-defined]
    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.rand.default and not args[0]:
            # Layer drop branches on one random number. The peak is that of a step which drops nothing.
            with self:
                return torch.tensor(_KEEPS_THE_LAYER)
        return super().dispatch(func, types, args, kwargs or {})


class Faker:
    """Makes fake twins of real or meta tensors. Work on them belongs inside ``active()``."""

    def __init__(self, device: torch.device, cast: torch.dtype | None = None) -> None:
        self._mode = _Mode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._device, self._cast = device, cast

    @contextmanager
    def active(self) -> Iterator[None]:
        log = logging.getLogger(fake_tensor.__name__)  # It prints every error, then raises it too.
        disabled, log.disabled = log.disabled, True
        try:
            with self._mode:
                yield
        finally:
            log.disabled = disabled

    def tensor(self, like: torch.Tensor, shape: list[int] | None = None) -> torch.Tensor:
        dtype = self._cast if self._cast and like.is_floating_point() else like.dtype
        last = like.dim() == 4 and not like.is_contiguous() and like.is_contiguous(memory_format=torch.channels_last)
        layout = torch.channels_last if last else torch.contiguous_format
        size = list(like.shape) if shape is None else shape
        with self._mode:
            return torch.empty(size, dtype=dtype, device=self._device, memory_format=layout)

    def module(self, module: nn.Module) -> nn.Module:
        """A copy with fake tensors. Tied weights stay tied, and the original is left as it is."""
        twins: dict[int, Any] = {id(p): nn.Parameter(self.tensor(p), p.requires_grad) for p in module.parameters()}
        for tensor in constants(module):
            twins.setdefault(id(tensor), self.tensor(tensor))
        return copy.deepcopy(module, twins)


def needs_values(error: BaseException) -> bool:
    """Whether this is a limit of fake tensors, where real ones might do."""
    return isinstance(error, _NEEDS_VALUES)


def any_left() -> bool:
    """Whether something, such as a cache in a model's file, has kept a tensor without values."""
    gc.collect()
    tensors = (value for value in gc.get_objects() if issubclass(type(value), torch.Tensor))
    return any(isinstance(tensor, fake_tensor.FakeTensor) or tensor.is_meta for tensor in tensors)
