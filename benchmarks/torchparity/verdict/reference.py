"""What the eager model answers on several inputs, and how far from that is still right."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from torchparity.errors import describe
from torchparity.measure import devices
from torchparity.models.inputs import Inputs
from torchparity.models.subject import Subject
from torchparity.results.failure import CaseFailed, Steps, is_out_of_memory
from torchparity.results.record import Stage, Status
from torchparity.verdict import probes, state, steadiness, witnesses
from torchparity.verdict.band import Band, Evidence, as_tensor, margin
from torchparity.verdict.observe import (
    ARGUMENT,
    GRADIENT,
    OUTPUT,
    Observation,
    nesting_encoders,
    observe,
    observe_as_is,
)

EXAMPLE = "example"
# A few elements say little about their noise, so a model with a small output is shaken more often.
_SMALL_OUTPUT, _SMALL_MODEL = 32, 2_000_000
# A layer may err by the margin at its largest value, but a shake moves it by the margin at a typical one, which is
# about this many times less. A ReLU that lies between the two can rightly flip, and takes its gradient along.
_EDGE_REACH = 8


@dataclass
class Answer:
    """The right answer to one input."""

    name: str
    inputs: Inputs
    containers: dict[str, str]
    values: dict[str, Band]
    effects: dict[str, Band]
    resized: tuple[str, int] | None = None  # the axis and its size


@dataclass
class Reference:
    subject: Subject
    grad_inputs: frozenset[str] = frozenset()
    example_output: Any = None
    answers: list[Answer] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)
    has_float64: bool = True
    notes: list[str] = field(default_factory=list)
    fingerprint: str = ""

    def observe(self, call: Callable[..., Any], inputs: Inputs) -> Observation:
        return observe(call, self.subject, inputs, self.grad_inputs)

    @property
    def writes_to_arguments(self) -> bool:
        return any(name.startswith(ARGUMENT) for name in self.answers[0].effects)

    @property
    def separable(self) -> list[str]:
        """The inputs that are the very tensor of an earlier one, where separate tensors would mean the same."""
        return self.subject.example.repeats() if self.subject.probes and not self.writes_to_arguments else []

    def responsive(self, *, effects: bool = True) -> dict[str, float]:
        """The outputs that can fail, each with its best sensitivity: above their noise, and not constant."""
        answers = [answer.values | (answer.effects if effects else {}) for answer in self.answers]
        # A constant output changes its shape with the batch too, which shows nothing.
        same_size = [bands for bands, answer in zip(answers, self.answers, strict=True) if not answer.resized]
        # Larger inputs may rise above noise that drowns the model's real ones.
        typical = [bands for bands, answer in zip(answers, self.answers, strict=True) if answer.name != probes.SCALED]
        found = {}
        for name, first in answers[0].items():
            best = min(bands[name].sensitivity for bands in typical if name in bands)
            others = (bands.get(name) for bands in same_size[1:])
            if best < 1 and any(not other or first.tells_apart(other) or other.tells_apart(first) for other in others):
                found[name] = best
        return found


def build(subject: Subject, steps: Steps) -> Reference:
    devices.true_float32()  # A model's own file often turns TF32 on, and its error would pass for rounding noise.
    reference = Reference(subject, fingerprint=_fingerprint(subject))
    with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN):
        first, second = _run_twice(reference)
    if difference := steadiness.difference(first, second, subject.precision):
        cause = "the model draws random numbers or keeps state between calls"
        raise CaseFailed(
            Status.EAGER_TWO_RUNS_DIFFER, Stage.EAGER, f"{difference} differs between two eager runs: {cause}"
        )
    reference.example_output = first.output
    if nesting_encoders(subject):
        with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN):
            nested = reference.observe(subject.module.__call__, subject.example)  # Unlike the module, left as it is.
        if steadiness.difference(first, nested, subject.precision):
            why = "with them it returns zeros at padded positions, which no export or compilation does"
            reference.notes.append(f"eager's TransformerEncoder ran without nested tensors: {why}")
    with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
        _add(reference, EXAMPLE, subject.example, first, repeat=second)
    del second
    for number, inputs in enumerate(subject.more_inputs, 2):
        with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN, f"on input {number}"):
            _add(reference, f"input {number}", inputs, reference.observe(subject.module, inputs))
    with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
        if subject.probes:
            _probe_values(reference, first)
        for bound in subject.axes:
            for size in bound.other_sizes(subject.example):
                inputs = bound.resize(subject.example, size)
                _probe(reference, first, name := f"{bound.axis.name} {size}", inputs, (bound.axis.name, size))
                if name in reference.dropped and size in (*bound.axis.sizes, bound.axis.max):
                    reference.notes.append(f"not checked at {name}, which was asked for: {reference.dropped[name]}")
    return reference


def _probe_values(reference: Reference, first: Observation) -> None:
    """Vary every input. One that keeps its value could be frozen into a graph, or be left out of it."""
    subject, example = reference.subject, reference.subject.example
    for name, inputs in probes.derive(example, subject.seed):
        _probe(reference, first, name, inputs)
    if reference.separable:
        _probe(reference, first, "drawn apart", probes.apart(example, subject.seed))

    def unvaried() -> list[str]:
        others = [answer.inputs.tensors() for answer in reference.answers[1:]]
        return [
            name
            for name, tensor in example.tensors().items()
            if tensor.numel() and all(state.identical(tensor, other.get(name, tensor)) for other in others)
        ]

    for name in unvaried():
        for label, inputs in probes.nudges(example, name, last_resort=False):
            if name in unvaried():
                _probe(reference, first, label, inputs)
    for name in example.tensors():
        for label, inputs in probes.nudges(example, name, last_resort=True):
            if not reference.responsive():
                _probe(reference, first, label, inputs)
    if left := unvaried():
        reference.notes.append(f"not varied, so a value frozen at export would go unseen: {', '.join(left[:8])}")


def _run_twice(reference: Reference) -> tuple[Observation, Observation]:
    subject = reference.subject

    def run(snapshot: state.Snapshot) -> Observation:
        return observe_as_is(subject.module, subject, subject.example, reference.grad_inputs, snapshot)

    if not subject.training:
        # Neither seed nor state is reset in between: no export can follow a model that depends on them.
        torch.manual_seed(subject.seed)
        with state.restored(subject.module) as snapshot:
            return run(snapshot), run(snapshot)
    floats = frozenset(name for name, tensor in subject.example.tensors().items() if tensor.is_floating_point())
    reference.grad_inputs = floats
    try:
        first = reference.observe(subject.module, subject.example)
    except RuntimeError as error:
        if floats == subject.grad_inputs or is_out_of_memory(error):
            raise
        reference.grad_inputs = subject.grad_inputs
        reference.notes.append(f"only inputs marked requires_grad get a gradient: {describe(error, 120)}")
        first = reference.observe(subject.module, subject.example)
    if not any(name.startswith(GRADIENT) for name in first.values):
        raise CaseFailed(Status.INCONCLUSIVE, Stage.EAGER, "no output has a gradient, so there is no training to check")
    return first, reference.observe(subject.module, subject.example)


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
        seen = reference.observe(reference.subject.module, inputs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reference.dropped[name] = f"eager raised {describe(error, 120)}"
        return
    for output, value in seen.values.items():
        if not _all_finite(value) and _all_finite(example.values.get(output)):
            reference.dropped[name] = f"{output} is not finite in eager"
            return
    _add(reference, name, inputs, seen, derived=True).resized = resized


def _all_finite(value: Any) -> bool:
    tensor = as_tensor(value)
    return tensor is None or not tensor.is_floating_point() or bool(tensor.float().isfinite().all())


def _add(
    reference: Reference,
    name: str,
    inputs: Inputs,
    seen: Observation,
    *,
    repeat: Observation | None = None,
    derived: bool = False,
) -> Answer:
    subject = reference.subject
    evidence = {key: Evidence(value, subject.precision) for key, value in (seen.values | seen.effects).items()}
    follow_gradients = [key for key in evidence if subject.training and not key.startswith(OUTPUT)]

    def testify(method: Callable[..., None], *runs: Observation, keys: Iterable[str] = evidence) -> None:
        found = [run.values | run.effects for run in runs]
        for key in keys:
            method(evidence[key], *(values.get(key) for values in found))

    if repeat:
        testify(Evidence.add_repeat, Observation(repeat.values))
    if exact := _float64(reference, inputs, seen):
        testify(Evidence.add_float64, exact)
    del exact
    size = margin(subject.precision) * torch.finfo(subject.precision).eps
    for draw in range(_draws(subject, seen)):
        if runs := _shaken(reference, inputs, size, draw):
            testify(Evidence.add_jitter, *runs)
    # In half precision the first shake flips plenty, and a wider one would bend smooth functions too.
    if follow_gradients and torch.finfo(subject.precision).bits > 16:
        del runs
        if runs := _shaken(reference, inputs, _EDGE_REACH * size, _draws(subject, seen)):
            testify(Evidence.add_edges, *runs, keys=follow_gradients)
    first = reference.answers[0].values if derived else {}
    bands = {
        key: evidence.pop(key).band(
            # A probe may push an output into a tail that the model's owner never uses.
            least_size=first[key].tiers[0][2] if key in first and first[key].tiers else 0.0,
            tolerance=subject.tolerance.relative if subject.tolerance else 0.0,
            jumps_spread=key in follow_gradients,
        )
        for key in list(evidence)
    }
    values, effects = ({key: bands[key] for key in group} for group in (seen.values, seen.effects))
    reference.answers.append(Answer(name, inputs, seen.containers, values, effects))
    return reference.answers[-1]


def _shaken(reference: Reference, inputs: Inputs, size: float, draw: int) -> list[Observation]:
    try:
        return [
            witnesses.jittered(reference.subject, inputs, reference.grad_inputs, way * size, draw) for way in (1, -1)
        ]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return []  # Shaken out of the model's domain. Fewer witnesses can only narrow the band.


def _float64(reference: Reference, inputs: Inputs, seen: Observation) -> Observation | None:
    if not reference.has_float64:
        return None
    try:
        exact = witnesses.in_float64(reference.subject, inputs, reference.grad_inputs)
        if exact.random_state == seen.random_state:
            return exact
        why = "it draws other random numbers"
    except Exception as error:
        why = describe(error, 120)
    reference.has_float64 = False
    reference.notes.append(f"the model does not run alike in float64 ({why}), so eager is the reference")
    return None


def _draws(subject: Subject, seen: Observation) -> int:
    sizes = [tensor.numel() for value in seen.values.values() if (tensor := as_tensor(value)) is not None]
    if min(sizes, default=_SMALL_OUTPUT) >= _SMALL_OUTPUT:
        return 1
    tensors = (*subject.module.parameters(), *subject.example.tensors().values())
    return 4 if sum(tensor.numel() for tensor in tensors) < _SMALL_MODEL else 2


def _fingerprint(subject: Subject) -> str:
    """Changes when a weight or the example does.

    Buffers are often computed, and then differ in their last bits from one processor to the next, so they count
    through a coarse sum. Those of a seeded model are left out: they follow from its arithmetic, which is under test.
    """
    total = hashlib.sha256()
    for tensor in (*subject.module.parameters(), *subject.example.tensors().values()):
        with suppress(RuntimeError, TypeError):  # quantised, or a subclass without storage
            total.update(state.raw_bytes(tensor))
    for buffer in () if subject.weights == "seeded" else subject.module.buffers():
        total.update(f"{float(buffer.detach().to_dense().float().abs().nan_to_num(0, 0, 0).sum()):.3g}".encode())
    return total.hexdigest()[:16]
