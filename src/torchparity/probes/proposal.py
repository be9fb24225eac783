"""An input that the search may try."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torchparity.models.inputs import Calls, Inputs


@dataclass(frozen=True)
class Candidate:
    name: str  # It says in plain words how the input was made from the example.
    make: Callable[[], Inputs | Calls | None]  # None where there is no such input after all
    sizes: Mapping[str, int] = field(default_factory=dict)  # of the axes that it resizes
    calls: int = 1
    required: bool = False  # The user asked for it, so the budget does not apply.
    extreme: bool = False
