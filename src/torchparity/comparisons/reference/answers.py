"""The right answer to one input: eager's values, with a tolerance from other runs of the same model."""

from collections.abc import Callable, Iterable

import torch

from torchparity.calls.flow import Monitor
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind, Quantity
from torchparity.calls.trial import EXAMPLE, Trial
from torchparity.common.errors import describe
from torchparity.comparisons.reference import noise, precision
from torchparity.comparisons.reference.reference import Answer, Reference
from torchparity.comparisons.reference.spread import Noise
from torchparity.comparisons.reference.tolerance import as_tensor, margin
from torchparity.hardware import devices
from torchparity.models.inputs import Calls
from torchparity.models.loaded import LoadedModel
from torchparity.results.failure import is_out_of_memory

# A few elements say little about their noise, so a model with a small output is perturbed more often.
_SMALL_OUTPUT, _SMALL_MODEL = 32, 2_000_000
# A layer may err by the margin at its largest value, but a perturbation moves it by the margin at a typical one,
# which is about this many times less. A ReLU between the two can rightly flip, and takes its gradient along.
_EDGE_REACH = 8


def of(reference: Reference, trial: Trial) -> Answer:
    """The answers to the thorough probes' inputs are kept for the next back end."""
    if trial.name in reference.answers:
        return reference.answers[trial.name]
    repeat = reference.run_eager(trial.calls) if trial.name == EXAMPLE else None
    is_generated = trial.proposal.is_generated
    answer = derive(reference, trial.name, trial.calls, trial.eager, repeat=repeat, is_generated=is_generated)
    return reference.add(answer) if trial.is_thorough else answer


def derive(
    reference: Reference,
    name: str,
    calls: Calls,
    seen: Observation,
    *,
    repeat: Observation | None = None,
    is_generated: bool = False,
    monitor: Callable[[], Monitor | None] = lambda: None,
) -> Answer:
    """``seen`` is eager's run, and ``repeat`` a second one. Every other run gets a ``monitor``, if ``seen`` had one."""
    loaded, found = reference.loaded, seen.values | seen.effects
    precisions = precision.of_quantities(loaded, calls, list(found))
    noises = {key: Noise(value, precisions[key]) for key, value in found.items()}
    follow_gradients = [key for key in noises if loaded.training and key.kind != Kind.OUTPUT]

    def collect(method: Callable[..., None], runs: list[Observation], keys: Iterable[Quantity]) -> None:
        values = [run.values | run.effects for run in runs]
        for key in keys if runs else ():
            method(noises[key], *(each.get(key) for each in values))

    def perturbed(size: float, draw: int) -> list[Observation]:
        try:
            ways = ((s, monitor() or noise.Sums(s, is_generated)) for s in (size, -size))
            return [noise.perturbed(loaded, calls, reference.grad_inputs, s, draw, watcher) for s, watcher in ways]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return []  # Perturbed out of the model's domain. Fewer runs can only narrow the tolerance.

    collect(Noise.add_repeat, [Observation(repeat.values)] if repeat else [], noises)
    # In float64, the same seed gives other draws.
    fixed = [
        key for key in noises if not reference.random or (key.kind == Kind.OUTPUT and key.path not in reference.random)
    ]
    collect(Noise.add_float64, _float64(reference, calls, monitor(), is_generated), fixed)
    for kind in set(precisions.values()) if loaded.perturb else ():
        keys, size = [key for key in noises if precisions[key] == kind], margin(kind) * torch.finfo(kind).eps
        for draw in range(_draws(loaded, seen)):
            collect(Noise.add_perturbed, perturbed(size, draw), keys)
        # In half precision the first perturbation flips plenty, and a wider one would bend smooth functions too.
        if (keys := [key for key in keys if key in follow_gradients]) and torch.finfo(kind).bits > 16:
            collect(Noise.add_edges, perturbed(_EDGE_REACH * size, _draws(loaded, seen)), keys)

    def least_size(key: Quantity) -> float:
        """A generated input may push an output into a tail that the model's owner never uses."""
        usual = of(reference, reference.trials[0]).values.get(key._replace(call=1)) if is_generated else None
        return usual.tiers[0][2] if usual and usual.tiers else 0.0

    tolerance = loaded.tolerance.relative if loaded.tolerance else 0.0
    expected = {
        key: noises.pop(key).expected(
            least_size=least_size(key), tolerance=tolerance, jumps_spread=key in follow_gradients
        )
        for key in list(noises)
    }
    values, effects = ({key: expected[key] for key in group} for group in (seen.values, seen.effects))
    coarsest = max(precisions.values(), key=lambda kind: torch.finfo(kind).eps, default=loaded.precision)
    return Answer(name, calls, seen.containers, values, effects, coarsest, is_generated)


def draws_alike(before: devices.RandomState, eager: devices.RandomState, exact: devices.RandomState) -> bool:
    """Whether a float64 run drew eager's random numbers, given the generators' states at the start and after each.

    A GPU's generator moves on by the same amount for both, and yet gives them other dropout masks.
    """
    return eager.cpu == exact.cpu and eager.accelerator == before.accelerator


def _float64(reference: Reference, calls: Calls, monitor: Monitor | None, is_generated: bool) -> list[Observation]:
    if not reference.has_float64:
        return []
    loaded = reference.loaded
    try:
        exact = noise.in_float64(loaded, calls, reference.grad_inputs, monitor)
        if reference.answers or reference.random or reference.random_state is None:
            return [exact]
        after = devices.random_state(loaded.device)
        devices.seed(loaded.seed)
        if draws_alike(devices.random_state(loaded.device), reference.random_state, after):
            return [exact]
        why = "it draws other random numbers"
    except Exception as error:
        why = describe(error, 120)
    if not is_generated:
        reference.has_float64 = False
        reference.notes.append(f"the model does not run alike in float64 ({why}), so eager is the reference")
    return []


def _draws(loaded: LoadedModel, seen: Observation) -> int:
    sizes = [tensor.numel() for value in seen.values.values() if (tensor := as_tensor(value)) is not None]
    if min(sizes, default=_SMALL_OUTPUT) >= _SMALL_OUTPUT:
        return 1
    tensors = (*loaded.module.parameters(), *loaded.example.tensors().values())
    return 4 if sum(tensor.numel() for tensor in tensors) < _SMALL_MODEL else 2
