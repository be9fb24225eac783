"""Further inputs, derived from the example so that they stay within what the model accepts."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from torchparity.calls import state
from torchparity.calls.trial import Proposal
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.comparisons.reference import determinism
from torchparity.comparisons.reference.reference import INVALID
from torchparity.models.inputs import Inputs
from torchparity.probes.base import Probe, groups

SCALE = 10
SCALED = f"scaled by {SCALE}"
HIDDEN = -1e4  # in an additive mask; float16 can hold it


class Derived(Probe):
    """It varies every input. One that keeps its value could be frozen into a graph, or be left out of it."""

    level = "off"  # A saved input turns the search off, but is checked beside these.
    is_thorough = True

    def proposals(self) -> Iterator[Proposal]:
        if not self.loaded.probes:
            return
        for name, inputs in self._inputs():
            if not self._is_known(inputs):
                yield Proposal(name, lambda: inputs, is_typical=name != SCALED)  # noqa: B023 (called at once)
        if left := self._unvaried():
            self.notes.append(f"not varied, so a value frozen at export would go unseen: {', '.join(left[:8])}")

    def _inputs(self) -> Iterator[tuple[str, Inputs]]:
        example, seed = self.example, self.loaded.seed
        yield from derive(example, seed)
        if INVALID in self.reference.dropped.values():
            yield from nearby(example, seed)
        if self.reference.separable:
            yield "drawn apart", apart(example, seed)
        # Each of the two in turn, since a change of a mask hides that the tokens were read from it.
        for name in dict.fromkeys(itertools.chain(*self._never_apart().items())):
            known = len(self.reference.trials)
            for label, inputs in _nudged_apart(example, name):
                if len(self.reference.trials) == known:
                    yield label, inputs
        for names in groups(self._unvaried()):
            for label, inputs in nudges(example, names, last_resort=False):
                if set(names) & set(self._unvaried()):
                    yield label, inputs
        for names in groups(list(example.tensors())):
            for label, inputs in nudges(example, names, last_resort=True):
                if self._has_moved_an_output():
                    return
                yield label, inputs

    def _is_known(self, inputs: Inputs) -> bool:
        tensors = inputs.tensors().values()
        known = (trial.inputs.tensors().values() for trial in self.reference.trials)
        return any(len(each) == len(tensors) and all(map(state.identical, each, tensors)) for each in known)

    def _unvaried(self) -> list[str]:
        others = [trial.inputs.tensors() for trial in self.reference.trials[1:]]
        return [
            name
            for name, tensor in self.example.tensors().items()
            if tensor.numel() and all(state.identical(tensor, other.get(name, tensor)) for other in others)
        ]

    def _never_apart(self) -> dict[str, str]:
        """The repeats that have had the values of their first on every input so far, each with that first."""
        tensors = self.example.tensors()
        first = {id(tensor): name for name, tensor in reversed(tensors.items())}
        tried = [trial.inputs.tensors() for trial in self.reference.trials]
        pairs = ((name, first[id(tensors[name])]) for name in self.reference.separable if tensors[name].numel())
        return {
            name: twin
            for name, twin in pairs
            if all(state.identical(each[name], each[twin]) for each in tried if name in each and twin in each)
        }

    def conclusions(self) -> Iterator[Conclusion]:
        is_exported_as_given = self.loaded.weights == "user" and not self.reach.recompiles
        for name in self._never_apart() if is_exported_as_given else ():
            reason = (
                f"{name} is the very tensor of another input, and no input told the two apart, so an export that "
                "reads only one of them would go unseen"
            )
            yield Conclusion("the search", Finding.LEFT_OUT, reason)

    def _has_moved_an_output(self) -> bool:
        first, *others = (replace(trial) for trial in self.reference.trials if not trial.proposal.sizes)
        return any(determinism.difference(first.eager, other.eager, self.loaded.precision) for other in others)


def derive(example: Inputs, seed: int) -> Iterator[tuple[str, Inputs]]:
    generator = torch.Generator().manual_seed(seed)
    masks = {name: tensor for name, tensor in example.tensors().items() if is_mask(name, tensor)}

    def but_masks(inputs: Inputs) -> Inputs:
        return inputs.substitute(lambda name, tensor: masks.get(name, tensor))

    negated = example.map_values(lambda t: -t if _is_real(t) else t)
    yield "negated", but_masks(negated.map(lambda _, t: _in_old_order(t) if _is_real(t) else _shuffled(t, generator)))
    yield "redrawn", example.map(lambda name, t: _padded(t) if name in masks else _redrawn(t, generator))
    yield SCALED, but_masks(example.map_values(lambda t: t * SCALE if _is_real(t) else t))


def redrawn(example: Inputs, seed: int) -> Inputs:
    """Other values like the example's, under the same masks."""
    generator = torch.Generator().manual_seed(seed)
    return example.map(lambda name, t: t if is_mask(name, t) else _redrawn(t, generator))


