"""What this machine, or the container on it, offers."""

import math
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from torchparity import __version__
from torchparity.common.errors import UsageError
from torchparity.hardware.processor import cpu_features, cpu_name
from torchparity.results.plan import Environment

_PACKAGES = (
    "torch", "torchvision", "triton", "triton-xpu", "pytorch-triton-xpu", "onnx", "onnxruntime",
    "onnxruntime-gpu", "onnxruntime-openvino", "onnxscript", "onnx-ir", "transformers", "timm", "accelerate",
    "datasets", "numpy", "openvino", "executorch", "torchao",
)  # fmt: skip
CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in either version of the hierarchy."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / level for level in (group, *group.parents))


def refuse_unsupported(system: str = sys.platform) -> None:
    if system == "win32":
        raise UsageError("cases run in forked workers, which Windows does not have. Use WSL, or a Linux container")
    if system != "linux":
        print(
            f"torchparity is tested only on Linux. On {system} peak memory is not measured, and a forked worker may "
            "crash; if one does, use a Linux container, or assert_parity, which does not fork.",
            file=sys.stderr,
        )


def cores() -> int:
    """The physical cores that this process may keep busy."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [allowed, psutil.cpu_count(logical=False) or allowed]
    for group in _cgroups("cpu"):
        quota = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        if len(parts := quota.split()) == 2 and parts[0].isdigit():
            limits.append(math.ceil(int(parts[0]) / int(parts[1])))
    return max(1, min(limits))


def free_memory() -> int:
    """Bytes that can still be allocated without swapping or an out-of-memory kill."""
    free = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        limit = (_read(group / "memory.max") or _read(group / "memory.limit_in_bytes")).strip()
        used = (_read(group / "memory.current") or _read(group / "memory.usage_in_bytes")).strip()
        if limit.isdigit() and used.isdigit() and int(limit) < 2**60:
            stat = _counters(group / "memory.stat")
            cache = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("inactive_file", "active_file"))
            free.append(int(limit) - int(used) + cache)
    return max(0, min(free))


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it started."""
    return _counters(Path("/proc/vmstat")).get("oom_kill", 0)


def _counters(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value in (line.split()[:2] for line in _read(path).splitlines())}


def environment(threads: int, seed: int = 0, **more: str | int) -> Environment:
    packages = {"python": platform.python_version(), "torchparity": __version__}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    more = {"cpu_features": " ".join(cpu_features()) or "basic"} | more
    return Environment(
        packages=packages,
        machine={"platform": f"{platform.system()} {platform.machine()}", "cpu": cpu_name(), "threads": threads} | more,
        seed=seed,
        started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    )
