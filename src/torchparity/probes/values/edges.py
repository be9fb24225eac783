"""Edge cases of the example's values, one input at a time. Those that find the most come first."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from torchparity.calls.trial import Proposal
from torchparity.models.inputs import Calls, Inputs
from torchparity.probes.base import Probe, in_turns
from torchparity.probes.values import derived
from torchparity.probes.watch import IndexUse, Watch

Change = tuple[str, Callable[[], torch.Tensor]]
_RANDOM_DRAWS = 12
_EVEN = slice(None, None, 2)
_MOST_SCALARS = 4


class EdgeValues(Probe):
    def budget(self) -> float:
        # Any input may flip a decision, so such a model is searched for longer.
        has_own_axes = any(not bound.is_from_file for bound in self.loaded.axes)
        return (0.6 if has_own_axes else 1.2) * (2 if self.profile.watch.decisions else 1)

    def fewest(self) -> int:
        return 3

    def proposals(self) -> Iterator[Proposal]:
        watch, seed = self.profile.watch, self.loaded.seed
        return in_turns(ordinary(self.example, watch, seed), together(self.example, watch, seed))


class PythonNumbers(Probe):
    def proposals(self) -> Iterable[Proposal]:
        if self.reach.is_handwritten:  # A flag or a count may ask for something that a rewrite does not offer.
            return scalars(self.example, self._is_in_domain, kinds=[float])
        return scalars(self.example, self._is_in_domain) if self.reach.recompiles else ()

    def _is_in_domain(self, inputs: Inputs) -> bool:
        return self.reference.try_eager(Calls.single(inputs))[0] is not None


def proposals_for(example: Inputs, name: str, changes: Iterable[Change], **more: Any) -> Iterator[Proposal]:
    def make(change: Callable[[], torch.Tensor]) -> Inputs:
        old = example.tensors()[name]
        new = derived.laid_out(change(), old)
        return example.substitute(lambda _, tensor: new if tensor is old else tensor)

    return (Proposal(f"{name} {how}", functools.partial(make, change), **more) for how, change in changes)


def dense(example: Inputs) -> dict[str, torch.Tensor]:
    tensors, repeats = example.tensors().items(), set(example.repeats())
    usable = ((n, t) for n, t in tensors if t.numel() and t.layout == torch.strided and not t.is_quantized)
    return {name: tensor.detach() for name, tensor in usable if name not in repeats}


def is_mask(name: str, tensor: torch.Tensor, watch: Watch) -> bool:
    two_valued = not tensor.is_complex() and name in watch.attention_masks and tensor.unique().numel() <= 2
    return name not in watch.selectors and (derived.is_mask(name, tensor) or two_valued)


def ordinary(example: Inputs, watch: Watch, seed: int) -> Iterator[Proposal]:
    """Inputs that ordinary use can produce."""
    by_input = []
    for name, tensor in dense(example).items():
        if is_mask(name, tensor, watch):
            changes = _paddings(tensor)
        elif tensor.is_floating_point():
            changes = _floats(tensor, sorted(watch.direct_thresholds.get(name, ())))
        elif tensor.dtype == torch.bool:
            changes = _selections(tensor)
        elif name in watch.indices:
            padded = _padded_ids(tensor, watch.special_ids.get(name, set()))
            changes = itertools.chain(padded, _indices(tensor, watch.indices[name], seed))
        else:
            changes = iter(()) if tensor.is_complex() else _counts(tensor)
        by_input.append(proposals_for(example, name, changes))
    return in_turns(*by_input)


def together(example: Inputs, watch: Watch, seed: int) -> Iterator[Proposal]:
    """Changes to all float inputs at once."""
    floats = {n for n, t in dense(example).items() if t.is_floating_point() and not is_mask(n, t, watch)}

    def changed(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
        return inputs.map(lambda name, t: derived.laid_out(change(t), t) if name in floats else t)

    def drawn(number: int) -> Inputs:
        return changed(derived.redrawn(example, seed + number), lambda t: t * (1, 3, 0.3)[number % 3])

    if len(floats) > 1:
        yield Proposal("every float input zero", lambda: changed(example, torch.zeros_like))
        yield Proposal("every float input scaled by 0.001", lambda: changed(example, lambda t: t * 1e-3))
    for number in range(1, _RANDOM_DRAWS + 1):
        yield Proposal(f"random draw {number}, with values like the example's", functools.partial(drawn, number))


def with_value(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    new = tensor.clone(memory_format=torch.contiguous_format)
    new[index] = value
    return new


def with_flat(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    return with_value(tensor.reshape(-1), index, value).view(tensor.shape)


def _floats(x: torch.Tensor, thresholds: list[float]) -> Iterator[Change]:
    if derived.is_ordered(x) and x.unique().numel() > 1:  # Bin edges and times keep their order.
        yield from ((f"scaled by {k:g}", functools.partial(torch.mul, x, k)) for k in (1e-3, 0.1, 3))
        return
    longest = max(range(x.dim()), key=lambda dim: (x.shape[dim], dim), default=None)
    for dim in dict.fromkeys([longest, *range(x.dim())]) if longest is not None else ():
        if (size := x.shape[dim]) > 1:
            stretch = (*[slice(None)] * dim, slice(size - max(1, size // 3), None))
            yield f"with zeros in the last third of dimension {dim}", functools.partial(with_value, x, stretch, 0)
        if dim == longest:
            yield "scaled by 0.0001", lambda: x * 1e-4
            yield "all zero", lambda: torch.zeros_like(x)
    if x.dim() > 1:
        yield "with its first row zero", lambda: with_value(x, (0,) * (x.dim() - 1), 0)
        yield "with its first sample zero", lambda: with_value(x, 0, 0)
    yield "with no positive value", lambda: -x.abs()
    yield "with no negative value", lambda: x.abs()
    for value in thresholds[:4]:
        yield f"with every second value at the threshold {value:g}", functools.partial(with_flat, x, _EVEN, value)
    yield "with every second value zero", lambda: with_flat(x, _EVEN, 0)
    yield "at its smallest value everywhere", lambda: x.min().expand_as(x)
    yield "at its largest value everywhere", lambda: x.max().expand_as(x)
    for factor in (0.01, 1e-6, 0.1, 1e-9):
        if factor >= torch.finfo(x.dtype).tiny ** 0.5:  # Below that, squares underflow.
            yield f"scaled by {factor:g}", functools.partial(torch.mul, x, factor)
    for sign, words in ((-1, "down"), (1, "up")):
        yield f"shifted {words} by twice its largest value", functools.partial(torch.add, x, 2 * sign * x.abs().max())
    if x.dim() > 1:
        yield "with its first sample repeated", lambda: x[:1].expand_as(x)
        yield "with its samples in reverse order", lambda: x.flip(0)
    yield "rounded to halves", lambda: (x * 2).round() / 2


def padding_values(mask: torch.Tensor) -> tuple[Any, Any] | None:
    """The visible and the hidden value of a mask that pads sequences at their end. A causal mask is left alone."""
    if mask.dim() == 0 or mask.shape[-1] < 2 or (mask.dim() > 2 and mask.shape[-2] > 1):
        return None
    rows = mask.reshape(-1, mask.shape[-1])
    visible, others = rows[0, 0], rows[rows != rows[0, 0]]
    is_causal = (
        len(rows) == rows.shape[1] and len(others) and bool((rows == visible).tril().sum() == len(others) + len(rows))
    )
    if is_causal or (rows[:, 0] != visible).any():
        return None
    return visible, others[0] if len(
        others
    ) else derived.HIDDEN if mask.is_floating_point() and not visible else not visible


def _paddings(mask: torch.Tensor) -> Iterator[Change]:
    if values := padding_values(mask):
        visible, hidden = values
        yield "hiding all but the first position", lambda: with_value(mask, (..., slice(1, None)), hidden)
        yield "hiding nothing", lambda: with_value(mask, ..., visible)
        first = (0,) * (mask.dim() - 1)
        yield (
            "with one short row among full ones",
            lambda: with_value(with_value(mask, ..., visible), (*first, slice(1, None)), hidden),
        )


def _selections(flags: torch.Tensor) -> Iterator[Change]:
    yield "all false", lambda: torch.zeros_like(flags)
    yield "all true", lambda: torch.ones_like(flags)
    yield "true in one place", lambda: with_flat(torch.zeros_like(flags), -1, True)
    yield "inverted", lambda: ~flags


def _padded_ids(ids: torch.Tensor, special: set[int]) -> Iterator[Change]:
    """For a model that makes its own mask from the tokens."""
    if ids.dim() == 2 and ids.shape[1] > 1:
        end = (-1, slice(-max(1, ids.shape[1] // 3), None))
        for token in sorted(special):
            yield f"with its last sample padded with {token}", functools.partial(with_value, ids, end, token)


def _indices(ids: torch.Tensor, use: IndexUse, seed: int) -> Iterator[Change]:
    """The whole range of a table, the two ends first."""
    count, top = ids.numel(), use.limit - 1
    if derived.is_ordered(ids) and ids.unique().numel() > 1:  # positions
        yield f"moved up to end at {top}", lambda: ids + (top - ids.max())
        yield "moved halfway up its range", lambda: ids + (top - ids.max()) // 2
        return
    if use.is_written and ids.unique().numel() > use.limit:
        return
    inner = torch.randperm(max(use.limit - 2, 0), generator=torch.Generator().manual_seed(seed)) + 1
    order = torch.cat([torch.tensor([top, 0][: use.limit]), inner])
    distinct, places = ids.cpu().unique(return_inverse=True)
    # Where it is written through, equal indices stay equal and no others become so.
    width, places = (len(distinct), places) if use.is_written else (count, torch.arange(count).view(ids.shape))

    def part(start: int) -> torch.Tensor:
        return order[(start + places) % use.limit]

    for number, start in enumerate(range(0, use.limit, width), 1):
        yield f"with indices from 0 to {top}, set {number}", functools.partial(part, start)
        if number == 1 and not use.is_written:
            yield from ((f"with every index {n}", functools.partial(torch.full_like, ids, n)) for n in (0, top))


def _counts(values: torch.Tensor) -> Iterator[Change]:
    """Integers of unknown meaning, such as lengths. They stay between 1 and their largest, and keep their order."""
    low, high = int(values.min()), int(values.max())
    if derived.is_ordered(values) and low == 0 < high:  # offsets
        return
    if low > 0 and high > 1:
        rising = derived.is_ordered(values) and bool((values[..., 0] < values[..., -1]).any())
        lengths = torch.linspace(high, 1, values.numel()).round().to(values.dtype).view(values.shape)
        yield (
            f"falling from {high} to 1" if not rising else f"rising to {high}",
            lambda: lengths.flip(-1) if rising else lengths,
        )
        yield "all 1", lambda: torch.ones_like(values)
    if low < high and not derived.is_ordered(values):
        yield "at its smallest value everywhere", lambda: torch.full_like(values, low)
        yield "at its largest value everywhere", lambda: torch.full_like(values, high)


def scalars(
    example: Inputs, runs: Callable[[Inputs], bool], kinds: Sequence[type] = (float, int, bool)
) -> Iterator[Proposal]:
    """For a compiler: later calls with other values of a Python number. It may treat the second and third apart."""

    def make(path: str, value: float) -> Calls | None:
        if isinstance(value, bool):
            others: list[float] = [not value]
        elif isinstance(value, int):
            others = [value + 1, value - 1, value + 2]
        else:
            others = [(value or 1) * factor for factor in (0.5, 1.5, 0.25)]
        calls = [inputs for other in others if runs(inputs := example.with_leaves({path: other}))]
        return Calls((*calls, example)) if calls else None

    numbers = [(path, leaf) for path, leaf in example.leaves().items() if type(leaf) in kinds]
    for path, value in sorted(numbers, key=lambda item: type(item[1]) is not float)[:_MOST_SCALARS]:
        yield Proposal(
            f"calls with other values of {path}", functools.partial(make, path, value), calls=4, required=True
        )
