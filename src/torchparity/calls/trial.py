"""A sequence of calls as a probe proposes it, and the same once it has been made and eager has answered it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torchparity.calls.observe import Observation
from torchparity.models.examples import Batch
from torchparity.models.inputs import Calls, Inputs

EXAMPLE, TWO_CALLS = "example", "2 calls in a row"


@dataclass(frozen=True)
class Proposal:
    name: str  # It says in plain words how the input was made, and no other input of the model has it.
    make: Callable[[], Inputs | Calls | None]  # None where there is no such input after all
    sizes: Mapping[str, int] = field(default_factory=dict)  # of the axes that are not as in the example
    calls: int = 1
    required: bool = False  # The user asked for it, so no budget applies.
    extreme: bool = False
    is_given: bool = False  # The model must take it. Any other input is left out if eager cannot run it.
    is_generated: bool = True  # torchparity made it, so it is saved if it fails.
    is_real: bool = False  # Its values are like those that the model gets in use.
    is_typical: bool = True  # The sensitivity of the check on this input says something about other inputs.
    has_new_values: bool = True  # or else it is an earlier input, laid out or used in another way
    may_be_refused: bool = False  # The back end may raise an error, but must not give a wrong answer.
    batch: Batch | None = None  # the examples of the user's data that it holds

    @property
    def is_users_own(self) -> bool:
        """It has the user's own values, perhaps at another size of an axis that they declared."""
        return not self.is_generated or self.is_real or bool(self.sizes)


@dataclass
class Trial:
    proposal: Proposal
    calls: Calls
    run_eager: Callable[[Calls], Observation]
    is_thorough: bool = False  # It gets a tolerance of its own, even where the back end's answer looks right.
    kept: Observation | None = None

    @property
    def name(self) -> str:
        return self.proposal.name

    @property
    def inputs(self) -> Inputs:
        """Of the first call."""
        return self.calls.inputs[0]

    @property
    def eager(self) -> Observation:
        """Eager's answer, which is computed again if there was no room to keep it."""
        if self.kept is None:
            self.kept = self.run_eager(self.calls)
        return self.kept
