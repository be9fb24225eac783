"""From the spread among several eager runs of one output to its tolerance."""

import itertools
import math
from typing import Any

import torch

from torchparity.calls import chunks
from torchparity.calls.state import identical
from torchparity.comparisons.reference.tolerance import Expected, as_tensor, kind_of, margin

_TIER_GAP = 8  # octaves


class Noise:
    """Collects other eager runs of one output, one at a time to save memory, and derives its tolerance."""

    def __init__(self, eager: Any, precision: torch.dtype) -> None:
        self._kind = kind_of(eager)
        tensor = as_tensor(eager)
        self._eager: Any = eager if tensor is None else tensor
        self._is_float = tensor is not None and tensor.is_floating_point()
        self._precision = precision
        self._exact: torch.Tensor | None = None
        if tensor is None:
            return
        if self._is_float:
            if torch.finfo(tensor.dtype).eps > torch.finfo(precision).eps:
                self._precision = tensor.dtype
            # Rounding the reference to float32 costs half an epsilon, and halves the memory it takes.
            self._eager = _cast(tensor, torch.float64 if tensor.dtype == torch.float64 else torch.float32)
        kind = self._eager.dtype if self._is_float else torch.float32
        self._smooth = self._jump = chunks.computed(lambda chunk: torch.zeros(chunk.shape, dtype=kind), tensor)

    def _comparable(self, value: Any) -> torch.Tensor | None:
        tensor = as_tensor(value)
        if tensor is None or not isinstance(self._eager, torch.Tensor) or tensor.shape != self._eager.shape:
            return None
        return _cast(tensor, self._eager.dtype)

    def _from_eager(self, other: torch.Tensor) -> torch.Tensor:
        return chunks.computed(_distance, other, self._eager)

    def add_float64(self, value: Any) -> None:
        if (exact := self._comparable(value)) is None:
            return
        if self._is_float:
            self._exact = exact
        else:
            self._jump = chunks.computed(torch.maximum, self._jump, self._from_eager(exact))

    def add_perturbed(self, up: Any, down: Any) -> None:
        first, second = self._comparable(up), self._comparable(down)
        if first is not None and second is not None:
            distances = self._from_eager(first), self._from_eager(second)
            self._smooth = chunks.computed(lambda old, a, b: old.maximum(a.minimum(b)), self._smooth, *distances)
            self._jump = chunks.computed(lambda old, a, b: old.maximum(a.maximum(b)), self._jump, *distances)

    def add_edges(self, up: Any, down: Any) -> None:
        """A wider perturbation. Its smooth part cancels between the two ways, so only what jumps is counted."""

        def widened(jump: torch.Tensor, a: torch.Tensor, b: torch.Tensor, eager: torch.Tensor) -> torch.Tensor:
            return jump.maximum(_finite(((a - eager) + (b - eager)).abs_()))

        first, second = self._comparable(up), self._comparable(down)
        if self._is_float and first is not None and second is not None and first.numel():
            self._jump = chunks.computed(widened, self._jump, first, second, self._eager)

    def add_repeat(self, value: Any) -> None:
        """A second eager run. Kernels that add up in no fixed order differ from themselves."""
        if self._is_float and (again := self._comparable(value)) is not None and not identical(again, self._eager):
            factor, distance = margin(self._precision), self._from_eager(again)
            self._smooth = chunks.computed(lambda old, new: old.maximum(new * factor), self._smooth, distance)

    def expected(self, *, least_size: float = 0.0, tolerance: float = 0.0, jumps_spread: bool = False) -> Expected:
        """``jumps_spread`` is for gradients, where one ReLU that flips moves many elements."""
        if not isinstance(self._eager, torch.Tensor) or not self._eager.numel():
            return Expected(self._kind, self._eager)
        jump = self._jump.reshape(-1)
        if not self._is_float:
            ties = chunks.places(torch.Tensor.bool, jump)
            return Expected(self._kind, self._eager, ties=ties, tie_errors=jump[ties])
        info, factor = torch.finfo(self._precision), margin(self._precision)
        eager = self._eager.reshape(-1)
        centre = eager if self._exact is None else self._exact.reshape(-1)
        own_error = chunks.computed(_distance, centre, eager)
        magnitude = chunks.computed(lambda chunk: _finite(chunk.abs()), eager)
        smooth = chunks.computed(lambda j, s: _finite(j * 2 if jumps_spread else s), jump, self._smooth.reshape(-1))
        if math.isinf(_largest(own_error)):  # Where only eager overflows, a back end may rightly do either.
            jump = chunks.computed(
                lambda j, e, c: j.masked_fill(~e.isfinite() & c.isfinite(), math.inf), jump, eager, centre
            )
        tiers: list[tuple[float, float, float]] = []
        tie_parts, allowed, low = [], 0.0, 0.0
        for limit in (limits := _tier_limits(magnitude)):
            inside = len(limits) == 1 or chunks.computed(lambda m, a, b: (m >= a) & (m < b), magnitude, low, limit)
            size = _largest(magnitude, inside)
            floor = max(size, 1.0 if limit != limits[-1] else least_size if len(limits) == 1 else 0.0)
            rounding = factor * info.eps * max(floor, info.smallest_normal)
            allowed = max(allowed, rounding, _largest(smooth, inside))
            if _largest(own_error) > 4 * allowed:
                apart = _apart(own_error, jump, inside, allowed, size)
                centre = chunks.computed(torch.where, apart, eager, centre)
                own_error = chunks.computed(torch.where, apart, 0, own_error)
            allowed = max(allowed, factor * _largest(own_error, inside))
            tiers.append((limit, max(allowed, tolerance * size), size))
            tie_parts.append(chunks.places(lambda j, i, half: (j > half) & i, jump, inside, allowed / 2))
            low = limit
        ties = torch.cat(tie_parts)
        return Expected(self._kind, centre.view(self._eager.shape), tiers, ties, 2 * jump[ties])


