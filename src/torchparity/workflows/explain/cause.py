"""What is known of a fault once it is located, which is where the search for a workaround starts."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from torchparity.backends.base import BaseBackend
from torchparity.backends.diagnosis import Optimization
from torchparity.backends.workaround import Change
from torchparity.check.outcome import Outcome
from torchparity.workflows.explain.parts import Part
from torchparity.workflows.explain.scripts.program import Program
from torchparity.workflows.explain.tape import Step


class Recorder(Protocol):
    """Adds to ``explain.json``."""

    def __call__(self, note: str = "", **findings: Any) -> None: ...


@dataclass
class Failing:
    """A part that shows the fault, and that can be written as a script."""

    program: Program
    part: Part
    fault: Outcome
    layer: str = ""  # the path of the model's own module within the program
    is_whole_model: bool = False


@dataclass
class WrittenDraft:
    folder: Path
    fault: Outcome
    needs: list[str]
    note: str


@dataclass
class Cause:
    root: Part  # the model, with the inputs that matter
    whole: Outcome
    modules: dict[str, nn.Module]
    module: str  # the path of the blamed one
    part: Part  # the smallest that fails
    fault: Outcome  # of that part
    steps: list[Step] = field(default_factory=list)  # the blamed operators
    others: list[Step] = field(default_factory=list)  # where none is blamed, all that the module calls
    encoders: list[str] = field(default_factory=list)  # those whose fast path in eager is what the back end lacks
    optimization: Optimization | None = None
    is_frozen: bool = False  # The export has kept a decision or a size of the example.
    is_of_the_example: bool = False  # Another example alone cures it, so it is no fault of an operator.
    scripted: list[Failing] = field(default_factory=list)  # in the order in which to try them as a reproducer


@dataclass
class Passed:
    """A workaround with which the whole model has passed."""

    change: Change
    backend: BaseBackend  # with the change loaded
    is_local: bool  # It changes the blamed module alone.
