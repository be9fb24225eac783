"""The reference value of one output on one input, and its tolerance."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from torchparity.results import signature
from torchparity.verdict.state import identical

_TIER_GAP = 8  # octaves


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
        flat = self.centre.reshape(-1)
        errors = torch.zeros(len(flat), dtype=flat.dtype if flat.is_floating_point() else torch.float32)
        for limit, error, _ in reversed(self.tiers):
            errors.masked_fill_(~(flat.abs() >= limit), error)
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
            wrong = (got != centre) & torch.as_tensor(allowed == 0)
            return self._report(got, wrong, wrong.byte(), "values differ") if wrong.any() else Deviation(0.0)
        got = got.to(centre.dtype)
        ratios = (got - centre).abs_().div_(allowed)
        if (worst := float(ratios.max())) <= 1:  # A NaN anywhere makes this false.
            return Deviation(worst)
        agree = (got == centre) | (got.isnan() & centre.isnan()) | torch.as_tensor(allowed == float("inf"))
        ratios.masked_fill_(agree, 0)
        if (misplaced := ~agree & ~(got.isfinite() & centre.isfinite())).any():
            found = self._report(got, misplaced, misplaced.byte(), "values differ in being NaN or infinite")
            return replace(found, kind="not finite")
        if (worst := float(ratios.max())) <= 1:
            return Deviation(worst)
        found = self._report(got, ratios > 1, ratios, "values are off")
        error = float((got - centre).reshape(-1)[ratios.argmax()].abs())
        message = f"{found.message}: an error of {error:.3g}, where {error / worst:.3g} is allowed"
        return Deviation(worst, message, signature.size(error / (self.size or 1)), found.place)

    def _report(self, got: torch.Tensor, wrong: torch.Tensor, badness: torch.Tensor, what: str) -> Deviation:
        # torch's own unravel_index imports sympy, which takes longer than a small case.
        index = tuple(int(i) for i in np.unravel_index(int(badness.argmax()), got.shape))
        spec = ".7g" if got.is_floating_point() else ""
        place = f"at {list(index)} it" if index else "it"
        example = f"{place} is {got[index].item():{spec}}, but {self.centre[index].item():{spec}} in eager"
        return Deviation(float("inf"), f": {int(wrong.sum())} of {wrong.numel()} {what}; {example}", place=index)

    def tells_apart(self, other: "Expected") -> bool:
        """Whether the other input's answer would be rejected here."""
        if not (isinstance(self.centre, torch.Tensor) and isinstance(other.centre, torch.Tensor)):
            return repr(self.centre) != repr(other.centre)
        return self.centre.shape != other.centre.shape or self.measure_numbers(other.centre).ratio > 1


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
            self._eager = tensor.to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)
        self._smooth = torch.zeros(tensor.shape, dtype=self._eager.dtype if self._is_float else torch.float32)
        self._jump = torch.zeros_like(self._smooth)

    def _comparable(self, value: Any) -> torch.Tensor | None:
        tensor = as_tensor(value)
        if tensor is None or not isinstance(self._eager, torch.Tensor) or tensor.shape != self._eager.shape:
            return None
        return tensor.to(self._eager.dtype)

    def _distance(self, other: torch.Tensor) -> torch.Tensor:
        """From eager's answer: infinite where an integer differs, or only one of the two is finite."""
        if not self._is_float:
            return torch.zeros_like(self._jump).masked_fill_(other != self._eager, float("inf"))
        distance = (other - self._eager).abs_()
        if distance.numel() and distance.max().isnan():
            agree = (other == self._eager) | (other.isnan() & self._eager.isnan())
            distance.nan_to_num_(nan=float("inf"), posinf=float("inf")).masked_fill_(agree, 0)
        return distance

    def add_float64(self, value: Any) -> None:
        if (exact := self._comparable(value)) is None:
            return
        if self._is_float:
            self._exact = exact
        else:
            self._jump = self._jump.maximum(self._distance(exact))

    def add_perturbed(self, up: Any, down: Any) -> None:
        first, second = self._comparable(up), self._comparable(down)
        if first is not None and second is not None:
            distances = self._distance(first), self._distance(second)
            self._smooth = self._smooth.maximum(torch.minimum(*distances))
            self._jump = self._jump.maximum(torch.maximum(*distances))

    def add_edges(self, up: Any, down: Any) -> None:
        """A wider perturbation. Its smooth part cancels between the two ways, so only what jumps is counted."""
        first, second = self._comparable(up), self._comparable(down)
        if self._is_float and first is not None and second is not None and first.numel():
            self._jump = self._jump.maximum(_finite(((first - self._eager) + (second - self._eager)).abs_()))

    def add_repeat(self, value: Any) -> None:
        """A second eager run. Kernels that add up in no fixed order differ from themselves."""
        if self._is_float and (again := self._comparable(value)) is not None and not identical(again, self._eager):
            self._smooth = self._smooth.maximum(self._distance(again) * margin(self._precision))

    def expected(self, *, least_size: float = 0.0, tolerance: float = 0.0, jumps_spread: bool = False) -> Expected:
        """``jumps_spread`` is for gradients, where one ReLU that flips moves many elements."""
        if not isinstance(self._eager, torch.Tensor) or not self._eager.numel():
            return Expected(self._kind, self._eager)
        jump = self._jump.reshape(-1)
        if not self._is_float:
            ties = jump.nonzero().flatten()
            return Expected(self._kind, self._eager, ties=ties, tie_errors=jump[ties])
        info, factor = torch.finfo(self._precision), margin(self._precision)
        eager = self._eager.reshape(-1)
        centre = eager if self._exact is None else self._exact.reshape(-1).clone()
        own_error = self._distance(centre.view(self._eager.shape)).reshape(-1)
        magnitude = _finite(eager.abs())
        smooth = _finite(jump * 2 if jumps_spread else self._smooth.reshape(-1))
        # Where only eager overflows, a back end may rightly do either.
        jump = (
            jump.masked_fill(~eager.isfinite() & centre.isfinite(), float("inf")) if own_error.max().isinf() else jump
        )
        tiers: list[tuple[float, float, float]] = []
        tie_parts, allowed, low = [], 0.0, 0.0
        for limit in (limits := _tier_limits(magnitude)):
            inside = None if len(limits) == 1 else (magnitude >= low) & (magnitude < limit)
            size = _largest(magnitude, inside)
            floor = max(size, 1.0 if limit != limits[-1] else least_size if len(limits) == 1 else 0.0)
            rounding = factor * info.eps * max(floor, info.smallest_normal)
            allowed = max(allowed, rounding, _largest(smooth, inside))
            if float(own_error.max()) > 4 * allowed:
                # On an edge, or where float64 takes another path (an index that rounds the other way,
                # finfo.min), its distance from eager is not noise. There eager is the reference.
                apart = (own_error > 4 * allowed) & (jump > 4 * allowed)
                strays = own_error > max(64 * allowed, size / 100)
                apart |= own_error.isinf() | (strays if int(strays.sum()) * 4 <= len(strays) else False)
                apart &= True if inside is None else inside
                centre[apart], own_error[apart] = eager[apart], 0
            allowed = max(allowed, factor * _largest(own_error, inside))
            tiers.append((limit, max(allowed, tolerance * size), size))
            on_edge = jump > allowed / 2
            tie_parts.append((on_edge if inside is None else on_edge & inside).nonzero().flatten())
            low = limit
        ties = torch.cat(tie_parts)
        return Expected(self._kind, centre.view(self._eager.shape), tiers, ties, 2 * jump[ties])


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values if values.max().isfinite() else values.nan_to_num(0, 0, 0)


def _largest(values: torch.Tensor, inside: torch.Tensor | None) -> float:
    return float((values if inside is None else values[inside]).max())


def _tier_limits(magnitude: torch.Tensor) -> list[float]:
    """Split an output where its values lie far apart, as scores do from the -1e9 that masks some of them.

    Otherwise the huge values' rounding would excuse any error in the others. Values below 1 are never
    split off: runtimes compute the tails of sigmoid and the like to an absolute accuracy.
    """
    if float(magnitude.max()) < 2**_TIER_GAP:
        return [float("inf")]
    counts = torch.bincount(torch.frexp(magnitude.clamp(min=1)).exponent)
    octaves = counts.nonzero().flatten().tolist()
    limits = [
        2.0 ** (lower + _TIER_GAP // 2)
        for lower, upper in itertools.pairwise(octaves)
        if upper - lower >= _TIER_GAP and counts[: lower + 1].sum() > 1
    ]
    return [*limits, float("inf")]
