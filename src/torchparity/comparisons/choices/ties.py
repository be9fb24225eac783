"""At a tie, a back end may choose otherwise than eager. All that follows must then be right for its choice.

When an answer differs, this looks for admissible choices under which eager gives that very answer.
"""

import functools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from torchparity.calls import chunks
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Quantity
from torchparity.calls.trial import Trial
from torchparity.comparisons.choices import candidates, orders
from torchparity.comparisons.choices.candidates import Flip
from torchparity.comparisons.choices.orders import Order
from torchparity.comparisons.choices.sites import Site
from torchparity.comparisons.reference import answers
from torchparity.comparisons.reference.reference import Answer, Reference
from torchparity.comparisons.reference.runs import Runs
from torchparity.comparisons.reference.tolerance import Expected, as_tensor

Rule = Callable[[Order, torch.Tensor], torch.Tensor]  # From an order and its widths, the indices of each row
_RANDOM_RUNS = 12
_FEW_VALUES = 4  # If an element takes no more in the random runs, those are taken to be all that it can take.
_RANGE = 4  # times the farthest that the random runs have moved an output


@dataclass(frozen=True)
class _Choices:
    indices: Mapping[int, torch.Tensor] = field(default_factory=dict)  # for some of the orders, by number
    rule: Rule | None = None  # for the other orders
    flips: tuple[Flip, ...] = ()


@dataclass
class _Run:
    choices: _Choices
    seen: Observation
    sites: list[Site]
    wrong: dict[Quantity, torch.Tensor]  # the elements that differ from the back end's
    distance: tuple[float, float]  # from the back end's answer: their number, and their squared errors


