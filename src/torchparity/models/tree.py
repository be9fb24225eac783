"""Nested arguments and outputs: tuples, lists, mappings, dataclasses and objects that hold tensors.

Torch's own pytree treats an unregistered class, such as a key-value cache, as one opaque leaf.
The tensors inside would then be neither exported nor compared.
"""

import copy
import dataclasses
import enum
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_MAX_DEPTH = 32
_PLAIN_LEAVES = (torch.Tensor, int, float, bool, str, type(None))
_SETTINGS = (bool, type, torch.device, torch.dtype)


def _children(node: Any, depth: int) -> list[tuple[Any, Any]] | None:
    """The keys and values of a container, or None for a leaf."""
    if type(node) in _PLAIN_LEAVES:
        return None
    if depth > _MAX_DEPTH:
        raise ValueError(f"arguments or outputs are nested more than {_MAX_DEPTH} deep, or hold themselves")
    if type(node) in (tuple, list):
        return list(enumerate(node))
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, tuple | list | deque):
        return list(enumerate(node))
    if isinstance(node, torch.Tensor | torch.nn.Module | type | enum.Enum) or callable(node):
        return None
    if dataclasses.is_dataclass(node):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    if isinstance(node, torch.SymInt | torch.SymFloat | torch.SymBool):
        return None
    members = (member for kind in type(node).__mro__ if "__slots__" in vars(kind) for member in vars(kind).items())
    held = {
        name: getattr(node, name) for name, slot in members if inspect.ismemberdescriptor(slot) and hasattr(node, name)
    }
    if not hasattr(node, "__dict__") and not any(map(_holds_values, held.values())):
        return None
    return [
        (key, value)
        for key, value in (held | getattr(node, "__dict__", {})).items()
        if (_holds_values(value) if key.startswith("_") else not isinstance(value, _SETTINGS))
    ]


def _holds_values(value: Any) -> bool:
    """Of an object's private attributes, counters and other single numbers are bookkeeping."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else [value]
    return any(isinstance(item, torch.Tensor) and item.dim() for item in items)


def _step(path: str, key: Any) -> str:
    return f"{path}.{key}" if isinstance(key, str) and key.isidentifier() else f"{path}[{key!r}]"


def walk(node: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any, bool]]:
    """Every node with its path, and whether it is a leaf."""
    children = _children(node, depth)
    yield path, node, children is None
    for key, child in children or ():
        yield from walk(child, _step(path, key), depth + 1)


def leaves(node: Any, path: str) -> dict[str, Any]:
    """The leaves by path.

    Example:
        >>> leaves({"a": [1, None]}, "out")
        {'out.a[0]': 1, 'out.a[1]': None}
    """
    if type(node) in _PLAIN_LEAVES:
        return {path: node}
    return {where: value for where, value, is_leaf in walk(node, path) if is_leaf}


def rebuild(node: Any, path: str, change: Callable[[str, Any], Any], depth: int = 0) -> Any:
    """A copy of the containers, with ``change(path, leaf)`` in place of each leaf."""
    children = _children(node, depth)
    if children is None:
        return change(path, node)
    items = [(key, rebuild(child, _step(path, key), change, depth + 1)) for key, child in children]
    values = [value for _, value in items]
    if isinstance(node, tuple | list):
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if type(node) is dict or (isinstance(node, Mapping) and not hasattr(node, "__setitem__")):
        return dict(items)
    twin = copy.copy(node)
    for key, value in getattr(twin, "__dict__", {}).items():
        if key.startswith("_") and type(value) in (list, dict, set):  # A call may add to one that holds no tensor yet.
            vars(twin)[key] = copy.copy(value)
    for key, value in items:
        if isinstance(node, Mapping | deque):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)
    return twin
