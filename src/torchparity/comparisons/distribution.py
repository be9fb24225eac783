"""Models that draw random numbers in inference, on back ends that cannot be given eager's draws.

Both sides are sampled many times, and each statistic of a draw gets a two-sample Kolmogorov-Smirnov test. Its bound
holds for any distribution, and the false-alarm rate is shared among all the tests.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls import state
from torchparity.calls.flow import Flow, Labels
from torchparity.calls.observe import Observation, call_once, observe
from torchparity.calls.quantity import OUTPUT, Kind, Quantity
from torchparity.comparisons.reference import determinism
from torchparity.comparisons.reference.reference import Answer, Reference
from torchparity.comparisons.reference.tolerance import Deviation, as_tensor
from torchparity.hardware import devices
from torchparity.models import tree
from torchparity.models.inputs import Calls, Inputs

FALSE_ALARM_RATE = 1e-6  # for one input
FEWEST_DRAWS, MOST_DRAWS = 128, 2000
_OTHER_SEEDS = 3
_KEPT, _TESTED_ALONE = 4096, 64  # elements of an output
_RANDOM = frozenset(["random"])


class _Draws(Flow):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Labels) -> tuple[Any, Labels]:
        before = devices.torch_random_state(self._device)
        result = func(*args, **kwargs)
        return result, labels if before == devices.torch_random_state(self._device) else _RANDOM


def find_random_outputs(reference: Reference, first: Observation) -> None:
    """By following the draws, since a rare choice may not show in a few runs. Other seeds find NumPy's draws too."""
    loaded = reference.loaded
    reference.observe(loaded.module, loaded.example, flow := _Draws(loaded.device))
    random, shapes = {name.path for name, labels in flow.outputs.items() if labels}, set()
    for seed in range(loaded.seed + 1, loaded.seed + 1 + _OTHER_SEEDS):
        other = observe(loaded.module, replace(loaded, seed=seed), Calls.single(loaded.example))
        for name, value in first.values.items():
            theirs = other.values.get(name)
            if determinism.difference(Observation({name: value}), Observation({name: theirs}), loaded.precision):
                random.add(name.path)
                shapes |= {name.path} if getattr(value, "shape", ()) != getattr(theirs, "shape", ()) else set()
    reference.random, reference.random_shapes = frozenset(random), frozenset(shapes)


def draw(
    reference: Reference, function: Callable[..., Any], inputs: Inputs, count: int, reset: Callable[[], None] | None
) -> dict[str, torch.Tensor]:
    """For each random output, a row of its first elements for each draw. ``reset`` is for a model that has state."""
    loaded, rows = reference.loaded, {path: list[torch.Tensor]() for path in sorted(reference.random)}
    devices.seed(loaded.seed + (1 if function is loaded.module else 2))
    with state.restored(loaded.module) as start, torch.no_grad():
        for _ in range(count):
            if reset:
                start.restore()
                reset()
            given = inputs.clone() if reference.writes_to_arguments else inputs
            leaves = tree.leaves(call_once(function, loaded, given), OUTPUT)
            for path, row in rows.items():
                if (value := as_tensor(leaves.get(path))) is not None:
                    flat = value.reshape(-1)
                    if path in reference.random_shapes:
                        flat = torch.stack([flat.new_tensor(len(flat), dtype=torch.float64), flat.double().sum()])
                    row.append(flat[_kept(len(flat))].to("cpu", torch.float64, copy=True))
    alike = {path: row for path, row in rows.items() if row and len({len(each) for each in row}) == 1}
    return {path: torch.stack(row).nan_to_num(0, 1e30, -1e30) for path, row in alike.items() if len(row[0])}


def _kept(length: int) -> Any:
    """Short runs of neighbours, spread over the whole output."""
    if length <= _KEPT:
        return slice(None)
    return (
        torch.linspace(0, length - 64, _KEPT // 64, dtype=torch.float64).long()[:, None] + torch.arange(64)
    ).flatten()


def compare(answer: Answer, eager: dict[str, torch.Tensor], got: dict[str, torch.Tensor]) -> dict[Quantity, Deviation]:
    """The outputs whose distributions differ."""
    found, tests, scores = {}, [], {}
    for path, ours in eager.items():
        name, theirs = Quantity(Kind.OUTPUT, path), got.get(path)
        if theirs is None or theirs.shape != ours.shape:
            found[name] = Deviation(math.inf, " changes its shape from draw to draw, unlike in eager", "shape")
        elif (theirs == theirs[0]).all() and len(ours.unique(dim=0)) > len(ours) / 2:
            found[name] = Deviation(math.inf, f" is the same in all {len(ours)} calls, but random in eager", "frozen")
        else:
            expected = answer.values[name]
            # Rounding alone would tell two sets of equal values apart.
            slack = 2 * expected.tiers[-1][1] if expected.tiers else 0.0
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
        ratio = _distance(ours, theirs, slack) / math.sqrt(math.log(2 * len(tests) / FALSE_ALARM_RATE) / len(ours))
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
