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
    return_freed()  # What the allocator keeps would hide the rise.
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


def free_on_device(device: torch.device) -> int | None:
    """The bytes that an accelerator has free. None where it cannot tell, as an integrated Intel GPU."""
    module = getattr(torch, device.type)
    if not hasattr(module, "mem_get_info"):
        return None
    try:
        return int(module.mem_get_info(device)[0])
    except RuntimeError:
        return None


def _device_growth(call: Callable[[], object], device: torch.device) -> int | None:
    if free_on_device(device) is None:
        return None
    module = getattr(torch, device.type)
    module.empty_cache()
    module.reset_peak_memory_stats(device)
    allocated, reserved = module.memory_allocated(device), module.memory_reserved(device)
    free = module.mem_get_info(device)[0]
    call()
    return device_growth(
        module.max_memory_allocated(device) - allocated,
        module.memory_reserved(device) - reserved,
        free - module.mem_get_info(device)[0],
    )


def device_growth(torch_peak: int, torch_reserved: int, taken_from_driver: int) -> int:
    """Torch's own peak, plus another runtime's arena: what the driver has given out that torch did not reserve.

    Example:
        >>> device_growth(torch_peak=10, torch_reserved=20, taken_from_driver=520)
        510
    """
    return torch_peak + max(0, taken_from_driver - torch_reserved)


def return_freed() -> None:
    """Give the system the memory that has been freed. glibc keeps what lies between blocks that are still in use."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
