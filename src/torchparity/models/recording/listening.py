"""Seeing each call of one module while a program runs, and leaving the module as the program would have."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

# It is entered with the arguments of a call, and left when that call ends.
Listener = Callable[[tuple[Any, ...], dict[str, Any]], AbstractContextManager[None]]
_ABSENT = object()


@contextmanager
def listening(module: torch.nn.Module, listener: Listener) -> Iterator[None]:
    """A hook would miss a direct call of ``forward``, and would stay on any copy that the program makes of the module.

    So the methods of its class are wrapped. The listener sees the outermost call, before any hook has changed it.
    """
    inside, finished, wrapped = threading.local(), threading.Event(), set[type]()

    def heard(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if finished.is_set() or getattr(inside, "is_calling", False):
            return call(*args, **kwargs)
        inside.is_calling = True
        try:
            with listener(args, kwargs):
                return call(*args, **kwargs)
        finally:
            inside.is_calling = False
            wrap()  # A lazy layer gets another class in its first call.

    def method(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)  # Libraries read the signature of `forward` to decide which arguments to pass.
        def wrapper(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self is not module:
                return original(self, *args, **kwargs)
            return heard(functools.partial(original, self), args, kwargs)

        return wrapper

    def wrap() -> None:
        kind, forward = type(module), module.forward
        if kind in wrapped or finished.is_set():
            return
        wrapped.add(kind)
        stack.enter_context(_replaced(kind, "__call__", method(kind.__call__)))
        if inspect.isfunction(inspect.getattr_static(kind, "forward")) and "forward" not in vars(module):
            stack.enter_context(_replaced(kind, "forward", method(kind.forward)))
        else:  # It is scripted, or a library has given it a `forward` of its own.
            own = functools.update_wrapper(lambda *args, **kwargs: heard(forward, args, kwargs), forward)
            stack.enter_context(_replaced(module, "forward", own))

    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code would never call the module.
        wrap()
        try:
            yield
        finally:
            finished.set()  # The program may have kept a wrapper.


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        is_still_ours = vars(owner).get(name) is value
        if is_still_ours and before is _ABSENT:
            delattr(owner, name)
        elif is_still_ours:
            setattr(owner, name, before)


def leave_inference_mode(module: torch.nn.Module) -> None:
    """What the module has cached under ``inference_mode`` could otherwise be neither written to nor trained with."""
    for layer in module.modules():
        for name, value in (vars(layer) | dict(layer.named_buffers(recurse=False))).items():
            if type(value) is torch.Tensor and value.is_inference():
                with torch.inference_mode(False):
                    setattr(layer, name, value.clone())
