"""Where ties allow too many answers to try them all: whether the back end's answer could be one of them."""

import functools

import torch

from torchparity.calls.quantity import Quantity
from torchparity.comparisons.choices import orders
from torchparity.comparisons.choices.alternatives import Alternatives, Choices, Run
from torchparity.comparisons.reference.tolerance import as_tensor

_RANDOM_RUNS = 12
_FEW_VALUES = 4  # If an element takes no more in the random runs, those are taken to be all that it can take.
_RANGE = 4  # times the farthest that the random runs have moved an output


def could_be_admissible(alternatives: Alternatives, closest: Run) -> bool:
    """By runs with choices at random. ``closest`` is the run that the search for a match ended with."""
    # Against a finer reference so many values flip at once that a search can end without having tried them all.
    is_finished, flips = alternatives.budget > 0 and not alternatives.is_lowered, alternatives.flips
    generator, runs = torch.Generator().manual_seed(0), []
    for number in range(1, _RANDOM_RUNS + 1):
        picks = [torch.rand(len(each), generator=generator) < number / (_RANDOM_RUNS + 1) for each in flips]
        some = tuple(each[picked] for each, picked in zip(flips, picks, strict=True) if picked.any())
        if run := alternatives.run(Choices(rule=functools.partial(orders.at_random, generator), flips=some)):
            runs.append(run)
    wrong = [name for name, mask in closest.wrong.items() if mask.any()]
    return bool(wrong and runs) and all(_could_give(alternatives, closest, runs, name, is_finished) for name in wrong)


def _could_give(alternatives: Alternatives, closest: Run, runs: list[Run], name: Quantity, is_finished: bool) -> bool:
    """The wrong elements must be ones that ties move, within their range, and must have many possible values."""
    ours, got = closest.value(name), as_tensor(alternatives.got[name])
    assert ours is not None and got is not None
    others = [values for run in runs if (values := run.value(name)) is not None]
    if any(values.shape != ours.shape for values in others):
        return bool(got.isfinite().all())
    if got.shape != ours.shape:
        return False
    wrong, expected = closest.wrong[name], alternatives.compared[name]
    moved = torch.stack([alternatives.moved(closest, run, name).expand(wrong.shape) for run in runs]).any(0)
    if (wrong & ~moved).sum() > 0.1 * moved.sum():
        return False
    everything = torch.stack([ours, *others]).double()
    taken, answered = everything[:, wrong], got[wrong].double()
    if got.is_floating_point():
        farthest = (everything - everything[0]).nan_to_num(0, 0, 0).abs().max()
        is_in_range = (answered - taken[0]).abs() <= _RANGE * farthest
    else:
        low, high = everything.min(), everything.max()
        is_in_range = (answered >= low.clamp(max=0)) & (answered <= high + (high - low))
    step = 2 * expected.tiers[0].allowed if expected.tiers else 0.0
    has_few_values = (taken.sort(0).values.diff(dim=0) > step).sum(0) < _FEW_VALUES
    is_ruled_out = has_few_values & (is_finished | ((taken - answered).abs() > step).all(0))
    return bool(is_in_range.all()) and is_ruled_out.double().mean().item() <= 0.5
