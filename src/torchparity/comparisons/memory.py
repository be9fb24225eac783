"""Whether an output shares memory where it does in eager, and whether it outlasts the next call."""

from collections.abc import Iterable

from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind
from torchparity.calls.trial import TWO_CALLS, Proposal, Trial
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.conclusion import Conclusion
from torchparity.comparisons.mismatches import Mismatches, differs

_LATER_WRITE = "so a later write acts differently"


class Memory(Comparison):
    def __init__(self, sides: Sides) -> None:
        super().__init__(sides)
        self._mismatches = Mismatches(sides)

    def wants(self, proposal: Proposal, is_thorough: bool) -> bool:
        return proposal.name == TWO_CALLS

    def add(self, trial: Trial, got: Observation) -> None:
        """No back end may share more than eager does. Only one that stands in for the module must share as much."""
        keeps_aliases = Kind.ALIAS in self.sides.effects
        if not (keeps_aliases or got.overlaps or got.overwritten):
            return
        found, eager = {}, trial.eager
        for name in sorted(got.overwritten - eager.overwritten):
            words = "is overwritten by a later call, but keeps its values in eager"
            found[name._replace(kind=Kind.ALIAS)] = differs(words, "overwritten")
        for name, other in sorted(got.overlaps - eager.overlaps):
            found[name] = differs(f"is shared with {other}, but not in eager, so a write to one changes both", "alias")
        if keeps_aliases:
            for name, other in sorted(eager.overlaps - got.overlaps):
                found[name] = differs(f"is shared with {other} only in eager, {_LATER_WRITE}", "alias")
            for name in eager.aliases | got.aliases:
                if eager.aliases.get(name) != got.aliases.get(name):
                    theirs, ours = _whose(got.aliases.get(name)), _whose(eager.aliases.get(name))
                    found[name] = differs(f"is {theirs}, but {ours} in eager, {_LATER_WRITE}", "alias")
        self._mismatches.add(trial, found)

    def conclusions(self) -> Iterable[Conclusion]:
        return self._mismatches.conclusions()


def _whose(owner: str | None) -> str:
    return f"that of {owner}" if owner else "its own"
