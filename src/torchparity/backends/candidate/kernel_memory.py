"""The memory that a Triton kernel may use, and margins around it that show on a GPU when the kernel leaves it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import triton.language as tl
from triton.runtime import KernelInterface

from torchparity.backends.protocol import OutOfBounds
from torchparity.calls.flow import tensors_in
from torchparity.calls.operators import is_plain

_LEAST_ADDRESS = 2**24
_MARGIN = 2**20  # bytes
_NANS = range(0x7FF8, 0x7FFF)  # Repeated, each of these pairs of bytes is NaN in every float of 16 bits and more.
_SETTINGS = (int, float, str, type(None), tl.dtype, tl.constexpr, KernelInterface)


def may_hold_addresses(arguments: list[Any]) -> bool:
    """Whether a kernel may get further memory as a number, or in a tensor."""
    tables = [each for each in tensors_in(arguments) if each.dtype in (torch.int64, torch.uint64) and each.numel()]
    numbers = [each for each in arguments if isinstance(each, int)]
    numbers += [int(table.view(torch.int64).max()) for table in tables]
    return max(numbers, default=0) >= _LEAST_ADDRESS


class _WithMargins:
    """A copy of a storage, between two blocks of NaN. Neighbouring copies have different ones."""

    def __init__(self, tensor: torch.Tensor, number: int) -> None:
        self._original = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self._margin = tensor.new_full((_MARGIN // 2,), _NANS[number % len(_NANS)], dtype=torch.int16).view(torch.uint8)
        self._whole = torch.cat([self._margin, self._original, self._margin])

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        offset = _MARGIN // tensor.element_size() + tensor.storage_offset()
        return tensor.new_empty(0).set_(self._whole.untyped_storage(), offset, tensor.shape, tensor.stride())

    def copy_back(self) -> None:
        self._original.copy_(self._whole[_MARGIN:-_MARGIN])

    def is_intact(self) -> bool:
        return torch.equal(self._whole[:_MARGIN], self._margin) and torch.equal(self._whole[-_MARGIN:], self._margin)


def _can_move(arguments: list[Any]) -> bool:
    """Not on another stream, where the copies would hide a race or become part of a CUDA graph."""
    if torch.cuda.current_stream() != torch.cuda.default_stream():
        return False
    others = [each for each in arguments if not isinstance(each, _SETTINGS)]
    are_tensors = all(isinstance(each, torch.Tensor) and is_plain(each) and each.is_cuda for each in others)
    return are_tensors and not may_hold_addresses(arguments)


def within_margins(name: str, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Launch a kernel on copies of its tensors, which share memory as the tensors do."""
    copies: dict[int, _WithMargins] = {}

    def moved(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        address = value.untyped_storage().data_ptr()
        if address not in copies:
            copies[address] = _WithMargins(value, len(copies))
        return copies[address].like(value)

    compiled = launch(*map(moved, args), **{key: moved(value) for key, value in kwargs.items()})
    for copy in copies.values():
        if not copy.is_intact():
            raise OutOfBounds(f"the Triton kernel {name} writes outside its tensors")
        copy.copy_back()
    return compiled


def _name(kernel: Any) -> str:
    return _name(kernel.fn) if isinstance(kernel, KernelInterface) else kernel.__name__


def add_margins(stack: ExitStack) -> None:
    """Until the stack is closed. torch's allocator rounds sizes up, so a missing mask would otherwise do no harm here.

    The autotuner measures inside one launch, so the copies do not sway its choice.
    """
    with_grid = KernelInterface.__getitem__

    def guarded(kernel: Any, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            if _can_move([*args, *kwargs.values()]):
                return within_margins(_name(kernel), with_grid(kernel, grid), args, kwargs)
            return with_grid(kernel, grid)(*args, **kwargs)

        return launch

    stack.enter_context(mock.patch.object(KernelInterface, "__getitem__", guarded))
