"""Real examples, and how they become a model's inputs. This module does not import torch."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from torchparity.models.inputs import Inputs


class Sound(NamedTuple):
    samples: Any  # a NumPy array from -1 to 1, as [time] or [time, channel]
    rate: int


@dataclass(frozen=True)
class Example:
    where: str  # such as "reviews.csv, line 12"
    value: Any  # a text, a pair of texts, an image, a Sound, a list of numbers, or arrays by argument
    label: Any = None
    picture: Path | None = None


@dataclass
class Fit:
    """The shapes that a back end takes, and a count of what was changed to fit them."""

    shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)  # by argument; None is any size
    longest: int | None = None  # of a dynamic sequence
    real: int = 0  # how many examples of this batch are not mere filling
    changes: Counter[str] = field(default_factory=Counter)

    def size(self, name: str, dim: int) -> int | None:
        shape = self.shapes.get(name, ())
        return shape[dim] if -len(shape) <= dim < len(shape) else None

    def count(self, change: str, happened: Sequence[bool]) -> None:
        self.changes += Counter({change: sum(happened[: self.real])})


# From the values of several examples, a tuple in place of the model's arguments, or a dict of them by name.
Preprocess = Callable[[Sequence[Any], Fit], Any]


@dataclass(frozen=True)
class Batch:
    inputs: "Inputs"
    examples: Sequence[Example]  # one for each row, less the rows that only fill a batch of fixed size

    @property
    def name(self) -> str:
        return self.examples[0].where + (f" and the next {len(self.examples) - 1}" if len(self.examples) > 1 else "")


class Dataset(Protocol):
    def batches(self) -> Iterator[Batch]: ...

    def notes(self) -> list[str]:
        """After a pass over the batches."""

    def class_of(self, example: Example) -> int | None: ...
