"""A dynamic axis, as a user declares it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Axis:
    """A size that may change after export, such as the batch or the sequence length.

    ``dims`` maps an argument, by name or position, to its dimension, or to a tuple of them as for a
    square mask. Every tensor inside that argument is meant. The model is exported once, then run at
    sizes from ``min`` to ``max``; or at exactly ``sizes``, for a model that accepts only some.

    Example:
        >>> from torchparity import Axis
        >>> Axis("sequence", {"input_ids": 1, "attention_mask": 1}, min=2, max=512).max
        512
    """

    name: str
    dims: Mapping[Any, int | tuple[int, ...]]
    _: KW_ONLY
    min: int = 1
    max: int | None = None
    sizes: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.dims, Mapping) or not self.dims or any(dim in ((), []) for dim in self.dims.values()):
            raise ValueError(f"axis {self.name!r}: dims maps inputs to dimensions, such as {{'x': 0}}")
        if self.min < 0 or (self.max is not None and self.max <= self.min):
            raise ValueError(f"axis {self.name!r}: min must be at least 0 and below max")

    def __str__(self) -> str:
        """As code."""
        sizes = f", sizes={list(self.sizes)}" if self.sizes else ""
        return f"Axis({self.name!r}, {dict(self.dims)}, min={self.min}, max={self.max}{sizes})"
