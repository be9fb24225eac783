"""The scale of each slice of an output: each row, column or channel, along every dimension."""

import itertools
import math
from typing import TYPE_CHECKING, Any

import torch

from torchparity.calls import chunks

if TYPE_CHECKING:
    from torchparity.comparisons.reference.tolerance import Expected

Profile = dict[int, torch.Tensor]  # for some dimensions, a number for each index
_TIER_GAP = 8  # octaves
_FEWEST_ELEMENTS = 16  # A slice with fewer may be small by chance.


def slack(precision: torch.dtype) -> int:
    """A slice is allowed at least this many times its share of the whole output's tolerance.

    A runtime may compute a small value from larger ones, as in log(1 + x). In half precision it does so in float32.
    """
    return 2 if torch.finfo(precision).bits == 16 else 64


def largest_along(values: torch.Tensor) -> Profile:
    """The largest of these values in each slice. None of them is negative."""
    dims = [dim for dim, size in enumerate(values.shape) if size > 1]
    others = {dim: [other for other in range(values.dim()) if other != dim] for dim in dims}
    found = {dim: (values.amax(others[dim]) if others[dim] else values).double() for dim in dims}
    chunks.release(values)
    return found


def magnitudes(values: torch.Tensor, limit: float = math.inf) -> torch.Tensor:
    """With zeros in place of those that are not below the limit."""
    return chunks.computed(lambda chunk: chunk.abs().where(chunk.abs() < limit, 0), values)


def tier_limits(magnitude: torch.Tensor) -> list[float]:
    """Split an output where its values lie far apart, as scores do from the -1e9 that masks some of them.

    Such values follow no row or column. Those below 1 are never split off here.
    """
    largest = chunks.largest(lambda chunk: chunk, magnitude)
    if largest < 2**_TIER_GAP:
        return [math.inf]
    exponents = (torch.frexp(chunk.clamp(min=1)).exponent.reshape(-1) for (chunk,) in chunks.split(magnitude))
    counts = torch.stack([each.bincount(minlength=math.frexp(largest)[1] + 1) for each in exponents]).sum(0)
    octaves = counts.nonzero().flatten().tolist()
    limits = [
        2.0 ** (lower + _TIER_GAP // 2)
        for lower, upper in itertools.pairwise(octaves)
        if upper - lower >= _TIER_GAP and counts[: lower + 1].sum() > 1
    ]
    return [*limits, math.inf]


def include(scales: Profile, value: Any) -> None:
    """Raise the scales to those of one more answer. The first answer sets the sizes."""
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
        return
    for dim, largest in largest_along(magnitudes(value)).items():
        if scales.setdefault(dim, largest).shape == largest.shape:
            scales[dim] = scales[dim].maximum(largest)


def scales_of(expected: "Expected", typical: Profile, is_generated: bool) -> Profile:
    """A generated input may push a slice into a tail that is never used, so it is judged at its typical scale."""
    if not expected.tiers or expected.kind.startswith("complex"):
        return {}
    scales, centre, limit = {}, expected.centre, expected.tiers[0].limit
    for dim, own in largest_along(magnitudes(centre, limit)).items():
        usual = typical.get(dim)
        if not is_generated and centre.numel() >= _FEWEST_ELEMENTS * len(own):
            scales[dim] = own
        elif usual is not None and usual.shape == own.shape:
            scales[dim] = own.maximum(usual.where(usual < limit, 0))
    return scales


def least_allowed(expected: "Expected", scale: torch.Tensor, precision: torch.dtype) -> torch.Tensor:
    tier = expected.tiers[0]
    return (scale * (slack(precision) * tier.allowed / (tier.scale or 1))).clamp(min=torch.finfo(precision).tiny)


def are_uneven(expected: "Expected", scales: Profile, precision: torch.dtype) -> bool:
    """Whether some slice is so much smaller than the rest that it needs a tolerance of its own."""
    return any(
        (least_allowed(expected, scale, precision) < expected.tiers[0].allowed).any() for scale in scales.values()
    )
