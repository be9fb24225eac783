"""Peak memory at any batch size, from traces at a few.

The peak itself is not linear in the batch: it moves from the end of the backward pass, where the
gradients are, to its start, where the activations are. Each storage's size mostly is. So sizes are
scaled one by one, and the peak is looked for anew.
"""

import bisect
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from torchparity.measure.ledger import Trace, Use


@dataclass(frozen=True)
class Line:
    """A trace in which some storages grow in proportion to the batch, and the others not at all."""

    base: Trace
    batch: int
    grows: NDArray[np.bool_]

    def at(self, batch: int) -> Trace:
        sizes = np.where(self.grows, self.base.sizes / self.batch * batch, self.base.sizes)
        return replace(self.base, sizes=sizes, flops=self.base.flops / self.batch * batch)

    def largest_batch(self, budget: int, limit: int) -> int:
        """The largest batch up to ``limit`` whose peak is within the budget, or 0."""
        return bisect.bisect_right(range(1, limit + 1), budget, key=lambda batch: self.at(batch).peak)


def fit(small: int, first: Trace, large: int, second: Trace) -> Line | None:
    """The line through two traces; None if they differ in their steps, or a size grows in another way."""
    if not (np.array_equal(first.events, second.events) and np.array_equal(first.uses, second.uses)):
        return None
    grows = first.sizes != second.sizes
    if not np.array_equal(first.sizes[grows] / small, second.sizes[grows] / large):
        return None
    return Line(second, large, grows)


def rough(batch: int, trace: Trace) -> Line:
    """For a model whose steps vary: each use at its own highest, with all activations growing. This errs high."""
    uses = np.arange(len(Use))
    return Line(Trace(trace.levels().max(axis=0), uses, uses, trace.flops), batch, uses == Use.ACTIVATIONS)