def nearby(example: Inputs, seed: int) -> Iterator[tuple[str, Inputs]]:
    """Small changes, for a target whose rule for valid inputs rejects the others."""
    generator = torch.Generator().manual_seed(seed)

    def moved(name: str, tensor: torch.Tensor) -> torch.Tensor:
        factors = 1 + 0.02 * torch.rand(tensor.shape, generator=generator).to(tensor.device)
        return (
            laid_out(tensor * factors, tensor) if tensor.is_floating_point() and not is_mask(name, tensor) else tensor
        )

    yield "changed by up to 2%", example.map(moved)
    yield "with its samples in reverse order", example.map(lambda _, t: laid_out(t.flip(0), t) if t.dim() else t)


def apart(example: Inputs, seed: int) -> Inputs:
    """A tensor that is passed twice gets other values the second time."""
    generator, again = torch.Generator().manual_seed(seed), example.repeats()
    return example.substitute(lambda name, t: _redrawn(t, generator) if name in again and not is_mask(name, t) else t)


def _nudged_apart(example: Inputs, name: str) -> Iterator[tuple[str, Inputs]]:
    """For a repeat that a new draw leaves as it is: a mask, a dummy of ones, or sorted lengths."""
    tensor = example.tensors()[name]
    is_all_ones = tensor.layout == torch.strided and bool((tensor == 1).all())
    padded = [("padded", _padded(tensor))] if is_all_ones or is_mask(name, tensor) else []
    for how, changed in [*padded, *_nudges(name, tensor, last_resort=False)]:
        yield f"{name} alone {how}", example.with_leaves({name: changed})


def nudges(example: Inputs, names: Sequence[str], *, last_resort: bool) -> Iterator[tuple[str, Inputs]]:
    """Changes to all of these inputs at once, which ``derive`` may leave as they are: flags, lengths or positions.

    ``last_resort`` adds the riskier ones, for a model whose outputs no other input has moved.
    """
    tensors = example.tensors()
    for changes in itertools.zip_longest(*(_nudges(name, tensors[name], last_resort) for name in names)):
        made = [(name, change[0], change[1]) for name, change in zip(names, changes, strict=True) if change]
        new = {id(tensors[name]): value for name, _, value in made}
        label = f"{made[0][0]} {made[0][1]}" + (f", and {len(made) - 1} other inputs likewise" if len(made) > 1 else "")
        yield label, example.substitute(lambda _, old: new.get(id(old), old))  # noqa: B023 (called at once)


def _nudges(name: str, tensor: torch.Tensor, last_resort: bool) -> Iterator[tuple[str, torch.Tensor]]:
    if not tensor.numel() or tensor.layout != torch.strided:
        return
    if is_mask(name, tensor):
        yield "shifted", _shifted(tensor)
    if _is_real(tensor):
        return
    if tensor.dtype == torch.bool and tensor.numel() > 1:
        yield "padded", _padded(tensor)
    if tensor.dtype == torch.bool and (tensor.numel() == 1 or last_resort):
        yield "inverted", ~tensor
    if tensor.dtype != torch.bool and not is_mask(name, tensor):
        for step in (-1, 1) if (tensor > 0).all() else (1, -1):
            yield f"{step:+}", tensor + step


