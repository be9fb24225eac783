"""How one check ended. This module does not import torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchparity.calls.quantity import Quantity
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Accuracy, Case, Cause, Compilation, Result, Stage, Status

if TYPE_CHECKING:
    from torchparity.backends.protocol import Prepared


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
    error: BaseException | None = None
    prepared: "Prepared | None" = None

    @classmethod
    def of(cls, failure: CaseFailed) -> "Outcome":
        return cls(failure.status, failure.stage, failure.detail, failure.cause, error=failure.__cause__)

    @property
    def is_worth_timing(self) -> bool:
        """The speed of a lossy model matters even if it misses a requirement, since the user weighs the two."""
        metrics = self.accuracy.quality.metrics if self.accuracy and self.accuracy.quality else []
        is_measured = any(metric.requirements for metric in metrics) and self.stage == Stage.COMPARE and not self.wrong
        return self.status == Status.PASS or is_measured

    def result(self, case: Case, **more: object) -> Result:
        recorded = {"cause": self.cause, "accuracy": self.accuracy, "compilation": self.compilation}
        return case.result(self.status, self.stage, self.detail, **recorded, **more)
