"""Whether an output shares memory where it does in eager. If not, a later write to it acts differently."""

from collections.abc import Iterable

from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind
from torchparity.calls.trial import Trial
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.conclusion import Conclusion
from torchparity.comparisons.mismatches import Mismatches, differs


class Memory(Comparison):
    def __init__(self, sides: Sides) -> None:
        super().__init__(sides)
        self._mismatches = Mismatches(sides)

    def add(self, trial: Trial, got: Observation) -> None:
        if Kind.ALIAS not in self.sides.effects:
            return
        found, eager = {}, trial.eager.aliases
        for name in eager | got.aliases:
            if eager.get(name) != got.aliases.get(name):
                theirs, ours = _whose(got.aliases.get(name)), _whose(eager.get(name))
                found[name] = differs(f"is {theirs}, but {ours} in eager, so a later write acts differently", "alias")
        self._mismatches.add(trial, found)

    def conclusions(self) -> Iterable[Conclusion]:
        return self._mismatches.conclusions()


def _whose(owner: str | None) -> str:
    return f"that of {owner}" if owner else "its own"
