"""The right answer to one input: the model's values in float64, with a tolerance from runs with honest errors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch

from torchparity.calls import chunks
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind, Quantity
from torchparity.calls.trial import EXAMPLE, Trial
from torchparity.comparisons.reference import slices
from torchparity.comparisons.reference.noise import Errors
from torchparity.comparisons.reference.recording import Chooser
from torchparity.comparisons.reference.reference import Answer, Reference
from torchparity.comparisons.reference.runs import Runs
from torchparity.comparisons.reference.slices import Profile
from torchparity.comparisons.reference.spread import Spread
from torchparity.comparisons.reference.tolerance import Expected, as_tensor, coarsest, is_double
from torchparity.models.loaded import LoadedModel

# A few elements say little about their errors, so a model with a small output gets more runs.
_SMALL_OUTPUT, _SMALL_MODEL = 32, 2_000_000
# A layer may err by the margin at its largest value, but a run with errors moves it by the margin at a typical one,
# which is about this many times less. A ReLU between the two can rightly flip, and takes its gradient along.
_EDGE_REACH = 8
# Where eager computes in a finer type than the back end, its own error says nothing, and the run with errors takes its
# place. True rounding to float16 moves a transformer's output about 3/4 as far, and gets the usual margin of 4.
_LOWERED_REACH = 3
# A small row of a gradient is often what a cancellation leaves, and a fused backward pass cancels in its own way.
_ROW_REACH = 64
_CAREFUL_DRAWS = 6
_TYPICAL_INPUTS = 4
_FORWARD = (Kind.OUTPUT, Kind.ARGUMENT, Kind.BUFFER)


def of(reference: Reference, trial: Trial) -> Answer:
    """The answers to the thorough probes' inputs are kept for the next back end."""
    if trial.name in reference.answers:
        return reference.answers[trial.name]
    answer = derive(reference, trial)
    return reference.add(answer) if trial.is_thorough else answer


def derive(reference: Reference, trial: Trial, chooser: Chooser | None = None, *, is_careful: bool = False) -> Answer:
    """``chooser`` makes other choices than eager. A careful answer rests on more runs for each column and channel."""
    loaded, runs = reference.loaded, Runs(reference, trial.calls, chooser)
    seen = runs.recorded if runs.recorded and (chooser or runs.recording.sites) else trial.eager
    found = seen.values | seen.effects
    precisions = _precisions(loaded, runs, found)
    spreads = {name: Spread(value, precisions[name]) for name, value in found.items()}
    # A ReLU that flips moves many gradients at once, and through them all that follows a step.
    backward = [name for name in found if loaded.training and name.kind not in _FORWARD]

    def collect(method: Callable[..., None], names: Iterable[Quantity], *observations: Observation | None) -> None:
        values = [each.values | each.effects for each in observations if each]
        for name in names if len(values) == len(observations) else ():
            method(spreads[name], *(each.get(name) for each in values))

    if trial.name == EXAMPLE and reference.unlike_runs and not chooser:
        collect(Spread.add_repeat, found, *reference.unlike_runs)
    collect(Spread.add_float64, found, runs.in_float64())
    draws = _draws(loaded, seen)
    widened = [name for name in found if _is_widened(loaded, found[name], precisions[name])]
    for draw in range(draws):
        collect(Spread.add_noisy, found.keys() - widened, runs.with_errors(Errors(draw)))
        if widened:
            collect(Spread.add_noisy, widened, runs.with_errors(Errors(draw, of_inputs=0, in_casts=True)))
    if backward:
        # In half precision the usual errors flip plenty, and wider ones would bend smooth functions too.
        is_half = torch.finfo(coarsest(precisions[name] for name in backward)).bits == 16
        size = 1 if is_half else _EDGE_REACH
        up, down = (runs.with_errors(Errors(draws, way * size, of_inputs=1), repeats_choices=False) for way in (1, -1))
        collect(Spread.add_flips if is_half else Spread.add_jumps, backward, up, down)
    usual = of(reference, reference.trials[0]).values if trial.proposal.is_generated else {}
    reach = _LOWERED_REACH if loaded.stated_precision else 1
    expected = {
        name: spread.expected(_least_size(usual.get(name._replace(call=1))), reach) for name, spread in spreads.items()
    }
    uneven = {}
    for name in (name for name in found if name not in backward or _has_own_rows(name, precisions[name])):
        scales = slices.scales_of(expected[name], _typical_scales(reference, name), trial.proposal.is_generated)
        if slices.are_uneven(expected[name], scales, precisions[name]):
            uneven[name] = scales
    # Nearly every model has an uneven gradient, so only a mismatch there pays for more runs.
    has_tails = any(is_careful or name not in backward for name in uneven)
    for draw in range(_CAREFUL_DRAWS if is_careful else draws) if has_tails else ():
        for way in (1, -1) if is_careful else (1,):
            collect(Spread.add_tails, uneven, runs.with_errors(Errors(100 + draw, way, in_tails=True)))
    for name, scales in uneven.items():
        expected[name] = spreads[name].by_slice(expected[name], scales, _ROW_REACH if name in backward else reach)
    if loaded.loss_limit and trial.proposal.is_users_own:
        for name in (name for name in found if name.kind == Kind.OUTPUT):
            expected[name] = expected[name].limited(loaded.loss_limit, _typical_size(reference, name))
    if loaded.tolerance:
        expected = {name: value.accepting(loaded.tolerance.relative) for name, value in expected.items()}
    values, effects = ({name: expected[name] for name in group} for group in (seen.values, seen.effects))
    precision = coarsest(precisions.values()) if precisions else loaded.precision
    return Answer(trial.name, trial.calls, seen.containers, values, effects, precision)


