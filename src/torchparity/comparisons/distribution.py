"""Models that draw random numbers, on back ends that draw their own, as inductor does by default.

Both sides are sampled many times, and each statistic of a draw gets a two-sample Kolmogorov-Smirnov test. Its bound
holds for any distribution, and the false-alarm rate is shared among all the tests.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls import state, training
from torchparity.calls.observe import Observation, call_once, fresh, observe
from torchparity.calls.quantity import OUTPUT, Kind, Quantity
from torchparity.calls.trial import Trial
from torchparity.comparisons import suspects
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.comparisons.mismatches import Mismatches
from torchparity.comparisons.reference import answers
from torchparity.comparisons.reference.reference import Answer, Reference, all_finite
from torchparity.comparisons.reference.tolerance import Deviation, as_tensor
from torchparity.hardware import devices
from torchparity.models import tree
from torchparity.models.inputs import Calls, Inputs
from torchparity.results import signature
from torchparity.results.record import Stage, Status

FALSE_ALARM_RATE = 2e-6  # for all inputs together
_TYPICAL_INPUTS = 2
_RATE_FOR_ONE_INPUT = FALSE_ALARM_RATE / (_TYPICAL_INPUTS + suspects.MOST)
FEWEST_DRAWS, MOST_DRAWS = 128, 2000
_DRAWS_WORK = 3e8  # in the units of `Watch.work`
_MOST_TRAINING_WORK = 3e9  # for the fewest draws. A larger model is not compiled a second time.
_MOST_GRADIENTS = 6
_ENOUGH_AGREEING, _MOST_DISAGREEING, _MOST_SEEDS = 32, 3, 400  # Other draws get that far once in four million.
_KEPT, _TESTED_ALONE = 4096, 64  # elements of an output


class Distribution(Comparison):
    """For what the comparison by element has left to it, and for a compiler's own random kernels."""

    def __init__(self, sides: Sides) -> None:
        super().__init__(sides)
        self._trials: list[Trial] = []
        self._suspects = suspects.Suspects(sides.reference)

    def add(self, trial: Trial, got: Observation) -> None:
        is_typical = trial.is_thorough and trial.proposal.is_typical and len(trial.calls.inputs) == 1
        if is_typical and len(self._trials) < _TYPICAL_INPUTS:
            self._trials.append(trial)
        else:
            self._suspects.add(trial, got, [path for path, is_own in self.sides.own_draws.items() if is_own])

    def conclusions(self) -> Iterator[Conclusion]:
        return self.on([*self._trials, *self._suspects.trials])

    def on(self, trials: Sequence[Trial]) -> Iterator[Conclusion]:
        sides, reference = self.sides, self.reference
        paths = sorted(path for path, is_own in sides.own_draws.items() if is_own)
        if sides.backend and sides.backend.has_default:
            paths = reference.tensor_paths if self.loaded.training else sorted(reference.random)
        if not paths or not sides.backend:
            return
        if reference.state and not sides.backend.can_reset:
            reason = "the distribution of a model that also keeps state was not compared"
            yield Conclusion(paths[0], Finding.LEFT_OUT, reason)
            return
        if self.loaded.training and sides.runs_within(_MOST_TRAINING_WORK, 0, FEWEST_DRAWS) < FEWEST_DRAWS:
            reason = "the compiler's own random kernels were not checked, since the model is too large to sample often"
            yield Conclusion("the random kernels", Finding.LEFT_OUT, reason)
            return
        work, trials = (_DRAWS_WORK / 4, trials[:1]) if self.loaded.training else (_DRAWS_WORK, trials)
        count, found = sides.runs_within(work, FEWEST_DRAWS, MOST_DRAWS), Mismatches(sides)
        for trial in trials:
            with sides.steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
                eager = draw(reference, self.loaded.module, trial.inputs, count, lambda: None)
            attempt = sides.steps.attempt(Stage.RUN, Status.FAIL_TO_RUN, f"on input '{trial.name}'")
            with attempt, sides.backend.running(default=True) as call:
                got = draw(reference, call, trial.inputs, count, sides.backend.reset)
            wanted = {name: draws for name, draws in eager.items() if name.path not in sides.lacks}
            if self.loaded.training:
                wanted = {name: draws for name, draws in wanted.items() if (draws != draws[0]).any()}
            found.add(trial, compare(answers.of(reference, trial), wanted, got))
        yield from found.conclusions()
        self.notes[
            f"the back end draws its own random numbers, so {', '.join(paths[:6])} was compared by its "
            f"distribution over {count} draws, with a false-alarm rate below {FALSE_ALARM_RATE:g}"
        ] = None


