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
        self._interprets = device.type == "cpu" and importlib.util.find_spec("triton") is not None
        self._own_switches: Callable[[], None] = devices.true_float32
        self.notes: dict[str, None] = {}  # There are some only if a Triton kernel has run.
        self.tuning = Tuning()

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

                    interpreter.switch_on(stack, self.notes, self.tuning)
                yield
        finally:
            self._own_switches = devices.float32_switches()
            restore()