def _precisions(loaded: LoadedModel, runs: Runs, found: Mapping[Quantity, object]) -> dict[Quantity, torch.dtype]:
    """What was not followed, such as a side effect, gets the coarsest precision that the model has."""
    followed = runs.recording.precisions if runs.recorded else {}
    if not loaded.is_mixed:
        followed = {name: kind for name, kind in followed.items() if _is_widened(loaded, found.get(name), kind)}
    return {name: coarsest([followed.get(name, loaded.precision), loaded.finest]) for name in found}


def _is_widened(loaded: LoadedModel, value: object, precision: torch.dtype) -> bool:
    """Whether it is computed wholly in float64 from narrower inputs, which are then exact."""
    return loaded.precision != precision == torch.float64 and is_double(value)


def _has_own_rows(name: Quantity, precision: torch.dtype) -> bool:
    """In half precision so many ReLUs flip that no run tells which rows of a gradient they may move."""
    return name.kind == Kind.GRADIENT and torch.finfo(precision).bits > 16


def _least_size(on_example: Expected | None) -> float:
    """A generated input may push an output into a tail that the model's owner never uses."""
    return on_example.tiers[0].size if on_example and on_example.tiers else 0.0


def _typical_scales(reference: Reference, name: Quantity) -> Profile:
    """The largest size of each slice over the first inputs, which tells one that is small by nature from chance."""
    if reference.typical_scales is None:
        reference.typical_scales = {}
        for trial in _typical_trials(reference):
            for each, value in (trial.eager.values | trial.eager.effects).items():
                if each.kind in _FORWARD:
                    slices.include(reference.typical_scales.setdefault(each._replace(call=1), {}), value)
    return reference.typical_scales.get(name._replace(call=1), {})


def _typical_size(reference: Reference, name: Quantity) -> float:
    """A single score may be near zero by chance."""
    if reference.typical_sizes is None:
        reference.typical_sizes = {}
        for trial in _typical_trials(reference):
            for each, value in trial.eager.values.items():
                tensor, first = as_tensor(value), each._replace(call=1)
                if tensor is not None and tensor.is_floating_point() and tensor.numel():
                    size = chunks.largest(lambda chunk: chunk, slices.magnitudes(tensor))
                    reference.typical_sizes[first] = max(reference.typical_sizes.get(first, 0), size)
    return reference.typical_sizes.get(name._replace(call=1), 0)


def _typical_trials(reference: Reference) -> list[Trial]:
    return [replace(trial) for trial in reference.trials if trial.proposal.is_typical][:_TYPICAL_INPUTS]


def _draws(loaded: LoadedModel, seen: Observation) -> int:
    sizes = [tensor.numel() for tensor in map(as_tensor, seen.values.values()) if tensor is not None]
    if min(sizes, default=_SMALL_OUTPUT) >= _SMALL_OUTPUT:
        return 1
    tensors = (*loaded.module.parameters(), *loaded.example.tensors().values())
    return 4 if sum(tensor.numel() for tensor in tensors) < _SMALL_MODEL else 2