def is_other_draw(sides: Sides, name: Quantity, deviation: Deviation) -> bool:
    """Whether a difference means only that the back end draws its own random numbers."""
    reference = sides.reference
    if name.kind != Kind.OUTPUT or name.path not in reference.random:
        return False
    if deviation.kind in (signature.DTYPE, signature.DTYPE_AND_VALUES, "structure", "not finite"):
        return False
    if deviation.kind == "shape" and name.path not in reference.random_shapes:
        return False
    if name.path not in sides.own_draws:
        sides.own_draws[name.path] = not _shares_draws(sides, name.path)
    return sides.own_draws[name.path]


def _shares_draws(sides: Sides, path: str) -> bool:
    """Whether, from seed after seed, the back end's output lies far nearer to eager's than another seed's does.

    With draws of its own, that happens for at most every second seed.
    """
    reference, name = sides.reference, Quantity(Kind.OUTPUT, path)
    if sides.backend is None:
        return True

    def output(function: Callable[..., Any], seed: int) -> torch.Tensor:
        seen = observe(function, replace(reference.loaded, seed=seed), reference.trials[0].calls)
        value = as_tensor(seen.values.get(name))
        return torch.empty(0) if value is None else value.reshape(-1).double().nan_to_num(0, 0, 0)

    agreeing, disagreeing, start = 0, 0, reference.loaded.seed
    previous = output(reference.loaded.module, start)
    for seed in range(start + 1, start + _MOST_SEEDS):
        eager = output(reference.loaded.module, seed)
        with sides.backend.running() as call:
            got = output(call, seed)
        if got.shape != eager.shape:
            disagreeing += 1
        elif previous.shape != eager.shape:
            agreeing += 1
        elif (moved := previous != eager).any():
            is_near = (got - eager).abs()[moved] < (previous - eager).abs()[moved] / 4
            agrees = bool(is_near.double().mean() > 0.7)
            agreeing, disagreeing = agreeing + agrees, disagreeing + (not agrees)
        if disagreeing > _MOST_DISAGREEING or agreeing >= _ENOUGH_AGREEING:
            break
        previous = eager
    return agreeing >= _ENOUGH_AGREEING


def settled_outputs(sides: Sides, got: Observation) -> set[str]:
    """Where the back end draws its own numbers, a single draw can show only that an output is finite."""
    own = {path for path, is_own in sides.own_draws.items() if is_own}
    return own - {name.path for name, value in got.values.items() if name.path in own and not all_finite(value)}


def _one_draw(reference: Reference, function: Callable[..., Any], inputs: Inputs) -> dict[Quantity, Any]:
    """The random outputs. In training, all outputs and the first gradients, whose way back passes every mask."""
    loaded = reference.loaded
    if not loaded.training:
        given = inputs.clone() if reference.writes_to_arguments else inputs
        leaves = tree.leaves(call_once(function, loaded, given), OUTPUT)
        return {Quantity(Kind.OUTPUT, path): leaves.get(path) for path in sorted(reference.random)}
    given, sources = fresh(inputs, reference.grad_inputs)
    sources |= {name: value for name, value in loaded.module.named_parameters() if value.requires_grad}
    output = call_once(function, loaded, given)
    gradients = list(training.gradients(loaded, output, Calls.single(inputs), sources, None).items())[:_MOST_GRADIENTS]
    values = {Quantity(Kind.OUTPUT, path): leaf for path, leaf in tree.leaves(output, OUTPUT).items()}
    for name, gradient in gradients:
        values[Quantity(Kind.GRADIENT, name)] = torch.zeros_like(sources[name]) if gradient is None else gradient
    return values


