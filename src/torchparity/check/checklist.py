"""What a check has to settle, and the one function that gives a status. This module does not import torch."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torchparity.check.outcome import Outcome
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.results.record import Cause, CauseKind, Stage, Status

_STRICT_ADVICE = "Give an input that reaches that part with Target(more_inputs=...), or turn strict off."
_MOST_REASONS = 4
NOT_CHECKED = "not checked"  # in a signature


@dataclass
class Checklist:
    """An item about which nothing concludes anything counts as not checked, so it can never pass."""

    items: list[str]
    strict: bool = False
    conclusions: list[Conclusion] = field(default_factory=list)

    def add(self, conclusions: Iterable[Conclusion]) -> None:
        self.conclusions += conclusions

    def having(self, finding: Finding) -> list[Conclusion]:
        found = [each for each in self.conclusions if each.finding == finding]
        if finding == Finding.NOT_CHECKED:
            concluded = {each.item for each in self.conclusions}
            forgotten = [item for item in self.items if item not in concluded]
            found += [Conclusion(item, finding, f"nothing in this check covered {item}") for item in forgotten]
        return found

    @property
    def left_out(self) -> list[str]:
        return list(dict.fromkeys(each.reason for each in self.having(Finding.LEFT_OUT)))

    def deciding(self) -> Conclusion | None:
        """The conclusion that keeps the check from passing, if one does."""
        for finding in (Finding.DIFFERS, Finding.RAISED, Finding.NOT_CHECKED, Finding.FELL_BACK):
            if found := self.having(finding):
                return found[0]
        if self.strict and self.left_out:
            reason = f"the check is strict, and {'; '.join(self.left_out[:_MOST_REASONS])}"
            first = self.having(Finding.LEFT_OUT)[0]
            return Conclusion(first.item, Finding.LEFT_OUT, reason, first.advice or _STRICT_ADVICE)
        return None

    def decide(self, stage: Stage = Stage.COMPARE) -> Outcome:
        deciding = self.deciding()
        if deciding is None:
            reasons = (each.reason for each in self.having(Finding.HELD) if each.reason)
            return Outcome(Status.PASS, stage, "; ".join(reasons))
        raised = (each.failure.cause for each in self.having(Finding.RAISED) if each.failure)
        errors = [text for cause in raised if cause for text in cause.errors]
        # What a file lacks is a part of any failure, so that a known one does not excuse it.
        lacking = [each for each in self.having(Finding.NOT_CHECKED) if each.differences]
        differences = {name: how for each in lacking for name, how in each.differences.items()}
        also = "".join(f". Also, {each.reason}" for each in lacking[:_MOST_REASONS] if each is not deciding)
        if deciding.failure:
            outcome = Outcome.of(deciding.failure)
            outcome.detail += also
            if cause := outcome.cause:
                update = {"other_errors": errors[1:], "differences": differences | dict(cause.differences)}
                outcome.cause = cause.model_copy(update=update)
            return outcome
        is_wrong = deciding.finding == Finding.DIFFERS
        for each in reversed(self.having(deciding.finding)):
            differences |= each.differences if is_wrong else {each.item: NOT_CHECKED}
        cause = Cause(
            kind=CauseKind.WRONG_OUTPUT if is_wrong else CauseKind.NOT_CHECKED,
            outputs=list(map(str, deciding.quantities)),
            differences=differences,
            other_errors=errors,
            advice=deciding.advice,
        )
        status = Status.FAIL_ACCURACY if is_wrong else Status.INCONCLUSIVE
        wrong = next(iter(deciding.quantities), None)
        return Outcome(status, stage, deciding.reason + also, cause, wrong=wrong, culprit=deciding.culprit)
