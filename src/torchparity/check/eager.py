"""Running the eager model on the given and the derived inputs, to build its reference."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import torch

from torchparity.calls import chunks, saved, state
from torchparity.calls.observe import Observation, nesting_encoders, observe
from torchparity.calls.quantity import Kind
from torchparity.common.errors import UsageError, describe
from torchparity.comparisons import distribution
from torchparity.comparisons.reference import answers, determinism
from torchparity.comparisons.reference.reference import EXAMPLE, INVALID, Reference
from torchparity.hardware import devices
from torchparity.measure import memory
from torchparity.models import fingerprint
from torchparity.models.inputs import Calls, Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.probes import derived, sizes
from torchparity.results.failure import CaseFailed, Steps, is_out_of_memory
from torchparity.results.record import Stage, Status

_MOST_GROUPS = 8
_STATEFUL_CALLS, _RECURRENT_CALLS = 4, 8


def build(loaded: LoadedModel, steps: Steps) -> Reference:
    devices.true_float32()  # A model's own file often turns TF32 on, and its error would pass for rounding noise.
    reference, example = Reference(loaded, fingerprint=_fingerprint(loaded)), Calls.single(loaded.example)
    reference.notes += loaded.notes
    reference.unchecked += loaded.generation.unchecked if loaded.generation else []
    reference.has_float64 = not loaded.is_statistical
    with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
        if not loaded.accepts(loaded.example):
            raise UsageError("the target's `valid` rejects the target's own example")
        from_file = dict([saved.load(Path(loaded.saved_input), loaded)] if loaded.saved_input else [])
    with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN):
        first = _first_run(reference)
        second = reference.observe(loaded.module, example)
        if difference := determinism.difference(first, second, loaded.precision):
            why = "it uses a generator of its own or the clock, or keeps state outside the module"
            detail = f"{difference} differs between two eager runs from the same seed and state: {why}"
            raise CaseFailed(Status.EAGER_TWO_RUNS_DIFFER, Stage.EAGER, detail)
        if reference.random_state and not loaded.training:
            distribution.find_random_outputs(reference, first)
        _note_nested_tensors(reference, first)
    reference.example_output = first.output
    with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
        reference.add(answers.derive(reference, EXAMPLE, example, first, repeat=second))
    del first, second
    given = {f"input {number}": Calls.single(inputs) for number, inputs in enumerate(loaded.more_inputs, 2)}
    for name, calls in (from_file | given | dict(loaded.sequences)).items():
        with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN, f"on {name}"):
            seen = reference.observe(loaded.module, calls)
            reference.add(answers.derive(reference, name, calls, seen, is_generated=name in from_file))
            if name in from_file or name in given:
                reference.answers[-1].resized = sizes.changed(loaded, calls.inputs[0])
    with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
        if loaded.probes:
            _derive_values(reference)
        _add_later_calls(reference)
        for bound in () if loaded.is_statistical else loaded.axes:
            for size in bound.other_sizes(loaded.example):
                resized, name = {bound.axis.name: size}, f"{bound.axis.name} {size}"
                if not loaded.probes and any(answer.resized == resized for answer in reference.answers):
                    continue  # The target wants no generated values, and gives an input of this size itself.
                _derive(reference, name, sizes.resized(loaded, resized), resized)
                if name in reference.dropped and bound.was_asked_for(size):
                    reference.unchecked.append(f"not checked at {name}, which was asked for: {reference.dropped[name]}")
    if sum(tensor.data.numel() for tensor in state.weights(loaded.module)) >= chunks.LARGE:
        memory.return_freed()  # The freed float64 weights would otherwise add to the exporter's peak.
    return reference


def _first_run(reference: Reference) -> Observation:
    loaded = reference.loaded

    def run() -> Observation:
        return observe(loaded.module, loaded, Calls.single(loaded.example), reference.grad_inputs, with_changes=True)

    floats = frozenset(name for name, tensor in loaded.example.tensors().items() if tensor.is_floating_point())
    reference.grad_inputs = floats if loaded.training else frozenset()
    try:
        first = run()
    except RuntimeError as error:
        if not loaded.training or floats == loaded.grad_inputs or is_out_of_memory(error):
            raise
        reference.grad_inputs = loaded.grad_inputs
        reference.notes.append(f"only inputs marked requires_grad get a gradient: {describe(error, 120)}")
        first = run()
    if loaded.training and not any(name.kind == Kind.GRADIENT for name in first.values):
        raise CaseFailed(Status.INCONCLUSIVE, Stage.EAGER, "no output has a gradient, so there is no training to check")
    after = devices.random_state(loaded.device)
    devices.seed(loaded.seed)
    reference.random_state = None if after == devices.random_state(loaded.device) else after
    reference.changed = next(iter(first.changes), [])
    return first


def _note_nested_tensors(reference: Reference, first: Observation) -> None:
    loaded = reference.loaded
    if nesting_encoders(loaded):
        nested = reference.observe(loaded.module.__call__, loaded.example)  # Unlike the module, left as it is.
        if determinism.difference(first, nested, loaded.precision):
            why = "with them it returns zeros at padded positions, which no export or compilation does"
            reference.notes.append(f"eager's TransformerEncoder ran without nested tensors: {why}")


def _derive_values(reference: Reference) -> None:
    """Vary every input. One that keeps its value could be frozen into a graph, or be left out of it."""
    loaded, example = reference.loaded, reference.loaded.example
    for name, inputs in derived.derive(example, loaded.seed):
        _derive(reference, name, inputs)
    for name, inputs in derived.nearby(example, loaded.seed) if INVALID in reference.dropped.values() else ():
        _derive(reference, name, inputs)
    if reference.separable:
        _derive(reference, "drawn apart", derived.apart(example, loaded.seed))

    def unvaried() -> list[str]:
        others = [answer.inputs.tensors() for answer in reference.answers[1:]]
        return [
            name
            for name, tensor in example.tensors().items()
            if tensor.numel() and all(state.identical(tensor, other.get(name, tensor)) for other in others)
        ]

    for names in _groups(unvaried()):
        for label, inputs in derived.nudges(example, names, last_resort=False):
            if set(names) & set(unvaried()):
                _derive(reference, label, inputs)
    for names in _groups(list(example.tensors())):
        for label, inputs in derived.nudges(example, names, last_resort=True):
            if reference.responsive():
                break
            _derive(reference, label, inputs)
    if left := unvaried():
        reference.notes.append(f"not varied, so a value frozen at export would go unseen: {', '.join(left[:8])}")


def _groups(names: list[str]) -> list[list[str]]:
    """Each input alone, if there are few. With many, that would take time with the square of their number."""
    return [names[start::_MOST_GROUPS] for start in range(min(len(names), _MOST_GROUPS))]


def _derive(reference: Reference, name: str, inputs: Inputs, resized: Mapping[str, int] | None = None) -> None:
    """Add a derived input, unless it is nothing new or lies outside the model's domain."""
    tensors = inputs.tensors().values()
    for answer in reference.answers:
        known = answer.inputs.tensors().values()
        if len(known) == len(tensors) and all(map(state.identical, known, tensors)):
            return
    seen, why_not = reference.try_eager(calls := Calls.single(inputs))
    if seen is None:
        reference.dropped[name] = why_not
        return
    reference.add(answers.derive(reference, name, calls, seen, is_generated=True)).resized = resized or {}


