"""Hashes that change when a model or its inputs do."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from torchparity.models import tree


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's values, for hashing or writing. ``Tensor.numpy`` would forbid the model ever to resize it."""
    dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    values = dense.resolve_conj().resolve_neg().cpu().reshape(-1).contiguous().view(torch.uint8)
    return (np.from_dlpack(values) if type(values) is torch.Tensor else values.numpy()).data


def of_values(values: Iterable[Any]) -> str:
    total = hashlib.sha256()
    for value in values:
        with suppress(RuntimeError, TypeError, ValueError):  # a lazy weight, or a subclass without storage
            text = value if isinstance(value, bytes | torch.Tensor) else repr(value).encode()
            total.update(raw_bytes(text) if isinstance(text, torch.Tensor) else text)
    return total.hexdigest()[:16]


def _is_setting(value: Any) -> bool:
    """A path is left out, because it differs between two checkouts of the same model."""
    if isinstance(value, tuple | list):
        return all(map(_is_setting, value))
    return isinstance(value, bool | int | float | None) or (isinstance(value, str) and "/" not in value)


def of_model(module: torch.nn.Module, further: Any) -> str:
    """The layers with their settings and weights, and the leaves of what else belongs to the model."""
    values: list[Any] = [*tree.leaves(module.state_dict(), "").values(), *module.buffers()]
    for layer in module.modules():
        values += [type(layer).__name__, *(value for key, value in vars(layer).items() if not key.startswith("__"))]
    values += tree.leaves(further, "").values()
    return of_values(value for value in values if isinstance(value, torch.Tensor) or _is_setting(value))
