"""Making sure that a device is there, and that it computes in the precision asked for."""

import functools
import os
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchparity.common import private_api
from torchparity.common.errors import UsageError, unknown

_KINDS = ("cpu", "cuda", "xpu", "mps")
_DRIVER_FILES = {"cuda": "nvidiactl", "hip": "kfd", "xpu": "dri/renderD*"}  # by the attribute of torch.version


def check(name: str) -> dict[str, str | int]:
    """Refuse an absent device. Returns what the environment should record of it."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise unknown("device", name, _KINDS) from None
    facts: dict[str, str | int] = {
        "torch_build": f"{torch.__version__} {torch.version.git_version[:10]}",
        "tf32": "off",
        "deterministic_algorithms": "on" if torch.are_deterministic_algorithms_enabled() else "off",
    }
    if device.type == "cuda":
        facts["cublas_workspace"] = os.environ.get("CUBLAS_WORKSPACE_CONFIG", "default")
        facts["cudnn"] = (
            f"deterministic={torch.backends.cudnn.deterministic} benchmark={torch.backends.cudnn.benchmark}"
        )
    if device.type == "cpu":
        return facts
    module = getattr(torch, device.type, None)
    count = module.device_count() if module and hasattr(module, "is_available") and module.is_available() else 0
    if (device.index or 0) >= count:
        raise UsageError(
            f"device {name} is not available: torch {torch.__version__} sees {count} of kind {device.type}"
        )
    describe = getattr(module, "get_device_name", lambda index: device.type)
    return facts | {f"{device.type}:{device.index or 0}": describe(device.index or 0)}


def use(name: str) -> None:
    """Make an accelerator the current one, with TF32 off."""
    device = torch.device(name)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index or 0)
        true_float32()


def _float32_switches() -> list[Any]:
    """Each before those that inherit from it."""
    root: Any = torch.backends
    cudnn, mkldnn = root.cudnn, root.mkldnn
    return [root, cudnn, root.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]


def _set_float32(matmul: str, cudnn_tf32: bool, switches: list[tuple[Any, str]]) -> None:
    """Torch has an older and a newer set of switches, and raises an error where they disagree."""
    # Importing torch's test helpers, as the operator suite does, locks them. This private API unlocks them.
    with private_api.get("torch.backends:__allow_nonbracketed_mutation")():
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = cudnn_tf32
        for switch, value in switches:
            switch.fp32_precision = value


def true_float32() -> None:
    """Keep kernels from rounding float32 products to TF32 or bfloat16."""
    _set_float32("highest", False, [(each, "ieee") for each in _float32_switches() if each.fp32_precision != "none"])


def float32_switches() -> Callable[[], None]:
    """A function that sets them as they are now."""
    newer = [(switch, switch.fp32_precision) for switch in _float32_switches()]
    matmul, cudnn = "highest", True
    with suppress(RuntimeError):  # Only the newer switches were used, so the older stand at these defaults.
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn = torch.backends.cudnn.allow_tf32
    return functools.partial(_set_float32, matmul, cudnn, newer)


@contextmanager
def empty_as_nan() -> Iterator[None]:
    """In its deterministic mode torch fills new memory with NaN, or with the largest integer, also for extensions."""
    was_on, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    switch = private_api.get("torch._C:_set_deterministic_algorithms")  # The public one changes inductor's code too.
    switch(True, warn_only=warns or not was_on)
    try:
        yield
    finally:
        switch(was_on, warn_only=warns)


@contextmanager
def settings_restored() -> Iterator[None]:
    """Put back what a verdict changes in its process: the switches of float32, and the random generators."""
    restore_switches = float32_switches()
    in_use = torch.cuda.is_initialized() or torch.xpu.is_initialized()  # Reading a GPU's generator would start it.
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.accelerator.device_count() if in_use else 0)):
            yield
    finally:
        restore_switches()
        random.setstate(python)
        np.random.set_state(numpy)


@functools.cache
def has_accelerators() -> bool:
    """Whether running torch code here might start a GPU driver, which no forked worker could then use.

    This asks the file system, because counting the GPUs starts the driver under MIG and on XPU.
    """
    builds = {kind for kind in _DRIVER_FILES if getattr(torch.version, kind, None)}
    return drivers_present(builds, Path("/dev"))


def drivers_present(builds: Iterable[str], folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for kind in builds for pattern in (_DRIVER_FILES[kind], "dxg"))  # dxg: WSL


def has_float64(device: torch.device) -> bool:
    return device.type != "mps" and (device.type != "xpu" or torch.xpu.get_device_properties(device).has_fp64)


def seed(number: int) -> None:
    """Seed every generator that a model may draw from."""
    random.seed(number)
    np.random.seed(number % 2**32)
    if has_accelerators() or torch.mps.is_available():
        torch.manual_seed(number)
    else:  # The above queues a call for each kind of GPU, which takes longer than a small model.
        torch.default_generator.manual_seed(number)


class RandomState(NamedTuple):
    """Equal before and after a call that draws no random numbers."""

    cpu: bytes
    accelerator: bytes
    python: int  # of Python's own generator and NumPy's


def torch_random_state(device: torch.device) -> tuple[bytes, bytes]:
    on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return torch.get_rng_state().numpy().tobytes(), b"" if on_device is None else on_device.numpy().tobytes()


def random_state(device: torch.device) -> RandomState:
    numpy: Any = np.random.get_state()
    return RandomState(*torch_random_state(device), hash((random.getstate(), numpy[1].tobytes(), *numpy[2:])))


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
