"""What is in force while a candidate's code runs, and only then."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from torchparity.backends.candidate.tuning import Tuning
from torchparity.hardware import devices

NOT_TIMED = "the speed of Triton's interpreter says nothing about a GPU's, so it is not timed"


class Surroundings:
    def __init__(self, device: torch.device) -> None:
        has_triton = importlib.util.find_spec("triton") is not None
        self._interprets, self._compiles = has_triton and device.type == "cpu", has_triton and device.type == "cuda"
        self._own_switches: Callable[[], None] = devices.true_float32
        self.notes: dict[str, None] = {}  # There are some only if a Triton kernel was interpreted.
        self.tuning = Tuning(is_on_gpu=self._compiles)

    def why_not_timed(self) -> str:
        return NOT_TIMED if self.notes else ""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A candidate that turns TF32 on is checked with it, and the model without."""
        restore = devices.float32_switches()
        self._own_switches()
        try:
            with ExitStack() as stack:
                if self._interprets:
                    from torchparity.backends.candidate import interpreter

                    interpreter.switch_on(stack, self.notes)
                if (self._interprets or self._compiles) and not self.tuning.leaves_the_choice:
                    self._take_turns(stack)
                yield
        finally:
            self._own_switches = devices.float32_switches()
            restore()

    @contextmanager
    def guards(self) -> Iterator[None]:
        """What else is in force in the calls that are not timed."""
        with devices.empty_as_nan(), ExitStack() as stack:
            if self._compiles:
                from torchparity.backends.candidate import kernel_memory

                kernel_memory.add_margins(stack)
            if self.tuning.leaves_the_choice:  # This turn only learns which configs there are.
                self._take_turns(stack)
            yield

    def _take_turns(self, stack: ExitStack) -> None:
        from torchparity.backends.candidate import autotuner

        autotuner.take_turns(stack, self.tuning)