def draw(
    reference: Reference, function: Callable[..., Any], inputs: Inputs, count: int, reset: Callable[[], None]
) -> dict[Quantity, torch.Tensor]:
    """For each random quantity, a row of its elements for each draw. ``reset`` is for a model that has state."""
    loaded, rows = reference.loaded, dict[Quantity, list[torch.Tensor]]()
    devices.seed(loaded.seed + (1 if function is loaded.module else 2))
    with state.restored(loaded.module) as start, torch.set_grad_enabled(loaded.training):
        for _ in range(count):
            if reference.state:
                start.restore()
                reset()
            for name, leaf in _one_draw(reference, function, inputs).items():
                if (value := as_tensor(leaf)) is not None:
                    flat = value.detach().to_dense().reshape(-1)
                    if name.path in reference.random_shapes:
                        flat = torch.stack([flat.new_tensor(len(flat), dtype=torch.float64), flat.double().sum()])
                    rows.setdefault(name, []).append(flat[_kept(len(flat))].to("cpu", torch.float64, copy=True))
    alike = {name: row for name, row in rows.items() if len({len(each) for each in row}) == 1}
    return {name: torch.stack(row).nan_to_num(0, 1e30, -1e30) for name, row in alike.items() if len(row[0])}


def _kept(length: int) -> Any:
    """Short runs of neighbours, spread over the whole output."""
    if length <= _KEPT:
        return slice(None)
    return (
        torch.linspace(0, length - 64, _KEPT // 64, dtype=torch.float64).long()[:, None] + torch.arange(64)
    ).flatten()


def compare(
    answer: Answer, eager: dict[Quantity, torch.Tensor], got: dict[Quantity, torch.Tensor]
) -> dict[Quantity, Deviation]:
    """The outputs whose distributions differ."""
    found, tests, scores = {}, [], {}
    for name, ours in eager.items():
        theirs = got.get(name)
        if theirs is None or theirs.shape != ours.shape:
            found[name] = Deviation(math.inf, " changes its shape from draw to draw, unlike in eager", "shape")
        elif (theirs == theirs[0]).all() and len(ours.unique(dim=0)) > len(ours) / 2:
            found[name] = Deviation(math.inf, f" is the same in all {len(ours)} calls, but random in eager", "frozen")
        else:
            expected = answer.values[name]
            # Rounding alone would tell two sets of equal values apart.
            slack = 2 * expected.tiers[-1].allowed if expected.tiers else 0.0
            both = torch.cat([ours, theirs])
            places = torch.linspace(0, both.shape[1] - 1, min(both.shape[1], _TESTED_ALONE)).long().tolist()
            tests += [(name, f"element {place}", both[:, place], slack) for place in places]
            # Standardised by both sides together, which keeps the draws exchangeable.
            spread = both.std(0)
            scores[name] = ((both - both.mean(0)) / spread).where(spread > 1000 * slack, 0).nan_to_num(0)
            shape = getattr(expected.centre, "shape", ())
            tests += [(name, *each, 0.01) for each in _statistics(scores[name], shape)]
    for (one, first), (other, second) in itertools.combinations(scores.items(), 2):
        if first.shape == second.shape:
            tests.append((other, f"its correlation with {one}", (first * second).mean(1), 0.01))
    for name, what, values, slack in tests:
        ours, theirs = values.chunk(2)
        ratio = _distance(ours, theirs, slack) / math.sqrt(math.log(2 * len(tests) / _RATE_FOR_ONE_INPUT) / len(ours))
        if ratio > max(1, found[name].ratio if name in found else 1):
            figures = f"{theirs.mean():.3g} ± {theirs.std():.2g}, but {ours.mean():.3g} ± {ours.std():.2g} in eager"
            message = f" has another distribution over {len(ours)} draws: {what} is {figures}"
            found[name] = Deviation(ratio, message, "distribution")
    return found


def _statistics(scores: torch.Tensor, shape: tuple[int, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    """Over all elements of a draw, which shows much smaller errors than any one element does."""
    yield "its standardised mean", scores.mean(1)
    yield "its standardised variance", scores.square().mean(1)
    yield "its standardised absolute size", scores.abs().mean(1)
    whole = scores.shape[1] == math.prod(shape)
    grid = scores.view(len(scores), *shape) if whole else scores
    for dim in (dim for dim in range(1, grid.dim()) if grid.shape[dim] > 1):  # Noise may be shared along an axis.
        along = f" along dimension {dim - 1}" if whole else ""
        yield f"the correlation of neighbours{along}", (grid * grid.roll(1, dim)).flatten(1).mean(1)


def _distance(one: torch.Tensor, other: torch.Tensor, slack: float) -> float:
    """The largest gap between the two distribution functions, where values within ``slack`` count as equal."""
    one, other = one.sort().values, other.sort().values
    ranks = torch.arange(1, len(one) + 1)
    gaps = (ranks - torch.searchsorted(b, a + slack, right=True) for a, b in ((one, other), (other, one)))
    return max(float(gap.max()) for gap in gaps) / len(one)
