"""What is in force while a candidate's code runs, and only then."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from torchparity.hardware import devices

NOT_TIMED = "the speed of Triton's interpreter says nothing about a GPU's, so it is not timed"
_MOST_CONFIGS = 8


class Tuning:
    """Which config the autotuned kernels use: each its first one in turn 0, its second in turn 1, and so on."""

    def __init__(self) -> None:
        self._turn = 0
        self._names: dict[int, dict[str, str]] = {}  # by turn and kernel
        self.unchecked: dict[str, str] = {}

    def choose(self, turn: int) -> None:
        self._turn = turn

    def in_order(self, kernel: str, configs: list[str]) -> list[str]:
        """A kernel's configs, from the one whose turn it is."""
        for turn, config in enumerate(configs[:_MOST_CONFIGS]):
            self._names.setdefault(turn, {}).setdefault(kernel, f"{config} in {kernel}")
        if len(configs) > _MOST_CONFIGS:
            reason = f"only the first {_MOST_CONFIGS} of the {len(configs)} configs of {kernel} were checked"
            self.unchecked[reason] = "Check the kernel with its other configs too."
        start = self._turn % len(configs)
        return configs[start:] + configs[:start]

    def later_turns(self) -> list[str]:
        return [f"with {' and '.join(names.values())}" for turn, names in self._names.items() if turn]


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
