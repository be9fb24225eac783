"""Borrowing a module: other weights for a while, and everything put back afterwards."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_buffers"}


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equal in shape, dtype and values, with NaN equal to NaN."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.layout != torch.strided or b.layout != torch.strided:
        a, b = a.to_dense(), b.to_dense()
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's values, for hashing."""
    return tensor.detach().to_dense().resolve_conj().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


class Snapshot:
    """What a call may leave behind in a module: buffers, caches and counters."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._buffers = {name: (buffer, buffer.detach().clone()) for name, buffer in module.named_buffers()}
        self._attributes = [
            (layer, {key: (value, _contents(value)) for key, value in vars(layer).items() if key not in _BOOKKEEPING})
            for layer in module.modules()
            if not isinstance(layer, torch.jit.ScriptModule)
        ]

    def changed_buffers(self) -> dict[str, torch.Tensor]:
        now = dict(self._module.named_buffers())
        return {
            name: now[name].detach().clone()
            for name, (_, before) in self._buffers.items()
            if name in now and not identical(now[name], before)
        }

    def restore(self) -> None:
        for layer, saved in self._attributes:
            for key in vars(layer).keys() - saved.keys() - _BOOKKEEPING:
                del vars(layer)[key]
            for key, (value, contents) in saved.items():
                vars(layer)[key] = value
                if contents is not None and _differs(value, contents):
                    value.clear()
                    (value.update if isinstance(value, dict) else value.extend)(contents)
        with torch.no_grad():
            for buffer, before in self._buffers.values():
                if not identical(buffer, before):
                    buffer.resize_as_(before).copy_(before)


def _contents(value: object) -> Any:
    return copy.copy(value) if type(value) in (dict, list) else None


def _differs(value: object, contents: object) -> bool:
    def ids(items: object) -> list[int]:
        return [id(item) for item in (items.values() if isinstance(items, dict) else items)]  # type: ignore[attr-defined]

    return ids(value) != ids(contents)


@contextmanager
def restored(module: nn.Module) -> Iterator[Snapshot]:
    snapshot = Snapshot(module)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def weights(module: nn.Module) -> list[torch.Tensor]:
    """Parameters, buffers and tensors kept as plain attributes, each once."""
    plain = (value for layer in module.modules() for value in vars(layer).values())
    found = (*module.parameters(), *module.buffers(), *plain)
    return list({id(value): value for value in found if isinstance(value, torch.Tensor) and value.is_leaf}.values())


@contextmanager
def swapped(module: nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Run the module on changed copies of its weights. The originals are never written to.

    A deep copy would not do: hooks and closures would still see the original, and some modules cannot be copied.
    """
    originals = [(tensor, tensor.data) for tensor in weights(module)]
    try:
        for tensor, data in originals:
            tensor.data = change(data)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data
