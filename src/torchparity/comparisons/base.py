"""What a comparison is, and what it may use."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torchparity.calls.emulation import Emulation
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind, Quantity
from torchparity.calls.trial import Proposal, Trial
from torchparity.comparisons.conclusion import Conclusion
from torchparity.comparisons.reference.reference import Reference
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.results.failure import Steps


class Tested(Protocol):
    """The back end, for a comparison that makes calls of its own."""

    @property
    def can_reset(self) -> bool:
        """Without this, returning to the start state means exporting again."""

    @property
    def has_default(self) -> bool:
        """It was made to draw eager's random numbers, and has a plain form too, which draws its own."""

    @property
    def emulation(self) -> Emulation:
        """It has no types unless the back end has a half-precision graph."""

    @property
    def is_emulated(self) -> bool:
        """Its answers are those with every value rounded to its declared type."""

    def reset(self) -> None: ...

    def running(self, *, default: bool = False) -> AbstractContextManager[Callable[..., Any]]:
        """Gives the back end's function, in its start state."""


class Loop(Protocol):
    """Gives the inputs for one call after another, and judges each answer."""

    calls: int

    def next_inputs(self, *, same: bool = False) -> Inputs: ...

    def take(self, output: Any, *, overwrites: bool = True) -> object:
        """Copy an answer, without judging it."""

    def judge(self, output: Any, *, is_timed: bool = False) -> tuple[Quantity, str] | None:
        """The first output that is not what it was when it was checked, and how."""


@dataclass
class Sides:
    """Eager and the back end."""

    reference: Reference
    backend: Tested | None = None
    effects: Collection[Kind] = ()  # the side effects that the back end is meant to have as eager does
    lacks: frozenset[str] = frozenset()  # the paths of outputs that the back end does not claim to have
    steps: Steps = field(default_factory=Steps)
    # How many eager calls fit in a budget of work, given the fewest and the most.
    runs_within: Callable[[float, int, int], int] = lambda budget, fewest, most: most
    own_draws: dict[str, bool] = field(default_factory=dict)  # by random output, once that has been found out
    # As the back end says of itself:
    is_handwritten: bool = False
    unpaired: Sequence[str] = ()
    extra_parameters: Sequence[str] = ()
    unfrozen: Sequence[str] = ()
    loop: Callable[[], Loop] | None = None  # once it is known that the model answers alike in a loop

    def compares(self, name: Quantity) -> bool:
        """Whether the back end claims to have this quantity."""
        if name.kind == Kind.OUTPUT_AFTER_STEP:  # The step moves parameters that the back end does not have.
            return not any(path in self.unpaired for path in self._trained)
        if name.kind in (Kind.GRADIENT, Kind.BUFFER):
            return name.path not in self.unpaired
        return name.kind != Kind.OUTPUT or name.path not in self.lacks

    @functools.cached_property
    def _trained(self) -> list[str]:
        return [name for name, parameter in self.reference.loaded.module.named_parameters() if parameter.requires_grad]


class Comparison:
    """Sees the back end's answer to one input after another, and then concludes."""

    def __init__(self, sides: Sides) -> None:
        self.sides, self.reference, self.loaded = sides, sides.reference, sides.reference.loaded
        self.notes: dict[str, None] = {}  # what a reader must know to weigh the result

    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return True

    def wants(self, proposal: Proposal, is_thorough: bool) -> bool:
        """An input is run if any comparison wants it, and then all of them see it."""
        return False

    def add(self, trial: Trial, got: Observation) -> None:
        """``trial.eager`` is eager's answer, and ``got`` the back end's."""

    def conclusions(self) -> Iterable[Conclusion]:
        return ()

    def reword(self, conclusion: Conclusion) -> Conclusion:
        """A chance to say more about a difference that another comparison has found."""
        return conclusion

    def record(self) -> dict[str, Any]:
        """Fields of the result's ``Accuracy``."""
        return {}
