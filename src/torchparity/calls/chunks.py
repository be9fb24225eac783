"""Large outputs, kept in temporary files and worked through in chunks.

A verdict needs a dozen tensors of an output's size. Of a large one, only the chunks in use are in memory. To the
rest of the code it is an ordinary tensor, which is read in whole if that code touches all of it.
"""

import ctypes
import math
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from torchparity.models.fingerprint import raw_bytes

LARGE = 2**24  # elements
CHUNK, SMALL = 2**20, 2**13
_PREFIX = "torchparity-"


def _stored(parts: Iterable[torch.Tensor], shape: torch.Size) -> torch.Tensor:
    with tempfile.NamedTemporaryFile(prefix=_PREFIX) as file:
        for part in parts:  # Writing to the mapped pages would take several times as long.
            file.write(raw_bytes(part))
        file.flush()
        return torch.from_file(file.name, shared=True, size=shape.numel(), dtype=part.dtype).view(shape)


def _is_in_file(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and bool(value.untyped_storage().filename)


def is_in_a_users_file(storage: torch.UntypedStorage) -> bool:
    return bool(storage.filename) and not Path(storage.filename or "").name.startswith(_PREFIX)


def release(tensor: torch.Tensor) -> None:
    """Take a tensor that is in a file out of this process's memory, until it is next read."""
    if _is_in_file(tensor) and os.name == "posix":
        storage = tensor.untyped_storage()
        place = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        ctypes.CDLL(None).madvise(*place, mmap.MADV_DONTNEED)


def split(first: torch.Tensor, *others: Any) -> Iterator[tuple[Any, ...]]:
    """The same chunk of each of these tensors, which have one shape. Other values are passed on as they are."""
    values = (first, *others)
    if first.numel() < LARGE:
        yield values
        for tensor in values if first.numel() >= SMALL else ():
            release(tensor)
        return
    flat = [_flat(value) for value in values]
    for start in range(0, first.numel(), CHUNK):
        yield tuple(_chunk(value, start) for value in flat)
        for value in flat:
            release(value)


def _flat(value: Any) -> Any:
    """An expanded tensor stays as it is, since flattening would copy it to its full size."""
    return value.reshape(-1) if isinstance(value, torch.Tensor) and 0 not in value.stride() else value


def _chunk(value: Any, start: int) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.dim() == 1:
        return value[start : start + CHUNK]
    return value.take(torch.arange(start, min(start + CHUNK, value.numel()), device=value.device))


def computed(function: Callable[..., torch.Tensor], first: torch.Tensor, *others: Any) -> torch.Tensor:
    """The result of an element-wise function, which is in a file if it is large."""
    if first.numel() < LARGE:
        return function(first, *others)
    return _stored((function(*chunk) for chunk in split(first, *others)), first.shape)


def largest(function: Callable[..., torch.Tensor], first: torch.Tensor, *others: Any) -> float:
    """The largest value of an element-wise function, or NaN if it gives one."""
    values = [float(function(*chunk).max()) for chunk in split(first, *others)]
    return math.nan if any(map(math.isnan, values)) else max(values)


def count(function: Callable[..., torch.Tensor], first: torch.Tensor, *others: Any) -> int:
    """At how many elements a function is true."""
    return sum(int(function(*chunk).count_nonzero()) for chunk in split(first, *others))


def places(function: Callable[..., torch.Tensor], first: torch.Tensor, *others: Any) -> torch.Tensor:
    """The flat indices of the elements at which a function is true."""
    found = [function(*chunk).reshape(-1).nonzero().flatten() for chunk in split(first, *others)]
    return found[0] if len(found) == 1 else torch.cat([each + CHUNK * n for n, each in enumerate(found)])


def in_file(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, in a file unless they are very few."""
    if _is_in_file(tensor) or tensor.numel() < SMALL:
        return tensor
    return copied_to_file(tensor)


def copied_to_file(tensor: torch.Tensor) -> torch.Tensor:
    return _stored([tensor], tensor.shape)
