"""What a comparison or a probe says about one item of the checklist. This module does not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from torchparity.calls.emulation import Activation
from torchparity.calls.quantity import Quantity
from torchparity.results.failure import CaseFailed

if TYPE_CHECKING:
    from torchparity.calls.trial import Trial

DATA, GRADIENTS, BACK_END = "the data", "the gradients", "the back end"
INNER_SUMS = "the sums inside operators"


def axis_item(name: str) -> str:
    return f"the axis {name}"


def requirement_item(text: str) -> str:
    return f"the requirement {text}"


class Finding(Enum):
    """The first of these that a check has decides its status."""

    DIFFERS = auto()  # A wrong answer is worse than an error.
    RAISED = auto()
    NOT_CHECKED = auto()
    FELL_BACK = auto()  # The answers were eager's own.
    LEFT_OUT = auto()  # Not checked, but not asked for or too costly. It is listed, and fails only a strict check.
    HELD = auto()


@dataclass(frozen=True)
class Conclusion:
    item: str  # An output is named by its path.
    finding: Finding
    reason: str = ""
    advice: str | None = None  # what to do about it; None leaves that to the report's general advice
    differences: Mapping[str, str] = field(default_factory=dict)  # for the signature: what differs, and how
    trial: "Trial | None" = None  # the input that shows it
    quantities: Sequence[Quantity] = ()  # those that differ on that input
    deviation: str = ""  # how the first of them differs, in the words that follow its name
    place: tuple[int, ...] = ()  # of its worst element
    culprit: Activation | None = None  # the node whose rounding to half precision is the cause
    failure: CaseFailed | None = None

    @classmethod
    def of(cls, failure: CaseFailed, trial: "Trial | None" = None, finding: Finding = Finding.RAISED) -> "Conclusion":
        if trial and trial.proposal.is_generated and failure.cause:
            failure.cause = failure.cause.model_copy(update={"on_generated_input": True})
        return cls(BACK_END, finding, failure.detail, trial=trial, failure=failure)
