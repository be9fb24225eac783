"""Calling the back end as a program or a timing loop does: again and again, with new values in the same tensors.

Its answers must stay those that were checked. Each is copied the moment that the call returns, and is then
overwritten, so that neither a remembered answer nor one that is still being computed can pass for it.
"""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchparity.calls import state
from torchparity.calls.observe import Observation, call_once, fresh
from torchparity.calls.operators import is_plain
from torchparity.calls.quantity import OUTPUT, Kind, Quantity
from torchparity.calls.trial import EXAMPLE, Proposal, Trial
from torchparity.comparisons import elements
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.comparisons.mismatches import Mismatches, differs
from torchparity.comparisons.reference.noise import has_few_digits
from torchparity.comparisons.reference.tolerance import margin
from torchparity.hardware import devices
from torchparity.models import tree
from torchparity.models.inputs import Calls, Inputs
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Stage, Status

_MOST_INPUTS, _NUDGED_VALUES = 3, 24
_REPEATS_WORK, _FEWEST_REPEATS, _MOST_REPEATS = 1e8, 3, 12
_SLACK = 4  # times the back end's own distance from eager


@dataclass
class _Known:
    """An input that has been checked, with the back end's answer and how far a later one may be from that."""

    inputs: Inputs
    values: dict[Quantity, torch.Tensor]
    limits: dict[Quantity, float]


