"""Running the eager model on its example, to find out whether it gives a reference, and of what."""

import torch

from torchparity.calls import chunks, state
from torchparity.calls.observe import Observation, observe
from torchparity.calls.quantity import OUTPUT, Kind
from torchparity.common.errors import UsageError, describe, unknown
from torchparity.comparisons.reference import determinism, randomness
from torchparity.comparisons.reference.reference import Reference, all_finite
from torchparity.comparisons.reference.tolerance import as_tensor, is_double
from torchparity.hardware import devices
from torchparity.models import fingerprint
from torchparity.models.inputs import Calls
from torchparity.models.loaded import LoadedModel
from torchparity.results.failure import CaseFailed, Steps, is_out_of_memory
from torchparity.results.record import Stage, Status


def build(loaded: LoadedModel, steps: Steps) -> Reference:
    devices.true_float32()  # A model's own file often turns TF32 on, and its error would pass for rounding noise.
    reference = Reference(loaded, fingerprint=_fingerprint(loaded), notes=list(loaded.notes))
    with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
        if not loaded.accepts(loaded.example):
            raise UsageError("the target's `valid` rejects the target's own example")
    with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN):
        first = _first_run(reference)
        second = reference.observe(loaded.module, loaded.example)
        if difference := determinism.difference(first, second, loaded.precision):
            why = "it uses a generator of its own or the clock, or keeps state outside the module"
            detail = f"{difference} differs between two eager runs from the same seed and state: {why}"
            raise CaseFailed(Status.EAGER_TWO_RUNS_DIFFER, Stage.EAGER, detail)
        if reference.random_state and not loaded.training:
            randomness.find_random_outputs(reference, first)
    reference.first_answer = second
    reference.unlike_runs = None if _are_identical(first, second) else (first, second)
    outputs = {name.path: value for name, value in first.values.items() if name.kind == Kind.OUTPUT}
    reference.example_output, reference.output_paths = first.output, list(outputs)
    reference.tensor_paths = [path for path, value in outputs.items() if isinstance(value, torch.Tensor | float)]
    reference.not_finite = frozenset(name for name, value in first.values.items() if not all_finite(value))
    is_narrow = loaded.precision != torch.float64 and loaded.finest == torch.float64 and not loaded.requirements
    reference.widens = is_narrow and any(map(is_double, outputs.values()))
    reference.writes_to_arguments = any(name.kind == Kind.ARGUMENT for name in first.effects)
    with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
        reference.chosen_outputs = [path for name in loaded.outputs for path in _named(name, reference.output_paths)]
    return reference


def _are_identical(first: Observation, second: Observation) -> bool:
    others = second.values | second.effects
    pairs = ((as_tensor(value), as_tensor(others.get(name))) for name, value in (first.values | first.effects).items())
    return all(one is None or other is None or state.identical(one, other) for one, other in pairs)


def _named(name: str, paths: list[str]) -> list[str]:
    """The output of this name, or all outputs inside it."""
    for whole in (name, f"{OUTPUT}.{name}", f"{OUTPUT}[{name}]"):
        if found := [path for path in paths if path == whole or path.startswith((f"{whole}.", f"{whole}["))]:
            return found
    raise unknown("output", name, [path.removeprefix(f"{OUTPUT}.") for path in paths])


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
    if loaded.training and not any(name.kind == Kind.GRADIENT for name in first.with_gradient):
        raise CaseFailed(Status.INCONCLUSIVE, Stage.EAGER, "no output has a gradient, so there is no training to check")
    after = devices.random_state(loaded.device)
    devices.seed(loaded.seed)
    reference.random_state = None if after == devices.random_state(loaded.device) else after
    reference.changed = next(iter(first.changes), [])
    return first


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
