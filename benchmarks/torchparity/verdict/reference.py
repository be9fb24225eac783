"""What the eager model answers on several inputs, and how far from that is still right."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from torchparity import devices
from torchparity.errors import describe
from torchparity.inputs import derived
from torchparity.models.inputs import Calls, Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.results.failure import CaseFailed, Steps, is_out_of_memory
from torchparity.results.record import Stage, Status
from torchparity.verdict import determinism, noise, state
from torchparity.verdict.observe import (
    Observation,
    nesting_encoders,
    observe,
    observe_as_is,
)
from torchparity.verdict.quantity import Kind, Quantity
from torchparity.verdict.tolerance import Expected, Noise, as_tensor, margin

EXAMPLE = "example"
# A few elements say little about their noise, so a model with a small output is perturbed more often.
_SMALL_OUTPUT, _SMALL_MODEL = 32, 2_000_000
# A layer may err by the margin at its largest value, but a perturbation moves it by the margin at a typical one,
# which is about this many times less. A ReLU between the two can rightly flip, and takes its gradient along.
_EDGE_REACH = 8


@dataclass
class Answer:
    """The right answer to one sequence of calls."""

    name: str
    calls: Calls
    containers: dict[Quantity, str]
    values: dict[Quantity, Expected]
    effects: dict[Quantity, Expected]
    resized: tuple[str, int] | None = None  # the axis and its size

    @property
    def inputs(self) -> Inputs:
        """Of the first call."""
        return self.calls.inputs[0]

    def expected(self, effects: Collection[Kind]) -> dict[Quantity, Expected]:
        """The outputs and gradients, and these kinds of side effect."""
        return self.values | {name: value for name, value in self.effects.items() if name.kind in effects}


@dataclass
class Reference:
    loaded: LoadedModel
    grad_inputs: frozenset[str] = frozenset()
    example_output: Any = None
    answers: list[Answer] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)
    has_float64: bool = True
    notes: list[str] = field(default_factory=list)
    fingerprint: str = ""

    def observe(self, function: Callable[..., Any], calls: Calls | Inputs) -> Observation:
        calls = calls if isinstance(calls, Calls) else Calls.single(calls)
        return observe(function, self.loaded, calls, self.grad_inputs)

    @property
    def writes_to_arguments(self) -> bool:
        return any(name.kind == Kind.ARGUMENT for name in self.answers[0].effects)

    @property
    def writes_to_buffers(self) -> bool:
        return any(name.kind == Kind.BUFFER for answer in self.answers for name in answer.effects)

    @property
    def separable(self) -> list[str]:
        """The inputs that are the very tensor of an earlier one, where separate tensors would mean the same."""
        return self.loaded.example.repeats() if self.loaded.probes and not self.writes_to_arguments else []

    def responsive(self, effects: Collection[Kind] = tuple(Kind)) -> dict[Quantity, float]:
        """The outputs that can fail, each with its best sensitivity: above their noise, and not constant."""
        answers = [answer.expected(effects) for answer in self.answers]
        # A constant output changes its shape with the batch too, which shows nothing.
        same_size = [expected for expected, answer in zip(answers, self.answers, strict=True) if not answer.resized]
        # Larger inputs may rise above noise that drowns the model's real ones.
        typical = [
            expected for expected, answer in zip(answers, self.answers, strict=True) if answer.name != derived.SCALED
        ]
        found = {}
        for name, first in answers[0].items():
            best = min(expected[name].sensitivity for expected in typical if name in expected)
            others = (expected.get(name) for expected in same_size[1:])
            if best < 1 and any(not other or first.tells_apart(other) or other.tells_apart(first) for other in others):
                found[name] = best
        return found


def build(loaded: LoadedModel, steps: Steps) -> Reference:
    devices.true_float32()  # A model's own file often turns TF32 on, and its error would pass for rounding noise.
    reference = Reference(loaded, fingerprint=_fingerprint(loaded))
    with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN):
        first, second = _run_twice(reference)
    if difference := determinism.difference(first, second, loaded.precision):
        cause = "the model draws random numbers or keeps state between calls"
        raise CaseFailed(
            Status.EAGER_TWO_RUNS_DIFFER, Stage.EAGER, f"{difference} differs between two eager runs: {cause}"
        )
    reference.example_output = first.output
    if nesting_encoders(loaded):
        with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN):
            nested = reference.observe(loaded.module.__call__, loaded.example)  # Unlike the module, left as it is.
        if determinism.difference(first, nested, loaded.precision):
            why = "with them it returns zeros at padded positions, which no export or compilation does"
            reference.notes.append(f"eager's TransformerEncoder ran without nested tensors: {why}")
    with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
        _add(reference, EXAMPLE, Calls.single(loaded.example), first, repeat=second)
    del second
    given = {f"input {number}": Calls.single(inputs) for number, inputs in enumerate(loaded.more_inputs, 2)}
    for name, calls in (given | dict(loaded.sequences)).items():
        with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN, f"on {name}"):
            _add(reference, name, calls, reference.observe(loaded.module, calls))
    with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
        if loaded.probes:
            _probe_values(reference, first)
        for bound in loaded.axes:
            for size in bound.other_sizes(loaded.example):
                inputs = bound.resize(loaded.example, size)
                _probe(reference, first, name := f"{bound.axis.name} {size}", inputs, (bound.axis.name, size))
                if name in reference.dropped and size in (*bound.axis.sizes, bound.axis.max):
                    reference.notes.append(f"not checked at {name}, which was asked for: {reference.dropped[name]}")
    return reference


def _probe_values(reference: Reference, first: Observation) -> None:
    """Vary every input. One that keeps its value could be frozen into a graph, or be left out of it."""
    loaded, example = reference.loaded, reference.loaded.example
    for name, inputs in derived.derive(example, loaded.seed):
        _probe(reference, first, name, inputs)
    if reference.separable:
        _probe(reference, first, "drawn apart", derived.apart(example, loaded.seed))

    def unvaried() -> list[str]:
        others = [answer.inputs.tensors() for answer in reference.answers[1:]]
        return [
            name
            for name, tensor in example.tensors().items()
            if tensor.numel() and all(state.identical(tensor, other.get(name, tensor)) for other in others)
        ]

    for name in unvaried():
        for label, inputs in derived.nudges(example, name, last_resort=False):
            if name in unvaried():
                _probe(reference, first, label, inputs)
    for name in example.tensors():
        for label, inputs in derived.nudges(example, name, last_resort=True):
            if not reference.responsive():
                _probe(reference, first, label, inputs)
    if left := unvaried():
        reference.notes.append(f"not varied, so a value frozen at export would go unseen: {', '.join(left[:8])}")


def _run_twice(reference: Reference) -> tuple[Observation, Observation]:
    loaded = reference.loaded

    def run(snapshot: state.Snapshot) -> Observation:
        return observe_as_is(loaded.module, loaded, Calls.single(loaded.example), reference.grad_inputs, snapshot)

    if loaded.sequences and not loaded.training:  # They check what the model keeps between calls.
        return reference.observe(loaded.module, loaded.example), reference.observe(loaded.module, loaded.example)
    if not loaded.training:
        # Neither seed nor state is reset in between: no export can follow a model that depends on them.
        torch.manual_seed(loaded.seed)
        with state.restored(loaded.module) as snapshot:
            return run(snapshot), run(snapshot)
    floats = frozenset(name for name, tensor in loaded.example.tensors().items() if tensor.is_floating_point())
    reference.grad_inputs = floats
    try:
        first = reference.observe(loaded.module, loaded.example)
    except RuntimeError as error:
        if floats == loaded.grad_inputs or is_out_of_memory(error):
            raise
        reference.grad_inputs = loaded.grad_inputs
        reference.notes.append(f"only inputs marked requires_grad get a gradient: {describe(error, 120)}")
        first = reference.observe(loaded.module, loaded.example)
    if not any(name.kind == Kind.GRADIENT for name in first.values):
        raise CaseFailed(Status.INCONCLUSIVE, Stage.EAGER, "no output has a gradient, so there is no training to check")
    return first, reference.observe(loaded.module, loaded.example)


def _probe(
    reference: Reference, example: Observation, name: str, inputs: Inputs, resized: tuple[str, int] | None = None
) -> None:
    """Add a derived input, unless it is nothing new or lies outside the model's domain."""
    tensors = inputs.tensors().values()
    for answer in reference.answers:
        known = answer.inputs.tensors().values()
        if len(known) == len(tensors) and all(map(state.identical, known, tensors)):
            return
    try:
        seen = reference.observe(reference.loaded.module, inputs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reference.dropped[name] = f"eager raised {describe(error, 120)}"
        return
    for output, value in seen.values.items():
        if not _all_finite(value) and _all_finite(example.values.get(output)):
            reference.dropped[name] = f"{output} is not finite in eager"
            return
    _add(reference, name, Calls.single(inputs), seen, is_derived=True).resized = resized


def _all_finite(value: Any) -> bool:
    tensor = as_tensor(value)
    return tensor is None or not tensor.is_floating_point() or bool(tensor.float().isfinite().all())


def _add(
    reference: Reference,
    name: str,
    calls: Calls,
    seen: Observation,
    *,
    repeat: Observation | None = None,
    is_derived: bool = False,
) -> Answer:
    loaded = reference.loaded
    noises = {key: Noise(value, loaded.precision) for key, value in (seen.values | seen.effects).items()}
    follow_gradients = [key for key in noises if loaded.training and key.kind != Kind.OUTPUT]

    def collect(method: Callable[..., None], *runs: Observation, keys: Iterable[Quantity] = noises) -> None:
        found = [run.values | run.effects for run in runs]
        for key in keys:
            method(noises[key], *(values.get(key) for values in found))

    if repeat:
        collect(Noise.add_repeat, Observation(repeat.values))
    if exact := _float64(reference, calls, seen):
        collect(Noise.add_float64, exact)
    del exact
    size = margin(loaded.precision) * torch.finfo(loaded.precision).eps
    for draw in range(_draws(loaded, seen)):
        if runs := _perturbed(reference, calls, size, draw):
            collect(Noise.add_perturbed, *runs)
    # In half precision the first perturbation flips plenty, and a wider one would bend smooth functions too.
    if follow_gradients and torch.finfo(loaded.precision).bits > 16:
        del runs
        if runs := _perturbed(reference, calls, _EDGE_REACH * size, _draws(loaded, seen)):
            collect(Noise.add_edges, *runs, keys=follow_gradients)
    first = reference.answers[0].values if is_derived else {}
    expected = {
        key: noises.pop(key).expected(
            # A probe may push an output into a tail that the model's owner never uses.
            least_size=first[key].tiers[0][2] if key in first and first[key].tiers else 0.0,
            tolerance=loaded.tolerance.relative if loaded.tolerance else 0.0,
            jumps_spread=key in follow_gradients,
        )
        for key in list(noises)
    }
    values, effects = ({key: expected[key] for key in group} for group in (seen.values, seen.effects))
    reference.answers.append(Answer(name, calls, seen.containers, values, effects))
    return reference.answers[-1]


def _perturbed(reference: Reference, calls: Calls, size: float, draw: int) -> list[Observation]:
    try:
        return [noise.perturbed(reference.loaded, calls, reference.grad_inputs, way * size, draw) for way in (1, -1)]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return []  # Perturbed out of the model's domain. Fewer runs can only narrow the tolerance.


def _float64(reference: Reference, calls: Calls, seen: Observation) -> Observation | None:
    if not reference.has_float64:
        return None
    try:
        exact = noise.in_float64(reference.loaded, calls, reference.grad_inputs)
        if exact.random_state == seen.random_state:
            return exact
        why = "it draws other random numbers"
    except Exception as error:
        why = describe(error, 120)
    reference.has_float64 = False
    reference.notes.append(f"the model does not run alike in float64 ({why}), so eager is the reference")
    return None


def _draws(loaded: LoadedModel, seen: Observation) -> int:
    sizes = [tensor.numel() for value in seen.values.values() if (tensor := as_tensor(value)) is not None]
    if min(sizes, default=_SMALL_OUTPUT) >= _SMALL_OUTPUT:
        return 1
    tensors = (*loaded.module.parameters(), *loaded.example.tensors().values())
    return 4 if sum(tensor.numel() for tensor in tensors) < _SMALL_MODEL else 2


def _fingerprint(loaded: LoadedModel) -> str:
    """Changes when a weight or the example does.

    Buffers are often computed, and then differ in their last bits from one processor to the next, so they count
    through a coarse sum. Those of a seeded model are left out: they follow from its arithmetic, which is under test.
    """
    total = hashlib.sha256()
    for tensor in (*loaded.module.parameters(), *loaded.example.tensors().values()):
        with suppress(RuntimeError, TypeError):  # quantised, or a subclass without storage
            total.update(state.raw_bytes(tensor))
    for buffer in () if loaded.weights == "seeded" else loaded.module.buffers():
        total.update(f"{float(buffer.detach().to_dense().float().abs().nan_to_num(0, 0, 0).sum()):.3g}".encode())
    return total.hexdigest()[:16]
