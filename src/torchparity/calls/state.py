"""Borrowing a module: other weights for a while, and everything put back afterwards."""

import operator
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchparity.calls import chunks, operators

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_buffers"}
_SIMPLE = (bool, int, float, str, type(None))
_CONTAINERS = (dict, list, deque, set, tuple)
_RESTORABLE = (dict, OrderedDict, defaultdict, list, deque, set)
_MAX_DEPTH, _MAX_ITEMS = 4, 1000
_LARGE_TABLE = 2**18  # elements
_ABSENT = object()
_COPIES = WeakIdKeyDictionary()  # the last copy of each large tensor


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equal in shape, dtype and values, with NaN equal to NaN."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.layout != torch.strided or b.layout != torch.strided:
        a, b = a.to_dense(), b.to_dense()
    if a.numel() < chunks.SMALL and torch.equal(a, b):
        return True
    same = [torch.equal(x, y) or ((x == y) | (x.isnan() & y.isnan())).all() for x, y in chunks.split(a, b)]
    return all(same)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that must not be written to. Comparing a large table with its last copy is faster than making another."""
    if tensor.numel() < _LARGE_TABLE:
        return tensor.detach().clone()
    last = _COPIES.get(tensor)
    if last is None or last.device != tensor.device or not identical(tensor.detach(), last):
        is_for_a_file = operators.is_plain(tensor) and tensor.is_cpu  # Buffers may be most of a model's weights.
        last = _COPIES[tensor] = chunks.copied_to_file(tensor.detach()) if is_for_a_file else tensor.detach().clone()
    return last


class Snapshot:
    """What a call may leave behind in a module: buffers, caches and counters, also inside lists and plain objects.

    With ``structure`` it holds what an edit may change instead: layers, hooks, classes, and which memory each tensor
    has. ``layers`` are further ones to cover, which may no longer be part of the module.
    """

    def __init__(self, module: nn.Module, *, structure: bool = False, layers: Iterable[nn.Module] = ()) -> None:
        self._structure, self._seen = structure, set[int]()
        self._containers: list[tuple[str, Any, Any]] = []  # each with its name and a copy
        self._tensors: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        named = {id(layer): ("", layer) for layer in layers} | {id(m): (n, m) for n, m in module.named_modules()}
        self.layers = [layer for _, layer in named.values()]
        self._classes = [(layer, type(layer)) for layer in self.layers]
        for name, buffer in module.named_buffers():
            self._keep(name, buffer, 0)
        for name, parameter in module.named_parameters() if structure else ():
            self._keep(name, parameter, 0)
        self._trained = [(tensor, tensor.requires_grad) for _, tensor, _ in self._tensors if structure]
        attributes = [(n, vars(layer)) for n, layer in named.values() if not isinstance(layer, torch.jit.ScriptModule)]
        self._empty: list[Any] = []  # Each layer has a dozen tables of hooks, which need no copy and no name.
        if structure:
            values = [value for _, each in attributes for value in each.values()]
            self._empty = [value for value in values if type(value) in _RESTORABLE and not value]
            self._seen.update(map(id, self._empty))
        for name, each in attributes:
            self._keep(name, each, 0)

    def _keep(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > _MAX_DEPTH:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if self._structure and value.is_leaf:
                self._tensors.append((name, value, value.data))
            elif not self._structure and not isinstance(value, nn.Parameter):
                self._tensors.append((name, value, _copy(value)))
        elif isinstance(value, _CONTAINERS):
            if type(value) in _RESTORABLE:
                self._containers.append((name, value, value.copy()))  # type: ignore[union-attr]
            if len(value) > _MAX_ITEMS:
                return
            left_out = () if self._structure or depth else _BOOKKEEPING
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if key not in left_out and id(item) not in self._seen and not isinstance(item, _SIMPLE):
                    self._keep(_joined(name, key), item, depth + 1)
        elif _may_hold_state(value):
            self._keep(name, vars(value), depth)

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for _, tensor, _ in self._tensors]

    def changed_buffers(self, now: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Of the module's present buffers, by name."""
        return {
            name: now[name].detach().clone()
            for name, _, before in self._tensors
            if name in now and not identical(now[name], before)
        }

    def changes(self) -> list[str]:
        """The names of all that has another value now."""
        found = [name for name, tensor, before in self._tensors if not identical(tensor.detach(), before)]
        for name, now, before in self._containers:
            if isinstance(now, dict):
                keys = (key for key in before | now if not _same(now.get(key, _ABSENT), before.get(key, _ABSENT)))
                found += [_joined(name, key) for key in keys]
            elif len(now) != len(before) or not all(map(_same, now, before)):
                found.append(name)
        return list(dict.fromkeys(found))

    def restore(self, only: Collection[str] | None = None) -> None:
        """Everything, or, without ``structure``, only what has these names."""
        for filled in filter(None, self._empty):
            filled.clear()
        for name, now, before in self._containers:
            if isinstance(now, dict) and only is not None:
                for key in (key for key in before | now if _joined(name, key) in only):
                    now.update({key: before[key]}) if key in before else now.pop(key)
            elif (only is None or name in only) and not _has_the_same_items(now, before):
                now.clear()
                (now.update if isinstance(now, dict | set) else now.extend)(before)
        for layer, kind in self._classes:
            if type(layer) is not kind:
                layer.__class__ = kind
        with torch.no_grad():
            for name, tensor, before in self._tensors:
                if self._structure:
                    tensor.data = before
                elif (only is None or name in only) and not identical(tensor, before):
                    (tensor if tensor.shape == before.shape else tensor.resize_as_(before)).copy_(before)
        for tensor, trained in self._trained:
            tensor.requires_grad_(trained)


def _joined(name: str, key: object) -> str:
    return name if key == "_buffers" else f"{name}.{key}" if name else str(key)


def _may_hold_state(value: Any) -> bool:
    """An object such as a cache. Those of the standard library, such as a logger, are not the model's."""
    is_own = type(value).__module__.partition(".")[0] not in sys.stdlib_module_names or type(value) is SimpleNamespace
    return is_own and not callable(value) and type(getattr(value, "__dict__", None)) is dict


def _has_the_same_items(now: Any, before: Any) -> bool:
    """The very same objects, in the same order."""
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        return False
    return not isinstance(now, dict) or all(map(operator.is_, now.values(), before.values()))


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one is other or identical(one.detach(), other.detach())
    if type(one) is type(other) and isinstance(one, tuple | list):
        return one is other or (len(one) == len(other) and all(map(_same, one, other)))
    return one is other or (isinstance(one, _SIMPLE) and type(one) is type(other) and one == other)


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
