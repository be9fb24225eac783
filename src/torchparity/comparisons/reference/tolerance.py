"""The reference value of one output on one input, and its tolerance."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from torchparity.calls import chunks, state
from torchparity.results import signature


def margin(precision: torch.dtype) -> int:
    """How many times the rounding noise is allowed.

    Half-precision kernels add up in float32, so the order of a sum matters much less there.
    """
    return 4 if torch.finfo(precision).bits == 16 else 16


def as_tensor(value: Any) -> torch.Tensor | None:
    """A leaf as real numbers, or None for one that is no number, such as a string."""
    if isinstance(value, bool | int | float | complex):
        kinds = {float: torch.float64, complex: torch.complex128}
        value = torch.tensor(value, dtype=kinds.get(type(value)))
    if not isinstance(value, torch.Tensor):
        return None
    return torch.view_as_real(value) if value.is_complex() else value


def kind_of(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.") if isinstance(value, torch.Tensor) else type(value).__name__


def _ratios(got: torch.Tensor, centre: torch.Tensor, allowed: torch.Tensor | float) -> torch.Tensor:
    return (got.to(centre.dtype) - centre).abs_().div_(allowed)


def _agree(got: torch.Tensor, centre: torch.Tensor, allowed: torch.Tensor | float) -> torch.Tensor:
    return (got.to(centre.dtype) == centre) | (got.isnan() & centre.isnan()) | torch.as_tensor(allowed == float("inf"))


@dataclass(frozen=True)
class Deviation:
    """How a value compares: ``ratio`` is its error over the allowed one, and above 1 a message follows its name."""

    ratio: float
    message: str = ""
    kind: str = "values"  # for the failure's signature; for floats, the error's size in its place
    place: tuple[int, ...] = ()  # of the worst element


@dataclass
class Expected:
    """The values that count as correct."""

    kind: str
    centre: Any  # a tensor, or a leaf that is no number
    # Each tier is (smallest magnitude above it, allowed error, largest magnitude in it), smallest first.
    tiers: list[tuple[float, float, float]] = field(default_factory=list)
    # Elements that sit on an edge, by flat index, with the error allowed there.
    ties: torch.Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    tie_errors: torch.Tensor = field(default_factory=lambda: torch.empty(0))

    # Where many elements may each be off by much, as after quantisation: the most that their root mean square may be.
    rms_limit: float | None = None

    @property
    def sensitivity(self) -> float:
        """The smallest error that is caught, as a share of the largest value. From 1 up the output is insensitive."""
        if not isinstance(self.centre, torch.Tensor):
            return 0.0
        if (
            len(self.ties) > self.centre.numel() / 2 and self.tie_errors.median() >= self.size
        ) or not self.centre.numel():
            return float("inf")
        if not self.centre.is_floating_point():
            return 0.0
        return max((error / size for _, error, size in self.tiers if size), default=float("inf"))

    @property
    def size(self) -> float:
        return self.tiers[-1][2] if self.tiers else 0.0

    @property
    def is_zero(self) -> bool:
        """Whether there are finite floats, all of them zero, and a 1 among them would be caught."""
        if not self.tiers or self.size:
            return False
        return bool(((self.centre == 0) & torch.as_tensor(self.allowed() < 1)).any())

    def allowed(self) -> torch.Tensor | float:
        """The error allowed at each element."""
        if len(self.tiers) <= 1 and not len(self.ties):
            return self.tiers[0][1] if self.tiers else 0.0

        def by_tier(values: torch.Tensor) -> torch.Tensor:
            errors = torch.zeros(len(values), dtype=values.dtype if values.is_floating_point() else torch.float32)
            for limit, error, _ in reversed(self.tiers):
                errors.masked_fill_(~(values.abs() >= limit), error)
            return errors

        errors = chunks.computed(by_tier, self.centre.reshape(-1))
        errors[self.ties] = errors[self.ties].maximum(self.tie_errors.to(errors.dtype))
        return errors.view(self.centre.shape)

    def measure(self, value: Any) -> Deviation:
        if kind_of(value) != self.kind:
            return Deviation(float("inf"), f" is {kind_of(value)}, but {self.kind} in eager", "dtype")
        if (got := as_tensor(value)) is None:
            same = repr(value) == repr(self.centre) or value == self.centre
            return Deviation(0.0) if same else Deviation(float("inf"), f" is {value!r}, but {self.centre!r} in eager")
        if got.shape != self.centre.shape:
            return Deviation(
                float("inf"), f" has shape {tuple(got.shape)}, but {tuple(self.centre.shape)} in eager", "shape"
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
            wrong = chunks.computed(lambda g, c, a: (g != c) & torch.as_tensor(a == 0), got, centre, allowed)
            return self._report(got, wrong, wrong.view(torch.uint8), "values differ") if wrong.any() else Deviation(0.0)
        if (worst := chunks.largest(_ratios, got, centre, allowed)) <= 1:  # A NaN anywhere makes this false.
            return Deviation(worst)
        agree = chunks.computed(_agree, got, centre, allowed)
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
        message = f"{found.message}: an error of {error:.3g}, where {error / worst:.3g} is allowed"
        return Deviation(worst, message, signature.size(error / (self.size or 1)), found.place)

    def _report(self, got: torch.Tensor, wrong: torch.Tensor, badness: torch.Tensor, what: str) -> Deviation:
        # torch's own unravel_index imports sympy, which takes longer than a small case.
        index = tuple(int(i) for i in np.unravel_index(int(badness.argmax()), got.shape))
        spec = ".7g" if got.is_floating_point() else ""
        place = f"at {list(index)} it" if index else "it"
        example = f"{place} is {got[index].item():{spec}}, but {self.centre[index].item():{spec}} in eager"
        return Deviation(
            float("inf"), f": {int(wrong.count_nonzero())} of {wrong.numel()} {what}; {example}", place=index
        )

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
        """A quick test of the answer to another input, by this tolerance."""
        one, other = as_tensor(eager), as_tensor(got)
        if one is None or other is None or one.shape != other.shape or kind_of(eager) != kind_of(got):
            return one is other is None and repr(eager) == repr(got)
        if not one.is_floating_point() or not self.tiers:
            return state.identical(one, other)
        _, allowed, size = self.tiers[0]
        kind, limits = self.centre.dtype, (allowed / 2 / (size or 1), allowed / 2)
        return not chunks.count(lambda x, y: ~torch.isclose(x.to(kind), y.to(kind), *limits, True), other, one)