def _is_real(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_mask(name: str, tensor: torch.Tensor) -> bool:
    """An attention or padding mask. A shuffled one may hide a whole row, where results are undefined."""
    return "mask" in name.lower() and tensor.layout == torch.strided and tensor.unique().numel() <= 2


def _padded(mask: torch.Tensor) -> torch.Tensor:
    """A mask that hides nothing now hides the end: tracing may have dropped it as having no effect."""
    long_dims = [dim for dim in range(min(1, mask.dim() - 1), mask.dim()) if mask.dim() and mask.shape[dim] > 1]
    if not long_dims or mask.unique().numel() != 1:
        return mask
    first, dim, padded = mask.reshape(-1)[0], long_dims[-1], mask.clone()
    hidden = max(1, mask.shape[dim] // 4)
    is_additive = mask.is_floating_point() and first == 0
    (padded[-1:] if dim else padded).narrow(dim, -hidden, hidden).fill_(HIDDEN if is_additive else not first)
    return padded


def _shifted(mask: torch.Tensor) -> torch.Tensor:
    """Padding that begins one place later. A square mask may be causal, which models test for and then assume."""
    if mask.dim() != 2 or mask.shape[0] == mask.shape[1]:
        return mask
    shifted = torch.cat([mask[:, :1], mask[:, :-1]], 1)
    return laid_out(shifted.where((shifted != shifted[:, :1]).any(1, keepdim=True), mask), mask)  # None hides all.


def is_ordered(tensor: torch.Tensor) -> bool:
    """Offsets, lengths, positions and bin edges stop making sense out of order."""
    if tensor.dim() == 0 or tensor.shape[-1] < 3 or tensor.dtype == torch.bool or tensor.is_complex():
        return False
    earlier, later = tensor[..., :-1], tensor[..., 1:]
    return bool((earlier <= later).all() or (earlier >= later).all())


def _in_old_order(negated: torch.Tensor) -> torch.Tensor:
    """Negation has turned rising values into falling ones. Short rows, as of boxes, may be in order by chance."""
    if negated.dim() > 1 and negated.shape[-1] <= 4:
        return negated
    is_sorted = negated.layout == torch.strided and is_ordered(negated) and negated.unique().numel() > 1
    return laid_out(negated.flip(-1), negated) if is_sorted else negated


def _shuffled(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The same values in another order along the last dimension, so indices stay valid and distinct."""
    if tensor.dim() == 0 or tensor.layout != torch.strided or is_ordered(tensor):
        return tensor
    return laid_out(tensor[..., torch.randperm(tensor.shape[-1], generator=generator)], tensor)


def _redrawn(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not tensor.numel() or tensor.layout != torch.strided or tensor.is_complex():
        return tensor
    if tensor.dtype == torch.bool:
        return _shuffled(tensor, generator)
    values = tensor.cpu()
    if tensor.is_floating_point():
        drawn = _redrawn_floats(values, generator)
        if is_ordered(values) and values.unique().numel() > 1:
            drawn = drawn.sort(descending=bool((values[..., 0] > values[..., -1]).any())).values
        return laid_out(drawn, tensor)
    return tensor if is_ordered(tensor) else laid_out(_relabelled(values, generator), tensor)


def _redrawn_floats(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """New values with the old mean, spread and range. NaN and infinities stay where they are."""
    finite = values[values.isfinite()].double()
    if not finite.numel():
        return values
    noise = torch.randn(values.shape, generator=generator, dtype=torch.float64)
    low, high = float(finite.min()), float(finite.max())
    if low == high:
        drawn = low * (noise / 4).exp() if low else noise
    else:
        # Reflected into the range, since clamping would make ties at its ends.
        folded = (finite.mean() + noise * finite.std() - low) % (2 * (high - low))
        drawn = high - (folded - (high - low)).abs()
    return drawn.to(values.dtype).where(values.isfinite(), values)


def _relabelled(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Each distinct integer becomes another within the old range: repeats stay repeats, and no more arise."""
    distinct, places = values.unique(return_inverse=True)
    low, high = int(distinct[0]), int(distinct[-1])
    if high - low > 2**22:
        return distinct[torch.randperm(len(distinct), generator=generator)][places]
    pool = low + torch.randperm(high - low + 1, generator=generator)
    if not (distinct == 0).any():  # It may be a divisor.
        pool = pool[pool != 0]
    return pool[: len(distinct)].to(values.dtype)[places]


def laid_out(values: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """With the original's strides, so that a compiled model need not be compiled again."""
    return torch.empty_like(original).copy_(values)
