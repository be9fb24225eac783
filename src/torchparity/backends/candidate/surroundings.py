"""What is in force while a candidate's code runs, and only then."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from torchparity.hardware import devices

INTERPRETED = "its Triton kernels ran in Triton's interpreter, on the CPU"
NOT_TIMED = "the speed of Triton's interpreter says nothing about a GPU's, so it is not timed"
_FIRST_CONFIG = "the interpreter cannot autotune, so only the first config of each Triton kernel was checked"


class Surroundings:
    def __init__(self, device: torch.device) -> None:
        self._interprets = device.type == "cpu" and importlib.util.find_spec("triton") is not None
        self._own_switches: Callable[[], None] = devices.true_float32
        self.notes: dict[str, None] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A candidate that turns TF32 on is checked with it, and the model without."""
        restore = devices.float32_switches()
        self._own_switches()
        try:
            with ExitStack() as stack:
                if self._interprets:
                    self._interpret_triton(stack)
                yield
        finally:
            self._own_switches = devices.float32_switches()
            restore()

    def _interpret_triton(self, stack: ExitStack) -> None:
        """``TRITON_INTERPRET`` would come too late for the kernels that are defined already, such as ``tl.sum``."""
        from triton import knobs
        from triton.runtime import Autotuner, JITFunction
        from triton.runtime.interpreter import InterpretedFunction

        interpret = InterpretedFunction.run

        def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            self.notes[INTERPRETED] = None
            return interpret(InterpretedFunction(kernel.fn), *args, **kwargs)

        def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            return InterpretedFunction(kernel.fn)(*args, **kwargs)

        def equal_times(*args: Any, **kwargs: Any) -> list[float]:
            self.notes[_FIRST_CONFIG] = None
            return [1.0]

        stack.enter_context(knobs.runtime.scope())
        knobs.runtime.interpret = True
        stack.enter_context(mock.patch.multiple(JITFunction, run=launch, __call__=call))
        stack.enter_context(mock.patch.object(InterpretedFunction, "run", launch))
        stack.enter_context(mock.patch.object(Autotuner, "_bench", equal_times))
