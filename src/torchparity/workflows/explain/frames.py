"""Telling the lines of a model from those of the machinery that runs it."""

import functools
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

from torchparity.backends.registry import BACKENDS

Line = tuple[str, int]

_TORCH = Path(torch.__file__).parent
# A back end that has a package of its own is named after it.
_MACHINERY = {*BACKENDS, "onnx", "onnxruntime", "onnxscript", "onnx_ir", "sympy", "numpy", "typing_extensions.py"}


def installed_package(file: str) -> str | None:
    """The top-level name of the installed package that holds a file, if one does."""
    path = Path(file)
    return next((each.name for each in (path, *path.parents) if _holds_packages(each.parent)), None)


@functools.cache
def _holds_packages(folder: Path) -> bool:
    """Also one that ``pip install --target`` has filled."""
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


@functools.cache
def is_models(file: str) -> bool:
    """Whether a file is the user's, or a model library's."""
    path = Path(file)
    if path.suffix != ".py" or path.is_relative_to(_TORCH) or path.is_relative_to(Path(__file__).parents[2]):
        return False
    if package := installed_package(file):
        return package not in _MACHINERY
    return not path.is_relative_to(sysconfig.get_paths()["stdlib"])


def innermost(lines: Iterable[Line]) -> Line | None:
    """Of a stack that is listed from the inside out, the model's first line, or else that of a layer of torch."""
    stack = list(lines)
    layers = (line for line in stack if Path(line[0]).parent == _TORCH / "nn" / "modules")
    return next((line for line in stack if is_models(line[0])), None) or next(layers, None)


def raised_at(error: BaseException | None) -> Line | None:
    """The model's line that was running, or being traced, when an error was raised."""
    found, seen = None, set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # Dynamo does not run the model's frames, and keeps those that it was reading in `real_stack`.
        for frame in [*traceback.extract_tb(error.__traceback__), *(getattr(error, "real_stack", None) or ())]:
            if is_models(frame.filename) and frame.lineno:
                found = (frame.filename, frame.lineno)
        error = error.__cause__
    return found