def _apart(
    own_error: torch.Tensor, jump: torch.Tensor, inside: torch.Tensor | bool, allowed: float, size: float
) -> torch.Tensor:
    """Where eager is the reference, since float64's distance from it is not noise.

    That is on an edge, and where float64 takes another path, as with an index that rounds the other way or finfo.min.
    """
    far = max(64 * allowed, size / 100)
    are_few = chunks.count(torch.gt, own_error, far) * 4 <= len(own_error)

    def is_apart(errors: torch.Tensor, jumps: torch.Tensor, chosen: torch.Tensor | bool) -> torch.Tensor:
        on_edge = (errors > 4 * allowed) & (jumps > 4 * allowed)
        return (on_edge | errors.isinf() | ((errors > far) & are_few)) & chosen

    return chunks.computed(is_apart, own_error, jump, inside)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else chunks.computed(torch.Tensor.to, tensor, dtype)


def _distance(other: torch.Tensor, eager: torch.Tensor) -> torch.Tensor:
    """Infinite where an integer differs, or only one of the two is finite."""
    if not eager.is_floating_point():
        return torch.zeros(eager.shape, dtype=torch.float32).masked_fill_(other != eager, math.inf)
    distance = (other - eager).abs_()
    if distance.numel() and math.isnan(distance.max()):
        agree = (other == eager) | (other.isnan() & eager.isnan())
        distance.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(agree, 0)
    return distance


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values if math.isfinite(values.max()) else values.nan_to_num(0, 0, 0)


def _largest(values: torch.Tensor, inside: torch.Tensor | bool = True) -> float:
    """None of the values is negative."""
    return chunks.largest(lambda chunk, chosen: chunk if chosen is True else chunk.where(chosen, 0), values, inside)


def _tier_limits(magnitude: torch.Tensor) -> list[float]:
    """Split an output where its values lie far apart, as scores do from the -1e9 that masks some of them.

    Otherwise the huge values' rounding would excuse any error in the others. Values below 1 are never
    split off: runtimes compute the tails of sigmoid and the like to an absolute accuracy.
    """
    if (largest := _largest(magnitude)) < 2**_TIER_GAP:
        return [math.inf]
    exponents = (torch.frexp(chunk.clamp(min=1)).exponent for (chunk,) in chunks.split(magnitude))
    counts = torch.stack([each.bincount(minlength=math.frexp(largest)[1] + 1) for each in exponents]).sum(0)
    octaves = counts.nonzero().flatten().tolist()
    limits = [
        2.0 ** (lower + _TIER_GAP // 2)
        for lower, upper in itertools.pairwise(octaves)
        if upper - lower >= _TIER_GAP and counts[: lower + 1].sum() > 1
    ]
    return [*limits, math.inf]
