"""ONNX Runtime comes in several builds, which all install the same files and so overwrite each other."""

import importlib.util
import shlex
import sys
from importlib import metadata

from torchparity.common.errors import UsageError

PLAIN = "onnxruntime"
BUILDS = (
    PLAIN,
    *(f"{PLAIN}-{kind}" for kind in ("gpu", "openvino", "rocm", "migraphx", "directml", "qnn", "training")),
)


def installed() -> dict[str, str]:
    """The version of each build that pip believes to be there."""
    return {name: each.version for name in BUILDS for each in metadata.distributions(name=name)}


def repair(builds: dict[str, str]) -> str:
    """Uninstalling one build deletes the other's files too, so all must go before one is installed again."""
    wanted = next((name for name in builds if name != PLAIN), PLAIN)
    pip = f"{shlex.quote(sys.executable)} -m pip"
    return f"{pip} uninstall -y {' '.join(builds)} && {pip} install {wanted}=={builds[wanted]}"


def refuse_overlap() -> None:
    builds = installed()
    if len(builds) > 1:
        problem = f"{' and '.join(builds)} are both installed, and one has overwritten the other's files"
    elif builds and not getattr(importlib.util.find_spec(PLAIN), "origin", None):
        problem = f"the files of {next(iter(builds))} are gone, as happens when another build of it is uninstalled"
    else:
        return
    raise UsageError(f"{problem}. Repair it with: {repair(builds)}")
