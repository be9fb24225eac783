"""How one check ended. This module does not import torch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from torchparity.calls.emulation import Activation
from torchparity.calls.quantity import Quantity
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Accuracy, Case, Cause, CauseKind, Compilation, Result, Stage, Status

if TYPE_CHECKING:
    from torchparity.backends.protocol import Prepared
    from torchparity.comparisons.base import Loop

_BEFORE_THE_BACK_END = (Stage.PLAN, Stage.LOAD, Stage.EAGER, Stage.REFERENCE)
_SYMPTOMS = {Status.FAIL_ACCURACY: "wrong", Status.CRASH: "crash", Status.TIMEOUT: "hang", Status.FAIL_TO_RUN: "error"}


@dataclass
class Outcome:
    status: Status
    stage: Stage
    detail: str = ""
    cause: Cause | None = None
    accuracy: Accuracy | None = None
    compilation: Compilation | None = None
    # These are not stored.
    wrong: Quantity | None = None  # the first quantity that differs
    culprit: Activation | None = None  # the node whose rounding to half precision is the cause
    reached: Mapping[str, Collection[str]] = field(default_factory=dict)  # as in `Prepared`
    error: BaseException | None = None
    prepared: "Prepared | None" = None
    loop: "Callable[[], Loop] | None" = None  # for judging the answers of calls that are timed
    variant: int = 0  # of the back end: the last one that was checked
    # Where it failed, if the caller has followed the check as `explain` does. They are known after a crash too.
    input: str | None = None
    saved_input: str | None = None  # its file, if it was generated
    backward: bool = False
    raised_at: tuple[str, int] | None = None  # the innermost line of the model in the traceback

    @classmethod
    def of(cls, failure: CaseFailed) -> "Outcome":
        return cls(failure.status, failure.stage, failure.detail, failure.cause, error=failure.__cause__)

    def detached(self) -> "Outcome":
        """Without what holds on to the model, so that it can be kept, or sent to another process."""
        return replace(self, error=None, prepared=None, loop=None)

    @property
    def is_fault(self) -> bool:
        """Whether the back end is to blame, and not the model, the machine, or a part too small to hold an operator."""
        if self.cause and self.cause.kind in (CauseKind.NO_GRAPH, CauseKind.MACHINE):
            return False
        return self.status in _SYMPTOMS and self.stage not in _BEFORE_THE_BACK_END

    @property
    def symptom(self) -> str | None:
        """For a fault: ``wrong``, ``crash``, ``hang`` or ``error``."""
        return _SYMPTOMS[self.status] if self.is_fault else None

    @property
    def is_right(self) -> bool:
        """A part whose output is constant is inconclusive as a model, but it was compared and showed no fault."""
        return self.status in (Status.PASS, Status.INCONCLUSIVE) and self.stage == Stage.COMPARE

    def is_like(self, other: "Outcome") -> bool:
        """The same kind of fault. A part may also raise an error merely for having been taken out of its model."""
        if not self.is_fault or self.status != other.status:
            return False
        if self.status == Status.FAIL_TO_RUN and self.cause and other.cause:
            return self.cause.gist == other.cause.gist
        return True

    @property
    def is_worth_timing(self) -> bool:
        """The speed of a lossy model matters even if it misses a requirement, since the user weighs the two."""
        metrics = self.accuracy.quality.metrics if self.accuracy and self.accuracy.quality else []
        is_measured = any(metric.requirements for metric in metrics) and self.stage == Stage.COMPARE and not self.wrong
        return self.status == Status.PASS or is_measured

    def result(self, case: Case, **more: object) -> Result:
        recorded = {"cause": self.cause, "accuracy": self.accuracy, "compilation": self.compilation}
        return case.result(self.status, self.stage, self.detail, **recorded, **more)
