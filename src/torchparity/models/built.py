"""What a suite or a library's builder gives back."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from torchparity.models.axis import Axis
from torchparity.models.examples import Preprocess
from torchparity.models.target import Target

if TYPE_CHECKING:
    from torchparity.models.decoding import Generation

# Beside the example, the number of inputs that a library's model is checked on.
MORE_INPUTS = 2


class Samples(Protocol):
    """Independent calls that are packed into one model. Output ``i`` of that model belongs to its sample ``i``."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def numbers(self) -> Sequence[int]:
        """What identifies each sample, in whichever model it is packed."""

    def is_degenerate(self, index: int) -> bool:
        """Whether the sample has a 0-d or empty tensor."""

    def kind(self, index: int) -> Hashable:
        """Equal for samples that need the same operators in the same dtypes."""

    def pack(self, indices: Sequence[int]) -> "Built": ...


@dataclass(frozen=True)
class Built:
    target: Target
    weights: str | None = "user"  # or "seeded", or "pretrained"; None for what has no weights
    samples: Samples | None = None
    has_varied_inputs: bool = False  # Its further inputs take the place of those derived from the example.
    constants_count: bool = False  # A constant output is an answer too, as that of `eye` is.
    generation: "Generation | None" = None
    notes: Sequence[str] = ()  # what a reader must know to weigh a result
    # Calls another class, or a function, with the model's own arguments and seed.
    construct: Callable[[Callable[..., Any]], Any] | None = None
    usual_axes: Callable[[], Sequence[Axis]] = tuple  # beside the batch, those that `--shapes dynamic` gives it
    # For real data
    preprocess: Preprocess | None = None
    classes: Mapping[str, int] = field(default_factory=dict)  # the number of each label
    own_examples: Callable[[], Iterable[tuple[str, Any]]] | None = None  # each with its text, where there is no data