class Ties:
    """``budget`` is how many eager runs the search may take. ``compared`` are the quantities that have to match."""

    _best: _Run

    def __init__(
        self, reference: Reference, trial: Trial, compared: Mapping[Quantity, Expected], got: Observation, budget: int
    ) -> None:
        self._reference, self._trial, self._compared, self._budget = reference, trial, compared, budget
        self._got = got.values | got.effects
        runs = Runs(reference, trial.calls)
        found = candidates.find(reference, trial, runs)
        self._widths, self._flips = found.widths, found.flips
        tied = [number for number in self._widths if _has_ties(runs.recording.sites[number], self._widths[number])]
        self._has_tied_orders = bool(tied)
        self._first_tie = min([*tied, *(flip.site for flip in self._flips)], default=-1)
        self.exist = self._first_tie >= 0
        self._is_inadmissible = False  # The back end has returned indices that no tie allows.

    def _chooser(self, choices: _Choices) -> Callable[[int, Site], torch.Tensor]:
        flips = defaultdict(list)
        for flip in choices.flips:
            flips[flip.site].append(flip)

        def choose(number: int, site: Site) -> torch.Tensor:
            order, widths = Order.of(site) if number in self._widths else None, self._widths.get(number)
            if order and widths is not None and widths.shape == order.keys.shape:
                indices = choices.indices.get(number)
                if indices is None or indices.shape != order.indices.shape:
                    indices = choices.rule(order, widths) if choices.rule else order.indices
                return order.as_choice(order.admitted(indices, widths))
            choice = site.choice
            for flip in flips.get(number, ()):
                if flip.element < 0:
                    return flip.value
                if flip.element < choice.numel():
                    choice = choice.contiguous().clone() if choice is site.choice else choice
                    choice.view(-1)[flip.element] = flip.value
            return choice

        return choose

    def _run(self, choices: _Choices) -> _Run | None:
        self._budget -= 1
        runs = Runs(self._reference, self._trial.calls, self._chooser(choices))
        if runs.recorded is None:
            return None
        values = runs.recorded.values | runs.recorded.effects
        wrong, count, squares = {}, 0.0, 0.0
        for name, expected in self._compared.items():
            ours, theirs = as_tensor(values.get(name)), as_tensor(self._got.get(name))
            if ours is None or theirs is None:
                continue
            if ours.shape != theirs.shape:
                wrong[name], count, squares = torch.ones(ours.shape, dtype=torch.bool), count + 1e9, math.inf
                continue
            wrong[name] = _differs(ours, theirs, expected)
            count += float(wrong[name].count_nonzero())
            errors = (ours[wrong[name]].double() - theirs[wrong[name]].double()) / (expected.size or 1)
            squares += float(errors.nan_to_num(1, 1, 1).square().sum())
        return _Run(choices, runs.recorded, runs.recording.sites, wrong, (count, squares))

    def _try(self, choices: _Choices) -> bool:
        """Keep these choices if they come closer to the back end's answer."""
        if not self._best.distance[0] or self._budget <= 0:
            return False
        run = self._run(choices)
        is_closer = run is not None and run.distance < self._best.distance
        self._best = run if run and is_closer else self._best
        return is_closer

    def matching_answer(self) -> Answer | None:
        """The right answer under the admissible choices that come closest to the back end's."""
        if (eager := self._run(_Choices())) is None:
            return None
        self._best = eager
        read = self._returned_indices(eager)
        for rule in (None, orders.first_wins, orders.last_wins) if self._has_tied_orders else ():
            self._try(_Choices(read, rule))
        self._flip_where_wrong()
        is_closer = True
        while is_closer:
            is_closer = self._flip_some([flip for flip in self._flips if not _is_among(flip, self._best.choices.flips)])
            is_closer |= self._swap_some([number for number in self._widths if number not in read])
        return answers.derive(self._reference, self._trial, self._chooser(self._best.choices), is_careful=True)

    def _returned_indices(self, eager: _Run) -> dict[int, torch.Tensor]:
        """Where the model returns the indices themselves, the back end's choice is plain to see."""
        found = {}
        for number, widths in self._widths.items():
            order = Order.of(eager.sites[number])
            for name, ours in eager.seen.values.items() if order else ():
                theirs = self._got.get(name)
                if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor) and order):
                    continue
                own = order.site.choice.cpu()
                if ours.shape == theirs.shape and torch.equal(ours.reshape(-1).double(), own.reshape(-1).double()):
                    found[number] = order.as_indices(theirs.reshape(own.shape).long())
                    if number <= self._first_tie and not order.allows(found[number], widths).all():
                        self._is_inadmissible = True
        return found

    def _flip_where_wrong(self) -> None:
        """Where an output has an element for each element of a choice, all the flips can be tried at once."""
        for number in dict.fromkeys(flip.site for flip in self._flips):
            own = [flip for flip in self._flips if flip.site == number and flip.element >= 0]
            for name in list(self._best.wrong) if number < len(self._best.sites) else ():
                for latest_first in (own, own[::-1]):  # An element may have a flip to each side.
                    wrong, choices = self._best.wrong[name].reshape(-1), self._best.choices
                    if len(wrong) != self._best.sites[number].choice.numel():
                        continue
                    if flips := [flip for flip in latest_first if wrong[flip.element]]:
                        self._try(replace(choices, flips=(*choices.flips, *flips)))

    def _flip_some(self, flips: Sequence[Flip]) -> bool:
        """By halving, which soon drops the flips that touch no wrong element."""
        best = self._best
        if not flips or not best.distance[0] or self._budget <= 0:
            return False
        choices = replace(best.choices, flips=(*best.choices.flips, *flips))
        if len(flips) == 1:
            return self._try(choices)
        run = self._run(choices)
        if run and not run.distance[0]:
            self._best = run
            return True
        if run and not any((self._moved(run, name) & wrong).any() for name, wrong in best.wrong.items()):
            return False
        middle = len(flips) // 2
        return self._flip_some(flips[:middle]) | self._flip_some(flips[middle:])

    def _swap_some(self, numbers: Sequence[int]) -> bool:
        is_closer = False
        for number in numbers:
            order, widths = self._order(number), self._widths[number]
            for row, slot in order.tied_slots(widths) if order else ():
                order = self._order(number)
                for indices in order.swaps(row, slot, widths) if order else ():
                    if not self._best.distance[0] or self._budget <= 0:
                        return is_closer
                    choices = self._best.choices
                    is_closer |= self._try(replace(choices, indices={**choices.indices, number: indices}))
        return is_closer

    def _order(self, number: int) -> Order | None:
        order = Order.of(self._best.sites[number]) if number < len(self._best.sites) else None
        return order if order and order.keys.shape == self._widths[number].shape else None

    def _values(self, run: _Run, name: Quantity) -> torch.Tensor | None:
        return as_tensor((run.seen.values | run.seen.effects).get(name))

    def _moved(self, run: _Run, name: Quantity) -> torch.Tensor:
        ours, theirs = self._values(self._best, name), self._values(run, name)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return torch.tensor(True)
        return _differs(ours, theirs, self._compared[name])

    def are_undecided(self) -> bool:
        """After no match: whether there are too many admissible choices to rule out, and they could give the answer."""
        is_finished = self._budget > 0
        is_users = not self._trial.proposal.is_generated
        if self._is_inadmissible or (is_finished and is_users and not self._flips):
            return False
        generator, rng, runs = torch.Generator().manual_seed(0), random.Random(0), []
        for _ in range(_RANDOM_RUNS):
            flips = tuple(rng.sample(self._flips, len(self._flips))[: rng.randint(0, len(self._flips))])
            runs.append(self._run(_Choices(rule=functools.partial(orders.at_random, generator), flips=flips)))
        wrong = [name for name, mask in self._best.wrong.items() if mask.any()]
        samples = [run for run in runs if run]
        return bool(wrong) and all(self._could_give(name, samples, is_finished) for name in wrong)

    def _could_give(self, name: Quantity, runs: list[_Run], is_finished: bool) -> bool:
        ours, got = self._values(self._best, name), as_tensor(self._got[name])
        assert ours is not None and got is not None
        others = [values for run in runs if (values := self._values(run, name)) is not None]
        if ours.shape != got.shape or any(values.shape != ours.shape for values in others):
            return any(values.shape != ours.shape for values in others) and bool(got.isfinite().all())
        wrong, expected = self._best.wrong[name], self._compared[name]
        moved = functools.reduce(torch.logical_or, (self._moved(run, name) for run in runs), torch.zeros_like(wrong))
        if (wrong & ~moved).sum() > 0.1 * moved.sum():
            return False
        taken = torch.stack([values[wrong] for values in (ours, *others)]).double()
        if got.is_floating_point():
            farthest = max(float((values - ours).nan_to_num(0, 0, 0).abs().max()) for values in others)
            is_in_range = (got[wrong].double() - taken[0]).abs() <= _RANGE * farthest
        else:
            low, high = (float(end(torch.stack([ours, *others]).double())) for end in (torch.min, torch.max))
            is_in_range = (got[wrong].double() >= min(low, 0)) & (got[wrong].double() <= high + (high - low))
        step = 2 * expected.tiers[0].allowed if expected.tiers else 0.0
        has_few_values = (taken.sort(0).values.diff(dim=0) > step).sum(0) < _FEW_VALUES
        is_ruled_out = has_few_values & (is_finished | ((taken - got[wrong].double()).abs() > step).all(0))
        return bool(is_in_range.all()) and is_ruled_out.double().mean().item() <= 0.5


def _has_ties(site: Site, widths: torch.Tensor) -> bool:
    order = Order.of(site)
    return bool(order and order.tied_slots(widths))


def _is_among(flip: Flip, flips: Sequence[Flip]) -> bool:
    return any(flip is other for other in flips)


def _differs(ours: torch.Tensor, theirs: torch.Tensor, expected: Expected) -> torch.Tensor:
    if not (expected.tiers and ours.is_floating_point()):
        return ours != theirs
    allowed = expected.allowed() if ours.shape == expected.centre.shape else expected.tiers[0].allowed

    def is_off(one: torch.Tensor, other: torch.Tensor, error: torch.Tensor | float) -> torch.Tensor:
        is_near = (one.double() - other.double()).abs() <= error + 1e-6 * one.abs().nan_to_num(0, 0, 0)
        return ~(is_near | (one == other) | (one.isnan() & other.isnan()))

    return chunks.computed(is_off, ours, theirs, allowed)
