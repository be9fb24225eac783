"""From the spread among several runs of the model to the tolerance of one output."""

import math
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls import chunks
from torchparity.calls.state import identical
from torchparity.comparisons.reference import slices
from torchparity.comparisons.reference.slices import Profile
from torchparity.comparisons.reference.tolerance import Expected, Tier, as_tensor, coarsest, kind_of, margin


class Spread:
    """Collects the other runs of one output, one at a time to save memory."""

    def __init__(self, eager: Any, precision: torch.dtype) -> None:
        self._kind, self._precision = kind_of(eager), precision
        tensor = as_tensor(eager)
        self._eager: Any = eager if tensor is None else tensor
        self._is_float = tensor is not None and tensor.is_floating_point() and tensor.numel() > 0
        if tensor is None or not self._is_float:
            return
        self._precision = coarsest([precision, tensor.dtype])
        # Rounding the reference to float32 costs half an epsilon, and halves the memory it takes.
        self._eager = self._centre = _cast(tensor, torch.float64 if tensor.dtype == torch.float64 else torch.float32)
        self._moved = chunks.computed(torch.zeros_like, self._eager)  # the farthest that a run has moved each element
        self._own_error = self._moved

    def _comparable(self, value: Any) -> torch.Tensor | None:
        tensor = as_tensor(value)
        if tensor is None or not self._is_float or tensor.shape != self._eager.shape:
            return None
        return _cast(tensor, self._eager.dtype)

    def _include(self, value: Any, base: torch.Tensor | None = None, factor: float = 1) -> None:
        def farther(moved: torch.Tensor, other: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
            return moved.maximum(_finite((other - start).abs_()) * factor)

        if (other := self._comparable(value)) is not None:
            self._moved = chunks.computed(farther, self._moved, other, self._eager if base is None else base)

    def add_float64(self, value: Any) -> None:
        if (exact := self._comparable(value)) is not None:
            self._centre = exact

    def add_noisy(self, value: Any) -> None:
        self._include(value)

    def add_tails(self, value: Any) -> None:
        """Only after ``expected``, since these runs never widen the tolerance of a whole output."""
        self._include(value)

    def add_flips(self, up: Any, down: Any) -> None:
        for value in (up, down):
            self._include(value, factor=2)

    def add_jumps(self, up: Any, down: Any) -> None:
        """Wide errors in both directions. Their smooth parts cancel, so only what jumps is counted."""
        first, second = self._comparable(up), self._comparable(down)
        if first is not None and second is not None:
            self._include(chunks.computed(lambda a, b, eager: a + (b - eager), first, second, self._eager), factor=2)

    def add_repeat(self, first: Any, second: Any) -> None:
        """Two eager runs. Kernels that add up in no fixed order differ from themselves."""
        one, other = self._comparable(first), self._comparable(second)
        if one is not None and other is not None and not identical(one, other):
            self._include(other, one, margin(self._precision))

    def expected(self, least_size: float = 0.0, reach: float = 1.0) -> Expected:
        """``reach`` is the multiple of the farthest move that is allowed."""
        if not self._is_float:
            return Expected(self._kind, self._eager)
        info, factor, eager, centre = torch.finfo(self._precision), margin(self._precision), self._eager, self._centre
        own_error, magnitude = chunks.computed(_distance, centre, eager), slices.magnitudes(eager)
        overflows = torch.empty(0, dtype=torch.long)
        if math.isinf(_largest(own_error)):  # Where only eager overflows, a back end may rightly do either.
            overflows = chunks.places(lambda e, c: ~e.isfinite() & c.isfinite(), eager, centre)
            centre = chunks.computed(lambda e, c: c.where(c.isfinite(), e), eager, centre)
            own_error = chunks.computed(_finite, own_error)
        tiers, allowed, low = list[Tier](), 0.0, 0.0
        limits = slices.tier_limits(magnitude)
        for limit in limits:
            inside = len(limits) == 1 or chunks.computed(lambda m, a, b: (m >= a) & (m < b), magnitude, low, limit)
            size = _largest(magnitude, inside)
            scale = max(size, 1.0 if limit != limits[-1] else least_size if len(limits) == 1 else 0.0)
            allowed = max(allowed, factor * info.eps * max(scale, info.smallest_normal))
            allowed = max(allowed, reach * _largest(self._moved, inside))
            if _largest(own_error, inside) > 64 * allowed:
                apart = _apart(own_error, inside, max(64 * allowed, size / 100))
                centre = chunks.computed(torch.where, apart, eager, centre)
                own_error = chunks.computed(torch.where, apart, 0, own_error)
            allowed = max(allowed, factor * _largest(own_error, inside))
            tiers.append(Tier(limit, allowed, size, scale))
            low = limit
        self._own_error = own_error
        return Expected(self._kind, centre, tiers, overflows=overflows)

    def by_slice(self, expected: Expected, scales: Profile, reach: float = 1.0) -> Expected:
        """The same, with each slice judged at its own scale."""
        tier, factor = expected.tiers[0], margin(self._precision)

        def error(moved: torch.Tensor, own: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
            return (moved * reach * max(factor / 2, 4)).maximum(own * factor).where(centre.abs() < tier.limit, 0)

        errors = slices.largest_along(chunks.computed(error, self._moved, self._own_error, expected.centre))
        allowed = {}
        for dim, scale in scales.items():
            own = errors[dim].maximum(slices.least_allowed(expected, scale, self._precision)).clamp(max=tier.allowed)
            # Zeros that no error moves have no scale of their own.
            own = own.where((scale > 0) | (errors[dim] > 0), tier.allowed)
            if (own < tier.allowed).any():
                allowed[dim] = own
        return replace(expected, slices=allowed, scales={dim: scales[dim] for dim in allowed})


def _apart(own_error: torch.Tensor, inside: torch.Tensor | bool, far: float) -> torch.Tensor:
    """Where eager is the reference, since float64 computes something else there, as when -1e9 swallows no score."""
    are_few = chunks.count(torch.gt, own_error, far) * 4 <= own_error.numel()
    return chunks.computed(lambda errors, chosen: (errors > far) & are_few & chosen, own_error, inside)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else chunks.computed(torch.Tensor.to, tensor, dtype)


def _distance(other: torch.Tensor, eager: torch.Tensor) -> torch.Tensor:
    """Infinite where only one of the two is finite."""
    distance = (other - eager).abs_()
    if math.isnan(distance.max()):
        agree = (other == eager) | (other.isnan() & eager.isnan())
        distance.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(agree, 0)
    return distance


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values if math.isfinite(values.max()) else values.nan_to_num(0, 0, 0)


def _largest(values: torch.Tensor, inside: torch.Tensor | bool = True) -> float:
    """None of the values is negative."""
    return chunks.largest(lambda chunk, chosen: chunk if chosen is True else chunk.where(chosen, 0), values, inside)
