"""What a probe is, and what it may use."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torchparity.calls.trial import Proposal, Trial
from torchparity.comparisons.conclusion import Conclusion
from torchparity.probes.profile import Profile

_MOST_GROUPS = 8


@dataclass(frozen=True)
class Reach:
    """What is known of the back end."""

    recompiles: bool = False  # It takes other Python numbers, and arguments that overlap.
    is_handwritten: bool = False  # It claims to take whatever the model does, at any size.
    follows_decisions: bool = True  # It follows a branch on a tensor's value, or refuses the model.
    size_limits: Mapping[str, Iterable[int]] = field(default_factory=dict)  # sizes just outside its graph's range
    frozen_lines: Collection[tuple[str, int]] | None = None  # where it took a value for a constant, if it can tell
    traced_lines: Callable[[], Collection[tuple[str, int]]] | None = None  # of a file without branches: finds those
    reset_work: float = 0  # of returning it to its start state


class Probe:
    """Proposes sequences of calls. Each check has probes of its own, but eager answers each proposal only once."""

    level: ClassVar[str] = "normal"  # the lowest level of the search that runs it
    # Its inputs are the same for every back end, are made before the export, and each gets a tolerance of its own.
    is_thorough: ClassVar[bool] = False

    def __init__(self, profile: Profile, reach: Reach) -> None:
        self.profile, self.reach = profile, reach
        self.reference, self.loaded, self.example = profile.reference, profile.loaded, profile.loaded.example
        self.notes: list[str] = []

    def budget(self) -> float:
        """The work that its proposals may take, where 1 is about a second."""
        return math.inf

    def fewest(self) -> int:
        """So many of its proposals are tried whatever they cost."""
        return 0

    def proposals(self) -> Iterable[Proposal]:
        """Those that find the most come first."""
        return ()

    def saw(self, trial: Trial) -> None:
        """The back end was given this input, whichever probe proposed it."""

    def missed(self, proposal: Proposal, why: str) -> None:
        """Eager does not take this input, whichever probe proposed it."""

    def conclusions(self) -> Iterable[Conclusion]:
        """About what the probe is meant to cover, such as an axis."""
        return ()

    def record(self) -> dict[str, object]:
        """Fields of the result's ``Accuracy``."""
        return {}


def in_turns(*sources: Iterable[Proposal]) -> Iterator[Proposal]:
    """One of each in turn, so that a small budget reaches them all."""
    return (each for group in itertools.zip_longest(*sources) for each in group if each)


def groups(names: Sequence[str]) -> list[list[str]]:
    """Each input alone, if there are few. With many, that would take time with the square of their number."""
    return [list(names[start::_MOST_GROUPS]) for start in range(min(len(names), _MOST_GROUPS))]


def most_of(names: Sequence[str], is_accepted: Callable[[Sequence[str]], bool]) -> Sequence[str]:
    """The inputs that can be changed together: all of them, or else as many as are accepted one after another."""
    if not names or is_accepted(names):
        return names
    kept: list[str] = []
    for group in groups(names):
        if len(kept) + len(group) < len(names) and is_accepted(kept + group):
            kept += group
    return kept