class _Loop:
    def __init__(self, sides: Sides, known: list[_Known], kinds: dict[Quantity, type]) -> None:
        self._sides, self._reference, self._kinds = sides, sides.reference, kinds
        self._held = known[0].inputs.clone()
        self._tensors = self._held.tensors()
        self._known = [known[0], *(each for each in known[1:] if self._can_hold(each.inputs))]
        self._now, self.calls = known[0], 0
        self._answers: dict[tuple[Quantity, int], tuple[int, torch.Tensor]] = {}
        # The others may be constants, which a back end is free to keep.
        self._varying = [
            name
            for name, value in self._now.values.items()
            if any(not state.identical(value, each.values[name]) for each in self._known)
        ]

    def _can_hold(self, inputs: Inputs) -> bool:
        """Not if they have other shapes or numbers, or part two tensors that are one in the example."""
        ours, theirs = self._held.leaves(), inputs.leaves()
        if ours.keys() != theirs.keys() or self._tensors.keys() != inputs.tensors().keys():
            return False
        with suppress(RuntimeError, ValueError):
            if any(ours[n] is not theirs[n] and ours[n] != theirs[n] for n in ours if n not in self._tensors):
                return False
            self._fill(inputs)
            return all(state.identical(ours[name], theirs[name]) for name in self._tensors)
        return False

    def _fill(self, inputs: Inputs) -> None:
        for name, tensor in inputs.tensors().items():
            if not state.identical(self._tensors[name], tensor):  # An expanded tensor cannot be written to.
                self._tensors[name].copy_(tensor.detach())

    def next_inputs(self, *, same: bool = False) -> Inputs:
        """The known inputs in turn, each time with other last bits, so that a cache of answers saves no time."""
        self.calls += 1
        reference = self._reference
        following = next(n for n, each in enumerate(self._known) if each is self._now) + 1
        self._now = self._known[0 if same else following % len(self._known)]
        self._fill(self._now.inputs)
        if not same:
            self._nudge()
        if reference.random_state:
            devices.seed(reference.loaded.seed)
        needs_copies = reference.loaded.training or reference.writes_to_arguments
        return fresh(self._held, reference.grad_inputs)[0] if needs_copies else self._held

    def _nudge(self) -> None:
        for tensor in self._tensors.values():
            if is_plain(tensor) and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.is_contiguous():
                some = tensor.view(-1)[:_NUDGED_VALUES]
                bits = (self.calls >> torch.arange(len(some), device=some.device)) & 1
                keeps = (bits == 0) | has_few_digits(some)  # Such a number may be a mask or a count.
                some.copy_(some.where(keeps, some * (1 - torch.finfo(some.dtype).eps)))

    def take(self, output: Any, *, overwrites: bool = True) -> dict[Quantity, Any]:
        """Copies of an answer's tensors."""
        leaves = {Quantity(Kind.OUTPUT, path): leaf for path, leaf in tree.leaves(output, OUTPUT).items()}
        copies = {name: leaf.detach().clone() for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
        for name in self._varying if overwrites and not self._reference.loaded.training else ():
            if name in copies and is_plain(leaves[name]):
                with suppress(RuntimeError):
                    leaves[name].detach().fill_(torch.nan if copies[name].is_floating_point() else 1)
        return copies

    def judge(self, output: Any, *, is_timed: bool = False) -> tuple[Quantity, str] | None:
        copies = self.take(output)
        for path, leaf in tree.leaves(output, OUTPUT).items() if is_timed else ():
            name = Quantity(Kind.OUTPUT, path)
            if self._kinds.get(name) is torch.Tensor and type(leaf) not in (torch.Tensor, torch.nn.Parameter):
                return name, f"is a {type(leaf).__name__} and no plain tensor, so its work may be done after the call"
        for name, before in self._now.values.items():
            now = copies[name].to_dense().cpu() if name in copies else None
            if now is None or (now.shape, now.dtype) != (before.shape, before.dtype):
                return name, "has another shape or dtype than when it was checked"
            distance = 0.0 if torch.equal(now, before) else _distance(now, before)
            if distance <= self._now.limits[name]:
                continue
            if not self._is_right(copies):
                how = "has NaN or infinite values" if distance == torch.inf else f"is off by {distance:.3g}"
                return name, f"{how}, although it was right for the same values before"
            self._now.limits[name] = 2 * distance
        return None

    def hold(self, output: Any, names: list[Quantity]) -> tuple[Quantity, str] | None:
        """Keep an answer, as a caller may. A back end that takes turns with a few buffers overwrites it later."""
        leaves, inputs = tree.leaves(output, OUTPUT), self._tensors.values()
        of_inputs = {each.untyped_storage().data_ptr() for each in inputs if is_plain(each)}
        for name in names:
            leaf = leaves[name.path]
            if name not in self._varying or not _memory(leaf) or leaf.untyped_storage().data_ptr() in of_inputs:
                continue
            call, _ = self._answers.setdefault((name, _memory(leaf)), (self.calls, leaf.detach()))
            if call != self.calls:
                return (
                    name,
                    f"in a loop, {name} of call {call} is overwritten by call {self.calls}, which uses its memory",
                )
        return None

    def _is_right(self, copies: dict[Quantity, Any]) -> bool:
        """By the full rule. A last bit may decide a tie, and a kernel may add up in any order."""
        reference = self._reference
        if reference.loaded.requirements:
            return False
        calls = Calls.single(self._held.clone())
        trial = Trial(Proposal(f"call {self.calls}", lambda: calls), calls, reference.run_eager)
        values = trial.eager.values | {name: copies[name].cpu() for name in self._now.values if name in copies}
        return elements.is_right(Sides(reference, is_handwritten=True), trial, replace(trial.eager, values=values))


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    agree = (one == other) | (one.isnan() & other.isnan())
    wide = torch.promote_types(one.dtype, torch.float32 if one.is_floating_point() else torch.float64)
    gaps = (one.to(wide) - other.to(wide)).abs().nan_to_num(torch.inf, torch.inf)
    return float(gaps.masked_fill(agree, 0).max())


def _memory(value: Any) -> int:
    """Where a tensor's values are, or 0."""
    return value.data_ptr() if torch.is_tensor(value) and is_plain(value) else 0


class Reuse(Comparison):
    def __init__(self, sides: Sides) -> None:
        super().__init__(sides)
        self._known: list[_Known] = []
        self._writes = Mismatches(sides)
        self._fresh: list[Quantity] = []  # the outputs that eager puts into new memory in each call

    def add(self, trial: Trial, got: Observation) -> None:
        if not self.sides.is_handwritten or self.loaded.generation:
            return
        if self.loaded.requirements:  # Otherwise the comparison by element sees these.
            written = (name for name in got.effects.keys() - trial.eager.effects.keys() if name.kind == Kind.ARGUMENT)
            self._writes.add(trial, {name: differs("is changed, but eager leaves it as it was") for name in written})
        is_usual = trial.proposal.is_typical and trial.proposal.has_new_values and len(trial.calls.inputs) == 1
        if trial.name == EXAMPLE or (is_usual and 0 < len(self._known) < _MOST_INPUTS):
            self._keep(trial, got)

    def _keep(self, trial: Trial, got: Observation) -> None:
        known = _Known(trial.inputs, {}, {})
        rounding = margin(self.loaded.precision) * torch.finfo(self.loaded.precision).eps
        for name, eager in trial.eager.values.items():
            if name.kind != Kind.OUTPUT or name.path in self.reference.random or not torch.is_tensor(eager):
                continue
            value = got.values.get(name)
            if not isinstance(value, torch.Tensor) or value.shape != eager.shape:
                return
            if value.numel():
                size = float(eager.abs().nan_to_num(0, 0, 0).max()) if eager.is_floating_point() else 0.0
                known.values[name], known.limits[name] = value, _SLACK * _distance(value, eager) + rounding * size
        shapes = [{name: value.shape for name, value in each.values.items()} for each in (*self._known[:1], known)]
        if shapes[0] == shapes[-1]:
            self._known.append(known)

    def _eager_kinds(self) -> dict[Quantity, type] | None:
        """The class of each output. None if eager's own answer changes when it is called again and again."""
        loop, loaded = _Loop(self.sides, self._known[:1], {}), self.loaded
        with state.restored(loaded.module), torch.set_grad_enabled(loaded.training):
            outputs = [call_once(loaded.module, loaded, loop.next_inputs(same=True)) for _ in range(2)]
        first, second = (tree.leaves(output, OUTPUT) for output in outputs)
        for name in self._known[0].values:
            one, other = (each[name.path].detach().to_dense().cpu() for each in (first, second))
            if one.shape != other.shape or _distance(one, other) > self._known[0].limits[name]:
                return None
        self._fresh = [
            name for name in self._known[0].values if _memory(first[name.path]) != _memory(second[name.path])
        ]
        return {Quantity(Kind.OUTPUT, path): type(leaf) for path, leaf in first.items()}

    def conclusions(self) -> Iterator[Conclusion]:
        yield from self._writes.conclusions()
        sides = self.sides
        kinds = self._eager_kinds() if self._known and not self.reference.state else None
        if kinds is None or sides.backend is None:
            return
        sides.loop = functools.partial(_Loop, sides, self._known, kinds)
        try:
            with sides.steps.attempt(Stage.RUN, Status.FAIL_TO_RUN, "called again with the same tensors"):
                found = self._first_wrong(_Loop(sides, self._known, kinds))
        except CaseFailed as failure:
            yield Conclusion.of(failure)
            return
        if found:
            name, reason = found
            yield Conclusion(name.path, Finding.DIFFERS, reason, differences={str(name): "reused"}, quantities=[name])

    def _first_wrong(self, loop: _Loop) -> tuple[Quantity, str] | None:
        assert self.sides.backend
        repeats = self.sides.runs_within(_REPEATS_WORK, _FEWEST_REPEATS, _MOST_REPEATS)
        with self.sides.backend.running() as call, torch.set_grad_enabled(self.loaded.training):
            for same in [True] * repeats + [False] * len(self._known):
                output = call_once(call, self.loaded, loop.next_inputs(same=same))
                if wrong := loop.judge(output):
                    given = "the same input again" if same else "new values in the same input tensors"
                    why = "The back end may remember an answer, or return before its work is done"
                    return wrong[0], f"in call {loop.calls} of a loop, with {given}, {wrong[0]} {wrong[1]}. {why}"
                if shared := loop.hold(output, self._fresh):
                    return shared
        return None
