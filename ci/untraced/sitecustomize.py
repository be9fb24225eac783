"""Switches the tracer of coverage.py off inside code that is not reported on.

Before Python 3.12 a tracer slows all code down by half, whichever files it records. Most of a test's time goes into
importing libraries and into torch's compilers, which call next to nothing of torchparity or of torch.onnx.
Much of the rest goes into repeating the same lines for hundreds of inputs, so only some of those calls are traced.
Sessions that measure coverage put this folder on PYTHONPATH, so each of their processes runs this file as it starts.
"""

import functools
import os
import sys
import threading
from collections import Counter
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
# In the tests of torchparity itself, these are traced so many times in each test, and then once in a while.
REPEATED = {
    "torchparity.check.pipeline": {"_judge": 4},
    "torchparity.calls.observe": {"observe": 8},
    "torchparity.calls.state": {"Snapshot.__init__": 8, "Snapshot.restore": 8},
    "torchparity.comparisons.distribution": {"_one_draw": 8},
    "torchparity.comparisons.sensitivity": {"Sensitivity.looks_right": 8},
    "torchparity.probes.values.derived": {"redrawn": 8},
}
# The process that runs these is killed afterwards, so it has no other time to save its coverage.
LAST = {"torchparity.workflows.explain.worker": ["_locate", "_work_around"]}
_ONCE_IN = 16
_calls: Counter[tuple[object, ...]] = Counter()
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


def _is_due(function: Callable[..., Any], args: tuple[Any, ...], first: int) -> bool:
    """Calls with other types of arguments, such as another monitor, are counted apart."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    if not test.startswith(("tests/unit/", "tests/e2e/")):
        return True
    key = (test, function, *(type(each).__name__ for each in args))
    _calls[key] += 1
    return _calls[key] <= first or _calls[key] % _ONCE_IN == 0


def _seldom_traced(function: Callable[..., Any], first: int) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if sys.gettrace() is None or _is_due(function, args, first):
            return function(*args, **kwargs)
        return _call(function, False, *args, **kwargs)

    return call


def _saving(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        import coverage

        try:
            return function(*args, **kwargs)
        finally:
            if measuring := coverage.Coverage.current():
                measuring.save()

    return call


def _wrap(module: ModuleType, name: str, wrapper: Callable[..., Any], *settings: object) -> None:
    holder, _, attribute = name.rpartition(".")
    owner = getattr(module, holder, None) if holder else module
    if hasattr(owner, attribute):  # If it has moved, the tests are only slower.
        setattr(owner, attribute, wrapper(getattr(owner, attribute), *settings))


_execute = SourceFileLoader.exec_module


def _exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
    _call(_execute, f"{module.__name__}.".startswith(REPORTED), loader, module)
    for name in UNTRACED.get(module.__name__, ()):
        _wrap(module, name, _untraced)
    for name, first in REPEATED.get(module.__name__, {}).items():
        _wrap(module, name, _seldom_traced, first)
    for name in LAST.get(module.__name__, ()):
        _wrap(module, name, _saving)


if sys.version_info < (3, 12):
    SourceFileLoader.exec_module = _exec_module  # type: ignore[method-assign, assignment]
