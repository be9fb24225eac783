"""True half precision on a CPU: how the harness switches a back end to it, and what it learns. It imports no torch.

ONNX Runtime's CPU provider computes most float16 operators in float32, and so hides what a GPU would do.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

FLOAT16_MAX = 65504.0
HARM = 0.05  # Rounding does harm once it moves an output by this share of its largest value.


class Mode(Enum):
    OFF = auto()  # The provider runs the graph as it is.
    ROUNDED = auto()  # Every value is rounded to its declared type, between operators.
    UNROUNDED = auto()  # The same graph and weights, wholly in float32.
    LOCATING = auto()  # As ROUNDED, and each run is compared with an unrounded one.


@dataclass(frozen=True)
class Activation:
    """The result of one node."""

    node: str
    operator: str
    module: str  # as the graph names it, or empty
    dtype: str
    value: float = 0.0  # its largest magnitude, before rounding
    is_sum: bool = False  # It is the sum inside a mean, and not the node's result.

    @property
    def overflows(self) -> bool:
        return self.dtype == "float16" and FLOAT16_MAX < self.value < float("inf")


@dataclass
class Emulation:
    """All graphs of one back end share it."""

    types: set[str] = field(default_factory=set)  # the half-precision types in those graphs
    is_hidden: bool = False  # The provider computes them in float32.
    mode: Mode = Mode.OFF
    listener: Callable[..., None] | None = None  # gets the graph, feeds, results and peaks of each unrounded run
    # Since the mode was last set:
    largest: Activation | None = None  # in float16
    largest_sum: Activation | None = None  # inside a mean in float16, which some devices add up in that type too
    loss: float = 0.0  # of the run to which rounding did the most harm, as a share of an output's largest value
    locate: Callable[[], Activation] | None = None  # finds the first node whose rounding does that harm

    @contextmanager
    def running(self, mode: Mode) -> Iterator[None]:
        before, self.mode = self.mode, mode
        self.largest, self.largest_sum, self.loss, self.locate = None, None, 0.0, None
        try:
            yield
        finally:
            self.mode = before
