"""Switches the tracer of coverage.py off inside code that is not reported on.

Before Python 3.12 a tracer slows all code down by half, whichever files it records. Most of a test's time goes into
importing libraries and into torch's compilers, which call next to nothing of torchparity or of torch.onnx.
Sessions that measure coverage put this folder on PYTHONPATH, so each of their processes runs this file as it starts.
"""

import functools
import sys
import threading
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

REPORTED = ("torchparity.", "torch.onnx.")
# By module, the functions that are run without the tracer
UNTRACED = {
    "torch.export._trace": ["_export"],
    "torch.export.exported_program": ["_decompose_exported_program", "_split_decomp_table_to_cia_and_python_decomp"],
    "torch._export.utils": ["_collect_all_valid_cia_ops"],
    "torch._dynamo.convert_frame": ["_compile"],
    "torch._inductor.compile_fx": ["_compile_fx_inner"],
    "onnxscript.optimizer._optimizer": ["optimize_ir"],
    "onnxscript._framework_apis.torch_2_5": ["get_torchlib_ops"],
}
_thread = threading.local()  # Its `tracer` is the one that was last switched off.


def _call(function: Callable[..., Any], traced: bool, /, *args: Any, **kwargs: Any) -> Any:
    """The tracer is switched in one frame, so that it sees a return for each call that it saw."""
    before = sys.gettrace()
    if (before is not None) == traced:
        return function(*args, **kwargs)
    _thread.tracer = before or getattr(_thread, "tracer", None)
    sys.settrace(_thread.tracer if traced else None)
    try:
        return function(*args, **kwargs)
    finally:
        sys.settrace(before)


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *args, **kwargs: _call(function, False, *args, **kwargs))


_execute = SourceFileLoader.exec_module


def _exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
    _call(_execute, f"{module.__name__}.".startswith(REPORTED), loader, module)
    for name in UNTRACED.get(module.__name__, ()):
        if hasattr(module, name):  # If it has moved, the tests are only slower.
            setattr(module, name, _untraced(getattr(module, name)))


if sys.version_info < (3, 12):
    SourceFileLoader.exec_module = _exec_module  # type: ignore[method-assign, assignment]
