"""One output of one call, from eager and from the back end."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

_FILL, _TINY, _LARGE, _HUGE = -1e4, 1e-12, 1e12, 1e30


def _is_moderate(tensor: Tensor) -> bool:
    least, most = tensor.aminmax()
    return bool(least > _FILL and most < _LARGE and not 0 < max(most, -least) < _TINY)


@dataclass
class Pair:
    """The examples lie along dimension 0, and there is at least one other."""

    eager: Tensor
    got: Tensor
    real: Tensor  # whether an element is no padding, in a shape that broadcasts to theirs
    feature_dim: int = -1  # along which classes or features lie
    has_rows: bool = True  # Without a batch dimension, the whole call is one example.
    labels: Tensor | None = None  # for each example
    next_tokens: Tensor | None = None  # for each position, or -1

    @property
    def is_float(self) -> bool:
        return self.eager.is_floating_point()

    @property
    def width(self) -> int:
        return self.eager.shape[self.feature_dim]

    @property
    def positions(self) -> int:
        return self.eager[0].numel() // self.width

    def by_position(self, tensor: Tensor) -> Tensor:
        """As ``[example, position, feature]``. Most outputs have one position."""
        return tensor.expand(self.eager.shape).movedim(self.feature_dim, -1).reshape(len(self.eager), -1, self.width)

    @cached_property
    def counts(self) -> Tensor:
        """The elements that count. A score that both sides have masked with a huge number would drown the others."""
        if not self.is_float or _is_moderate(self.eager):
            return self.real
        is_masked = ~self.eager.isfinite() | ((self.eager > _HUGE) & (self.got > _HUGE))
        is_least = self.eager == self.eager.nan_to_num(0, 0, 0).min().clamp(max=_FILL)
        is_fill = (self.eager < -_HUGE) | (is_least & (is_least.count_nonzero() > 1))
        return self.real & ~is_masked & ~(is_fill & (self.got < _FILL / 2))

    @cached_property
    def values(self) -> tuple[Tensor, Tensor]:
        """Eager's and the back end's, with zeros for the elements that do not count."""
        ours, theirs = self.eager, self.got
        if not self.counts.all():
            ours, theirs = ours.where(self.counts, 0), theirs.where(self.counts, 0)
        if self.is_float and not (_is_moderate(ours) and _is_moderate(theirs)):  # Their squares could leave the range.
            ours, theirs = (side.double().clamp(-(_HUGE**2), _HUGE**2) for side in (ours, theirs))
        return ours, theirs

    @cached_property
    def real_positions(self) -> Tensor:
        """As ``[example, position]``."""
        return self.by_position(self.real.any(self.feature_dim, keepdim=True))[..., 0]

    def mean(self, elements: Tensor) -> Tensor:
        """For each example, over the elements that count. The others must be zero."""
        count = self.counts.expand(len(self.eager), *self.counts.shape[1:]).flatten(1).sum(1)
        repeats = self.eager[0].numel() // self.counts[0].numel()
        return elements.flatten(1).sum(1).double() / (count * repeats).clamp(min=1)

    def squared_distances(self, one: Tensor, other: Tensor) -> Tensor:
        """Integers may be names of classes, so any two that differ are equally far apart."""
        return (one - other).square_() if self.is_float else (one != other).to(torch.float32)

    @cached_property
    def squared_errors(self) -> Tensor:
        return self.squared_distances(*self.values)

    @cached_property
    def errors(self) -> Tensor:
        """For each example, their root mean square."""
        return self.mean(self.squared_errors).sqrt()

    @cached_property
    def sizes(self) -> Tensor:
        """For each example, the root mean square of eager's values."""
        return self.mean(self.values[0].square()).sqrt() if self.is_float else torch.ones_like(self.errors)

    @cached_property
    def are_probabilities(self) -> bool:
        least, most = self.values[0].aminmax()
        return self.is_float and bool(least >= 0 and most <= 1)
