"""The reference value of one output on one input, and its tolerance."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from torchparity.calls import chunks, state
from torchparity.results import signature

_CAST_ERROR = 0.05  # as a share of the largest value


def margin(precision: torch.dtype) -> int:
    """How many times the rounding noise is allowed.

    Half-precision kernels add up in float32, so the order of a sum matters much less there.
    """
    return 4 if torch.finfo(precision).bits == 16 else 16


def coarsest(types: Iterable[torch.dtype]) -> torch.dtype:
    return max(types, key=lambda kind: torch.finfo(kind).eps)


def as_tensor(value: Any) -> torch.Tensor | None:
    """A leaf as real numbers, or None for one that is no number, such as a string."""
    if isinstance(value, bool | int | float | complex):
        kinds = {float: torch.float64, complex: torch.complex128}
        value = torch.tensor(value, dtype=kinds.get(type(value)))
    if not isinstance(value, torch.Tensor):
        return None
    return torch.view_as_real(value) if value.is_complex() else value


def is_double(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float64, torch.complex128)


def kind_of(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.") if isinstance(value, torch.Tensor) else type(value).__name__


def _ratios(got: torch.Tensor, centre: torch.Tensor, allowed: torch.Tensor | float) -> torch.Tensor:
    return (got.to(centre.dtype) - centre).abs_().div_(allowed)


def _agree(got: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
    return (got.to(centre.dtype) == centre) | (got.isnan() & centre.isnan())


def _along(values: torch.Tensor, dim: int, like: torch.Tensor) -> torch.Tensor:
    """One value for each index of a dimension, as a tensor of the whole shape that takes no memory."""
    return values.to(like.dtype).view([-1 if other == dim else 1 for other in range(like.dim())]).expand(like.shape)


@dataclass(frozen=True)
class Deviation:
    """How a value compares: ``ratio`` is its error over the allowed one, and above 1 a message follows its name."""

    ratio: float
    message: str = ""
    kind: str = "values"  # for the failure's signature; for floats, the error's size in its place
    place: tuple[int, ...] = ()  # of the worst element
    is_by_slice: bool = False  # The worst element is judged at the scale of its row or column.


class Tier(NamedTuple):
    """The elements below a magnitude, less those of the tiers before."""

    limit: float
    allowed: float
    size: float  # the largest magnitude among them
    scale: float  # that they are judged at, which may be more


@dataclass
class Expected:
    """The values that count as correct."""

    kind: str
    centre: Any  # a tensor, or a leaf that is no number
    tiers: list[Tier] = field(default_factory=list)  # of floats, smallest first
    # In the first tier, by dimension: the smaller error that is allowed in each slice, and that slice's scale.
    slices: dict[int, torch.Tensor] = field(default_factory=dict)
    scales: dict[int, torch.Tensor] = field(default_factory=dict)
    overflows: torch.Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))  # flat indices
    # After quantisation: the further error allowed at each element, and the most that their root mean square may be.
    steps: torch.Tensor | None = None
    rms_limit: float | None = None
    limit: float | None = None  # the share of its scale that is allowed, where rounding would explain more

    @property
    def sensitivity(self) -> float:
        """The smallest error that is caught, as a share of the largest value. From 1 up the output is insensitive."""
        if not isinstance(self.centre, torch.Tensor):
            return 0.0
        if self.centre.numel() and not self.centre.is_floating_point():
            return 0.0
        return max((tier.allowed / tier.size for tier in self.tiers if tier.size), default=math.inf)

    def least_sensitive_part(self) -> tuple[str, float]:
        """The index of a slice, such as ``[:, 4]``, and the smallest error caught there as a share of its scale."""
        found = "", self.sensitivity
        for dim, allowed in self.slices.items():
            shares = (allowed / self.scales[dim]).nan_to_num(0, 0, 0)
            if float(shares.max()) > found[1]:
                found = f"[{':, ' * dim}{int(shares.argmax())}]", float(shares.max())
        return found

    @property
    def size(self) -> float:
        return self.tiers[-1].size if self.tiers else 0.0

    @property
    def is_zero(self) -> bool:
        """Whether there are finite floats, all of them zero, and a 1 among them would be caught."""
        return bool(self.tiers) and not self.size and self.tiers[0].allowed < 1 and bool((self.centre == 0).any())

    def accepting(self, share: float) -> "Expected":
        """With a tolerance that the user has stated, as a share of the largest value."""
        if not self.tiers:
            return self
        tiers = [tier._replace(allowed=max(tier.allowed, share * tier.size)) for tier in self.tiers]
        slices = {dim: allowed.clamp(min=share * tiers[0].size) for dim, allowed in self.slices.items()}
        return replace(self, tiers=tiers, slices=slices, limit=None)

    def limited(self, share: float, usual_size: float) -> "Expected":
        """With no error allowed above a share of the output's scale, even one that rounding explains."""
        if not self.tiers:
            return self
        least = usual_size if len(self.tiers) == 1 else 0
        limits = [share * max(tier.scale, least) or tier.allowed for tier in self.tiers]
        tiers = [
            tier._replace(allowed=min(tier.allowed, limit)) for tier, limit in zip(self.tiers, limits, strict=True)
        ]
        slices = {dim: allowed.clamp(max=tiers[0].allowed) for dim, allowed in self.slices.items()}
        is_limited = tiers[0].allowed < self.tiers[0].allowed
        return replace(
            self, tiers=tiers, slices=slices, overflows=self.overflows[:0], limit=share if is_limited else None
        )

    def allowed(self) -> torch.Tensor | float:
        """The error allowed at each element."""
        if not self.tiers:
            return 0.0 if self.steps is None else self.steps
        if len(self.tiers) == 1 and not self.slices and self.steps is None:
            return self.tiers[0].allowed

        def at(values: torch.Tensor, steps: torch.Tensor | None, *by_slice: torch.Tensor) -> torch.Tensor:
            errors = torch.full(values.shape, self.tiers[0].allowed, dtype=values.dtype)
            for allowed in by_slice:
                errors = errors.minimum(allowed)
            for lower, tier in zip(self.tiers, self.tiers[1:], strict=False):
                errors.masked_fill_(values.abs() >= lower.limit, tier.allowed)
            return errors if steps is None else errors + steps

        by_slice = [_along(allowed, dim, self.centre) for dim, allowed in self.slices.items()]
        return chunks.computed(at, self.centre, self.steps, *by_slice)

    def _has_other_values(self, got: torch.Tensor | None) -> bool:
        """Beyond what a cast to any float explains. A known difference of dtype must not excuse that."""
        if got is None or not isinstance(self.centre, torch.Tensor):
            return False
        if got.shape != self.centre.shape:
            return True
        gaps = ((x.double() - y.double()).nan_to_num(0, 0, 0).abs() for x, y in chunks.split(got, self.centre))
        allowed = _CAST_ERROR * float(self.centre.double().nan_to_num(0, 0, 0).abs().max()) if got.numel() else 0
        return any(bool((gap > allowed).any()) for gap in gaps)

    def measure(self, value: Any) -> Deviation:
        if kind_of(value) != self.kind:
            message = f" is {kind_of(value)}, but {self.kind} in eager"
            if self._has_other_values(as_tensor(value)):
                return Deviation(math.inf, f"{message}, and has other values too", signature.DTYPE_AND_VALUES)
            return Deviation(math.inf, message, signature.DTYPE)
        if (got := as_tensor(value)) is None:
            same = repr(value) == repr(self.centre) or value == self.centre
            return Deviation(0.0) if same else Deviation(math.inf, f" is {value!r}, but {self.centre!r} in eager")
        if got.shape != self.centre.shape:
            return Deviation(
                math.inf, f" has shape {tuple(got.shape)}, but {tuple(self.centre.shape)} in eager", "shape"
            )
        found = self.measure_numbers(got)
        if self.rms_limit is not None and found.ratio <= 1:
            error = float((got - self.centre).nan_to_num(0, 0, 0).square().mean().sqrt())
            if error > self.rms_limit:
                explained = f"values on a quantisation boundary explain {self.rms_limit:.3g}"
                message = f" is off by {error:.3g} on average, where {explained}"
                return Deviation(error / self.rms_limit, message, signature.size(error / (self.size or 1)))
        return found

    def measure_numbers(self, got: torch.Tensor) -> Deviation:
        centre, allowed = self.centre, self.allowed()
        if not centre.numel():
            return Deviation(0.0)
        if not centre.is_floating_point():
            wrong = chunks.computed(torch.ne, got, centre)
            if self.steps is not None:
                wrong &= (got.double() - centre.double()).abs() > self.steps
            return self._report(got, wrong, wrong.view(torch.uint8), "values differ") if wrong.any() else Deviation(0.0)
        if (worst := chunks.largest(_ratios, got, centre, allowed)) <= 1:  # A NaN anywhere makes this false.
            return Deviation(worst)
        agree = chunks.computed(_agree, got, centre).contiguous()
        agree.view(-1)[self.overflows] |= ~got.take(self.overflows).isfinite()
        misplaced = chunks.computed(lambda g, c, same: ~same & ~(g.isfinite() & c.isfinite()), got, centre, agree)
        if misplaced.any():
            found = self._report(got, misplaced, misplaced.view(torch.uint8), "values differ in being NaN or infinite")
            return replace(found, kind="not finite")
        ratios = chunks.computed(
            lambda same, *sides: _ratios(*sides).masked_fill_(same, 0), agree, got, centre, allowed
        )
        if (worst := float(ratios.max())) <= 1:
            return Deviation(worst)
        found = self._report(got, ratios > 1, ratios, "values are off")
        error = float((got[found.place].to(centre.dtype) - centre[found.place]).abs())
        there = allowed if isinstance(allowed, float) else float(allowed[found.place])
        message = f"{found.message}: an error of {error:.3g}, where {there:.3g} is allowed"
        if self.slices:
            error = chunks.largest(lambda g, c: _ratios(g, c, 1.0).nan_to_num_(0, 0, 0), got, centre)
        is_by_slice = bool(self.slices) and there < self.tiers[0].allowed
        if is_by_slice:
            message += " at the scale of that row or column"
        elif self.limit:
            message += f", since a lower precision may cost at most {self.limit:.0%} of the output's scale"
        return Deviation(worst, message, signature.size(error / (self.size or 1)), found.place, is_by_slice)

    def _report(self, got: torch.Tensor, wrong: torch.Tensor, badness: torch.Tensor, what: str) -> Deviation:
        # torch's own unravel_index imports sympy, which takes longer than a small case.
        index = tuple(int(i) for i in np.unravel_index(int(badness.argmax()), got.shape))
        spec = ".15g" if got.dtype == torch.float64 else ".7g" if got.is_floating_point() else ""
        place = f"at {list(index)} it" if index else "it"
        example = f"{place} is {got[index].item():{spec}}, but {self.centre[index].item():{spec}} in eager"
        return Deviation(math.inf, f": {int(wrong.count_nonzero())} of {wrong.numel()} {what}; {example}", place=index)

    def tells_apart(self, other: Any) -> bool:
        """Whether another input's answer would be rejected here, at the places that both have.

        A constant output changes its shape with the batch too, which shows nothing.
        """
        value = as_tensor(other)
        if value is None or not isinstance(self.centre, torch.Tensor):
            return repr(self.centre) != repr(other)
        if value.dim() != self.centre.dim():
            return True
        if value.shape != self.centre.shape:
            common = tuple(slice(min(sizes)) for sizes in zip(value.shape, self.centre.shape, strict=True))
            value, part = self.centre.clone(), value[common]
            value[common] = part
        return self.measure_numbers(value).ratio > 1

    def resembles(self, eager: Any, got: Any, *, is_generated: bool) -> bool:
        """A quick test of the answer to another input: it must be within half of this tolerance, at its own scale."""
        one, other = as_tensor(eager), as_tensor(got)
        if one is None or other is None or one.shape != other.shape or kind_of(eager) != kind_of(got):
            return one is other is None and repr(eager) == repr(got)
        if not one.is_floating_point() or not self.tiers or not one.numel():
            return state.identical(one, other)
        tier, kind = self.tiers[0], self.centre.dtype
        share, least = tier.allowed / (tier.scale or 1), tier.allowed
        if not is_generated:
            least = min(least, share * chunks.largest(lambda x: x.abs().where(x.abs() < tier.limit, 0), one))
        by_slice = [
            _along(
                allowed if len(allowed) == one.shape[dim] else allowed.min().expand(one.shape[dim]), dim, one.to(kind)
            )
            for dim, allowed in self.slices.items()
            if dim < one.dim()
        ]

        def is_off(got: torch.Tensor, eager: torch.Tensor, *limits: torch.Tensor) -> torch.Tensor:
            got, eager, allowed = got.to(kind), eager.to(kind), torch.tensor(least, dtype=kind)
            for limit in limits:
                allowed = allowed.minimum(limit)
            is_near = ((got - eager).abs() <= (allowed + share * eager.abs()) / 2) & eager.isfinite()
            return ~(is_near | _agree(got, eager))

        return not chunks.count(is_off, other, one, *by_slice)