def in_a_row(reference: Reference, count: int) -> Calls:
    """Calls that take turns among the inputs which have the example's shapes."""

    def shapes(inputs: Inputs) -> list[object]:
        return [tensor.shape for tensor in inputs.tensors().values()]

    loaded = reference.loaded
    single = (a.inputs for a in reference.answers if len(a.calls.inputs) == 1 and a.name != derived.SCALED)
    pool = [inputs for inputs in single if shapes(inputs) == shapes(loaded.example)]
    return Calls(tuple(itertools.islice(itertools.cycle(pool), count)), loaded.feedback)


def _add_later_calls(reference: Reference) -> None:
    """For a model that is recurrent, keeps state or draws random numbers, one call does not tell enough."""
    loaded = reference.loaded
    if not loaded.feedback and (loaded.training or loaded.generation or not (reference.changed or reference.random)):
        return
    why_not = ""
    for count in range((loaded.feedback_calls or _RECURRENT_CALLS) if loaded.feedback else _STATEFUL_CALLS, 1, -2):
        seen, why_not = reference.try_eager(calls := in_a_row(reference, count))
        if seen is None:
            continue
        if reference.changed:
            _find_state(reference, calls)
        if loaded.feedback or reference.is_stateful or reference.random:
            reference.add(answers.derive(reference, f"{count} calls in a row", calls, seen))
        return
    if loaded.feedback:
        raise CaseFailed(Status.EAGER_FAIL_TO_RUN, Stage.REFERENCE, f"on a second call, with feedback: {why_not}")
    reference.unchecked.append(f"later calls were not checked: {why_not}")


def _find_state(reference: Reference, calls: Calls) -> None:
    """A cache is filled once and changes no output. All else that a call changes is state."""
    loaded = reference.loaded
    independent = Calls(calls.inputs)
    together = observe(loaded.module, loaded, independent, reference.grad_inputs, with_changes=True)
    alone = reference.observe(loaded.module, calls.inputs[-1])
    last = {name._replace(call=1): value for name, value in together.values.items() if name.call == len(calls.inputs)}
    reference.is_stateful = any(
        determinism.difference(Observation({name: value}), Observation({name: last.get(name)}), loaded.precision)
        for name, value in alone.values.items()
        if name.path not in reference.random
    )
    later = list(dict.fromkeys(itertools.chain(*together.changes[1:])))
    reference.changed = list(dict.fromkeys([*reference.changed, *later]))
    reference.state = later or (reference.changed if reference.is_stateful else [])


def _total_size(tensor: torch.Tensor) -> float:
    return sum(float(chunk.float().abs().nan_to_num(0, 0, 0).sum()) for (chunk,) in chunks.split(tensor))


def _fingerprint(loaded: LoadedModel) -> str:
    """Changes when a weight or the example does.

    Buffers are often computed, and then differ in their last bits from one processor to the next, so they count
    through a coarse sum. Those of a seeded model are left out: they follow from its arithmetic, which is under test.
    """
    buffers = () if loaded.weights == "seeded" else loaded.module.buffers()
    sums = (f"{_total_size(buffer.detach().to_dense()):.3g}".encode() for buffer in buffers)
    return fingerprint.of_values([*loaded.module.parameters(), *loaded.example.tensors().values(), *sums])
