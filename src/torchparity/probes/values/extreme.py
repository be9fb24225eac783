"""Inputs that many users never feed: NaN, infinities, huge values, empty masks and overlapping arguments."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import torch

from torchparity.calls import state
from torchparity.calls.trial import Proposal
from torchparity.models.inputs import Inputs
from torchparity.probes.base import Probe, in_turns
from torchparity.probes.values import derived
from torchparity.probes.values.edges import Change, dense, is_mask, padding_values, proposals_for, with_flat, with_value

_MOST_PAIRS = 6


class ExtremeValues(Probe):
    level = "extreme"

    def budget(self) -> float:
        return 1.2

    def fewest(self) -> int:
        return 8

    def proposals(self) -> Iterator[Proposal]:
        example, watch = self.example, self.profile.watch
        by_input: list[Iterable[Proposal]] = [_overlaps(example)] if self.reach.recompiles else []
        for name, tensor in dense(example).items():
            if is_mask(name, tensor, watch):
                changes = _empty_masks(tensor)
            elif tensor.is_floating_point():
                changes = _extreme_floats(tensor)
            else:
                changes = _extreme_integers(tensor, name in watch.indices)
            by_input.append(proposals_for(example, name, _still_sorted(tensor, changes), extreme=True))
        return in_turns(*by_input)


def _still_sorted(tensor: torch.Tensor, changes: Iterator[Change]) -> Iterator[Change]:
    """For sorted values, such as offsets and bin edges, only the changes that keep their order."""
    if not derived.is_ordered(tensor) or tensor.unique().numel() <= 1:
        return changes
    descending = bool((tensor[..., 0] > tensor[..., -1]).any())

    def is_sorted(values: torch.Tensor) -> bool:
        return state.identical(values, values.sort(descending=descending).values)

    return ((how, change) for how, change in changes if is_sorted(change()))


def _extreme_floats(x: torch.Tensor) -> Iterator[Change]:
    largest, places = torch.finfo(x.dtype).max, dict.fromkeys([x.numel() // 2, 0, x.numel() - 1, 1 % x.numel()])
    # Only in float16 do real data reach values whose square overflows. Elsewhere kernels rightly differ on them.
    large = (2 * largest**0.5, -largest / 2) if x.dtype == torch.float16 else (1e4, -1e12)
    for place in places:
        for value in (float("nan"), float("inf"), float("-inf"), *large):
            yield f"with {value:.3g} at element {place}", functools.partial(with_flat, x, place, value)
        if place == x.numel() // 2:
            factors = (
                factor for factor in (100, 1e4, 1e8) if factor * float(x.nan_to_num(0, 0, 0).abs().max()) < largest
            )
            yield from ((f"scaled by {factor:g}", functools.partial(torch.mul, x, factor)) for factor in factors)
    if x.dim() > 1:
        for value in (float("nan"), float("-inf")):
            yield f"with its first row {value}", functools.partial(with_value, x, (0,) * (x.dim() - 1), value)


def _empty_masks(mask: torch.Tensor) -> Iterator[Change]:
    if values := padding_values(mask):
        yield "hiding all of its first sample", lambda: with_value(mask, 0 if mask.dim() > 1 else ..., values[1])
        yield "padding on the left", lambda: mask.flip(-1)
        yield "hiding everything", lambda: with_value(mask, ..., values[1])
    elif mask.dim():
        for value in mask.unique():
            yield (
                f"with its last row {value.item()}",
                functools.partial(with_value, mask, (..., -1, slice(None)) if mask.dim() > 1 else ..., value),
            )


def _extreme_integers(values: torch.Tensor, is_index: bool) -> Iterator[Change]:
    if values.dtype != torch.bool and not values.is_complex():
        yield "with its last value 0", lambda: with_flat(values, -1, 0)
        if is_index and values.dtype.is_signed:
            yield "with its last index -1", lambda: with_flat(values, -1, -1)


def _overlaps(example: Inputs) -> Iterator[Proposal]:
    def make(first: str, second: str, shift: int) -> Inputs:
        one, other = (example.tensors()[name].detach() for name in (first, second))
        memory = torch.cat([one.reshape(-1), other.reshape(-1)])
        views = {
            first: memory[: one.numel()].view(one.shape),
            second: memory[shift:][: other.numel()].view(other.shape),
        }
        return example.with_leaves(views)

    tensors = dense(example)
    pairs = (pair for pair in itertools.combinations(tensors, 2) if len({tensors[name].dtype for name in pair}) == 1)
    for first, second in itertools.islice(pairs, _MOST_PAIRS):
        for shift, how in ((tensors[first].numel() // 2, "half overlapping"), (0, "beginning at the same place")):
            make_pair = functools.partial(make, first, second, shift)
            yield Proposal(f"{first} and {second} {how} in memory", make_pair, required=True, extreme=True)
