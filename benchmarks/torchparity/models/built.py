"""What a suite or a library's builder gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torchparity.models.target import Target

# Beside the example, the number of inputs that a library's model is checked on.
MORE_INPUTS = 2


class Samples(Protocol):
    """Independent calls that are packed into one model. Output ``i`` of that model belongs to its sample ``i``."""

    @property
    def names(self) -> Sequence[str]: ...

    def is_degenerate(self, index: int) -> bool:
        """Whether the sample has a 0-d or empty tensor."""

    def pack(self, indices: Sequence[int]) -> "Built": ...


@dataclass(frozen=True)
class Built:
    target: Target
    weights: str | None = "user"  # or "seeded", or "pretrained"; None for what has no weights
    samples: Samples | None = None
    constants_count: bool = False  # A constant output is an answer too, as that of `eye` is.
