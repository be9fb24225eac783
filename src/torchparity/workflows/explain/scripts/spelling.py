"""Values and calls of torch as Python source."""

import keyword
import math
import re
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch

_NAMESPACES = ("torch.nn.functional", "torch", "torch.linalg", "torch.fft", "torch.special")
_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>", "eq": "==", "ne": "!=",
}  # fmt: skip
_RESERVED = frozenset({"self", "torch", "training", "forward", "slice", "float", "complex", "tensors", "weights"})


class NoSource(Exception):
    """A value or function that cannot be written into a script."""


def identifier(text: str, taken: Container[str]) -> str:
    """A new variable's name.

    Example:
        >>> identifier("0.weight", {"v0_weight"})
        'v0_weight_'
    """
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "value"
    name = f"v{name}" if name[0].isdigit() else name
    while name in taken or name in _RESERVED or keyword.iskeyword(name) or hasattr(torch.nn.Module, name):
        name += "_"
    return name


def literal(value: Any, other: Callable[[Any], str]) -> str:
    """Source for plain values and containers. ``other`` spells the rest, tensors included."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return f'float("{value}")'
    if type(value) in (bool, int, float, complex, str, bytes, range, type(None)):
        return repr(value)
    if value is Ellipsis:
        return "..."
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if isinstance(value, slice):
        return f"slice({', '.join(literal(end, other) for end in (value.start, value.stop, value.step))})"
    if type(value) in (tuple, list, set, torch.Size):
        items = ", ".join(literal(item, other) for item in value)
        if isinstance(value, tuple):
            return f"({items},)" if len(value) == 1 else f"({items})"
        return f"[{items}]" if isinstance(value, list) else f"set([{items}])"
    if type(value) is dict:
        return "{" + ", ".join(f"{literal(k, other)}: {literal(v, other)}" for k, v in value.items()) + "}"
    return other(value)


def function_name(function: Any) -> str:
    """The dotted name by which a script reaches a function of torch."""
    if type(function).__module__ == "torch._ops":
        return f"torch.ops.{function}"
    resolved, name = torch.overrides.resolve_name(function) or "", getattr(function, "__name__", "")
    if resolved.startswith("torch.Tensor."):
        return resolved
    for namespace in _NAMESPACES:  # `resolve_name` may answer with an alias, such as spmm for mm.
        home: Any = torch
        for step in namespace.split(".")[1:]:
            home = getattr(home, step)
        if vars(home).get(name) is function:
            return f"{namespace}.{name}"
    if resolved:
        return resolved
    if getattr(torch.Tensor, name, None) is function:
        return f"torch.Tensor.{name}"
    return f"{getattr(function, '__module__', None) or 'torch'}.{name}"


def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], other: Callable[[Any], str]) -> str:
    """A call as its author would have written it."""
    words = [literal(arg, other) for arg in args] + [f"{key}={literal(v, other)}" for key, v in kwargs.items()]
    method = name.removeprefix("torch.Tensor.")
    if method == name or not args or not isinstance(args[0], torch.Tensor):
        return f"{name}({', '.join(words)})"
    if method.endswith(".__get__"):
        return f"{words[0]}.{method.removesuffix('.__get__')}"
    if method in ("__getitem__", "__setitem__"):
        return f"{words[0]}[{_index(args[1], other)}]" + (f" = {words[2]}" if method == "__setitem__" else "")
    if method.startswith("__") and len(words) == 2:
        word, right = method.strip("_"), f"({words[1]})" if words[1].startswith("-") else words[1]
        if word in _SIGNS:
            return f"{words[0]} {_SIGNS[word]} {right}"
        if word.startswith("r") and word[1:] in _SIGNS:
            return f"{right} {_SIGNS[word[1:]]} {words[0]}"
    return f"{words[0]}.{method}({', '.join(words[1:])})"


def _index(index: Any, other: Callable[[Any], str]) -> str:
    if isinstance(index, tuple) and len(index) > 1:
        return ", ".join(literal(item, other) if isinstance(item, tuple) else _index(item, other) for item in index)
    if isinstance(index, slice):
        ends = ["" if end is None else literal(end, other) for end in (index.start, index.stop, index.step)]
        return ":".join(ends if index.step is not None else ends[:2])
    return literal(index, other)
