"""How much memory one call takes."""

import ctypes
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch


def tensor_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """The size of their storage, counting shared storage once."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def peak_growth(call: Callable[[], object], device: torch.device) -> int | None:
    """How far memory rises during a call, or None where the system cannot tell.

    On the CPU this is the resident size of the process, so that runtimes other than torch count too.
    """
    if device.type != "cpu":
        return _device_growth(call, device)
    if sys.platform != "linux":
        return None
    with suppress(AttributeError):  # Freed memory that the allocator keeps would hide the rise.
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    before = _status_bytes("VmRSS")
    call()
    return max(0, _status_bytes("VmHWM") - before)


def _status_bytes(key: str) -> int:
    match = re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 if match else 0


def _device_growth(call: Callable[[], object], device: torch.device) -> int | None:
    module = getattr(torch, device.type)
    if not hasattr(module, "mem_get_info"):
        return None
    module.empty_cache()
    module.reset_peak_memory_stats(device)
    before, free = module.memory_allocated(device), module.mem_get_info(device)[0]
    call()
    # Another runtime's arena shows only in what the driver has left.
    return int(module.max_memory_allocated(device) - before or max(0, free - module.mem_get_info(device)[0]))
