"""One recorded call: a copy of its arguments, and what tells it from other calls."""

import copy
import enum
import hashlib
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchparity.models import fingerprint, tree
from torchparity.models.inputs import Inputs

Dimension = tuple[str, int]  # of a tensor, by its path
_MOST_HASHED = 2**16  # values of one tensor
_MOST_PADDING = 4  # Memory that inputs share is copied whole, up to this many times their size.
_SETTINGS = (bool, str, bytes, type(None), enum.Enum, type, torch.dtype, torch.device, slice)


@dataclass(frozen=True)
class Call:
    number: int  # counted from 1
    inputs: Inputs
    arguments: dict[str, Any]  # by name, with the defaults of those that were not given
    structure: dict[str, str]  # what is at each path, in words. One export serves the calls that agree in this.
    sizes: dict[Dimension, int]
    numbers: dict[str, float]  # the Python numbers
    peaks: dict[tuple[str, int], float]  # for an argument and a sign, the furthest value in that direction
    digest: bytes
    nbytes: int

    @classmethod
    def of(cls, number: int, inputs: Inputs, defaults: Mapping[str, Any]) -> "Call":
        with torch.inference_mode(False), torch.no_grad():
            inputs = _copied(inputs)
            arguments = {**defaults, **inputs.by_name()}
            leaves = Inputs((), arguments, ()).leaves()
            tensors = inputs.tensors()
            return cls(
                number=number,
                inputs=inputs,
                arguments=arguments,
                structure=_structure(arguments),
                sizes={(path, dim): size for path, each in tensors.items() for dim, size in enumerate(each.shape)},
                numbers={path: float(leaf) for path, leaf in leaves.items() if _is_number(leaf)},
                peaks=_peaks(inputs),
                digest=_digest(leaves),
                nbytes=sum(tensor.numel() * tensor.element_size() for tensor in tensors.values()),
            )

    def magnitude(self, argument: str) -> float:
        return max(self.peaks.get((argument, sign), 0) for sign in (1, -1))

    @property
    def shapes(self) -> tuple[int, ...]:
        return tuple(size for _, size in sorted(self.sizes.items()))


def _copied(inputs: Inputs) -> Inputs:
    """Neither the module nor its caller can change the copy."""
    dense = [tensor for tensor in inputs.tensors().values() if tensor.layout == torch.strided]
    most = _MOST_PADDING * sum(tensor.nbytes for tensor in dense)
    slices = {id(tensor) for tensor in dense if tensor.untyped_storage().nbytes() > most}  # as of a whole data set
    inputs = inputs.map(lambda _, tensor: tensor.detach().clone() if id(tensor) in slices else tensor).clone()
    mutable = (np.ndarray, set, bytearray)
    return inputs.with_leaves(
        {path: copy.copy(leaf) for path, leaf in inputs.leaves().items() if isinstance(leaf, mutable)}
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, _SETTINGS)


def _structure(arguments: Mapping[str, Any]) -> dict[str, str]:
    found, flags = dict[str, str](), dict[str, str]()
    for name, value in arguments.items():
        for path, node, is_leaf in tree.walk(value, name):
            found[path] = _described(node) if is_leaf else f"a {type(node).__name__}"
            attributes = {} if is_leaf else getattr(node, "__dict__", {})
            flags |= {f"{path}.{key}": repr(flag) for key, flag in attributes.items() if isinstance(flag, bool)}
    return found | flags


def _described(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        place = "" if leaf.device.type == "cpu" else f" on {leaf.device}"
        return f"a {leaf.dim()}-d tensor of {str(leaf.dtype).removeprefix('torch.')}{place}"
    if isinstance(leaf, _SETTINGS):
        return repr(leaf)
    if _is_number(leaf):
        return "a number"
    return getattr(leaf, "__qualname__", None) or f"a {type(leaf).__name__}"


def _values(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return dense.reshape(-1)


def _peaks(inputs: Inputs) -> dict[tuple[str, int], float]:
    peaks: dict[tuple[str, int], float] = {}
    for name, value in inputs.by_name().items():
        for leaf in tree.leaves(value, name).values():
            if not isinstance(leaf, torch.Tensor) or not leaf.numel():
                continue
            values = _values(leaf)
            low, high = (values.abs() if values.is_complex() else values).float().aminmax()
            for sign, peak in ((-1, -float(low)), (1, float(high))):
                peaks[name, sign] = max(math.inf if math.isnan(peak) else peak, peaks.get((name, sign), -math.inf))
    return peaks


def _digest(leaves: Mapping[str, Any]) -> bytes:
    total = hashlib.sha256()
    for _, leaf in sorted(leaves.items()):
        if isinstance(leaf, torch.Tensor):
            step = (leaf.numel() // _MOST_HASHED) | 1
            total.update(repr(leaf.shape).encode())
            total.update(fingerprint.raw_bytes(_values(leaf)[::step].clone(memory_format=torch.contiguous_format)))
        elif isinstance(leaf, np.ndarray):
            total.update(leaf.tobytes())
        elif _is_number(leaf):
            total.update(repr(leaf).encode())
    return total.digest()
