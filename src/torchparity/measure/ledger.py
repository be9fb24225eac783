"""Following the life of every tensor's storage through a piece of work, on real tensors or fake ones."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchparity.common import collector, private_api

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)


class Use(IntEnum):
    """What a storage holds. Inputs, and what the backward pass makes on its way, are activations."""

    PARAMETERS = 0
    BUFFERS = 1
    ACTIVATIONS = 2
    GRADIENTS = 3
    OPTIMIZER_STATE = 4


@dataclass(frozen=True)
class Trace:
    """Storages in the order of their birth, and when each came and went."""

    sizes: NDArray[np.float64]  # bytes; as floats, since sums for absurd batches would overflow integers
    uses: NDArray[np.int64]
    events: NDArray[np.int64]  # n where storage n is allocated, and ~n where it is freed
    flops: float = 0.0  # of matrix products and convolutions alone, so a lower bound

    def levels(self) -> NDArray[np.float64]:
        """The bytes in each use (columns) after each event (rows), below a row of zeros."""
        freed = self.events < 0
        storage = np.where(freed, ~self.events, self.events)
        changes = np.zeros((len(self.events) + 1, len(Use)))
        changes[np.arange(1, len(changes)), self.uses[storage]] = np.where(freed, -1, 1) * self.sizes[storage]
        return changes.cumsum(axis=0)

    def breakdown(self) -> dict[Use, int]:
        """What is alive at the peak."""
        levels = self.levels()
        return {use: int(size) for use, size in zip(Use, levels[levels.sum(axis=1).argmax()], strict=True)}

    @property
    def peak(self) -> int:
        return sum(self.breakdown().values())


class Ledger(private_api.get("torch.utils._python_dispatch:TorchDispatchMode")):  # type: ignore[misc]
    """Sees the result of every operator. What a kernel allocates and frees within itself is not seen."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.new_use = Use.ACTIVATIONS
        self._device_type = device.type
        self._alive: dict[int, tuple[int, weakref.ref[torch.UntypedStorage]]] = {}
        self._sizes: list[int] = []
        self._uses: list[Use] = []
        self._events: list[int] = []
        self._flops = 0

    def declare(self, tensors: Iterable[torch.Tensor], use: Use) -> None:
        """Say what these tensors are, whether they have been seen or not."""
        for tensor in tensors:
            for number in self._note(tensor):
                self._uses[number] = use

    @contextmanager
    def following(self) -> Iterator[None]:
        """The garbage collector is held off, as its timing would make two traces of the same work differ."""
        with collector.paused(), self:
            yield

    def trace(self) -> Trace:
        uses, events = (np.array(values, dtype=np.int64) for values in (self._uses, self._events))
        return Trace(np.array(self._sizes, dtype=np.float64), uses, events, float(self._flops))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for value in result if isinstance(result, tuple | list) else (result,):
            if isinstance(value, torch.Tensor):
                self._note(value)
        self._flops += _flops(func, args, result)
        return result

    def _note(self, tensor: torch.Tensor) -> list[int]:
        """The numbers of the tensor's storages on the device."""
        if tensor.device.type != self._device_type:
            return []
        if tensor.is_sparse:
            return self._note(tensor._indices()) + self._note(tensor._values())
        if tensor.layout != torch.strided:
            return []
        storage = tensor.untyped_storage()
        key = id(storage)  # torch keeps this object for as long as the memory lives
        if key not in self._alive:
            self._alive[key] = (len(self._sizes), weakref.ref(storage, lambda _: self._free(key)))
            self._events.append(len(self._sizes))
            self._sizes.append(0)
            self._uses.append(self.new_use)
        number = self._alive[key][0]
        self._sizes[number] = max(self._sizes[number], storage.nbytes())  # An `out=` argument may have grown.
        return [number]

    def _free(self, key: int) -> None:
        self._events.append(~self._alive.pop(key)[0])


def constants(module: torch.nn.Module) -> list[torch.Tensor]:
    """The buffers, and the tensors that layers keep as plain attributes."""
    attributes = [value for layer in module.modules() for value in vars(layer).values()]
    return [*module.buffers(), *(value for value in attributes if isinstance(value, torch.Tensor))]


def _flops(func: Any, args: Any, result: Any) -> int:
    if func in _PRODUCTS:
        return int(2 * result.numel() * args[-1].shape[-2])
    if func is aten.convolution.default:
        source, weight, transposed = args[0], args[1], args[6]
        return int(2 * (source if transposed else result).numel() * weight.shape[1:].numel())
    if func is aten.convolution_backward.default:
        gradient, source, weight, transposed, wanted = args[0], args[1], args[2], args[7], args[10]
        return int(2 * (source if transposed else gradient).numel() * weight.shape[1:].numel() * sum(wanted[:2]))
    return 0
