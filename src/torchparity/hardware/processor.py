"""What this machine's processor is and can do."""

import platform
from contextlib import suppress
from pathlib import Path

# The instructions that decide which kernels run, and so how they round or saturate
_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_tile", "asimddp", "i8mm", "sve")


def _fact(*keys: str) -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(keys)), "")
    return ""


def cpu_name() -> str:
    return _fact("model name") or platform.processor() or platform.machine()


def cpu_features() -> list[str]:
    present = _fact("flags", "Features").split()
    return [name for name in _FEATURES if name in present]


def is_x86() -> bool:
    return platform.machine() in ("x86_64", "AMD64")


def can_saturate_int8() -> bool:
    """Without VNNI, x86 adds pairs of int8 products in 16 bits."""
    return is_x86() and not any("vnni" in feature for feature in cpu_features())
