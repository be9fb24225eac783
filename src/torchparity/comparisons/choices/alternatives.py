"""Eager under other admissible choices, and how far each such run is from the back end's answer."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from torchparity.calls import chunks
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Quantity
from torchparity.calls.trial import Trial
from torchparity.comparisons.choices import candidates
from torchparity.comparisons.choices.flips import Flips
from torchparity.comparisons.choices.orders import Order
from torchparity.comparisons.choices.sites import Site
from torchparity.comparisons.reference import answers
from torchparity.comparisons.reference.reference import Answer, Reference
from torchparity.comparisons.reference.runs import Runs
from torchparity.comparisons.reference.tolerance import Expected, as_tensor

Rule = Callable[[Order, torch.Tensor], torch.Tensor]  # From an order and its widths, the indices of each row


@dataclass(frozen=True)
class Choices:
    indices: Mapping[int, torch.Tensor] = field(default_factory=dict)  # for some of the orders, by number
    rule: Rule | None = None  # for the other orders
    flips: tuple[Flips, ...] = ()
    is_admissible: bool = True  # Without this the indices are taken as they are, only to see what each one gives.


@dataclass
class Run:
    choices: Choices
    seen: Observation
    sites: list[Site]
    wrong: dict[Quantity, torch.Tensor]  # the elements that differ from the back end's
    distance: tuple[float, float]  # from the back end's answer: their number, and their squared errors

    def value(self, name: Quantity) -> torch.Tensor | None:
        return as_tensor((self.seen.values | self.seen.effects).get(name))


class Alternatives:
    """``budget`` is how many runs may be made. ``compared`` are the quantities that have to match."""

    def __init__(
        self, reference: Reference, trial: Trial, compared: Mapping[Quantity, Expected], got: Observation, budget: int
    ) -> None:
        self._reference, self._trial, self.compared, self.budget = reference, trial, compared, budget
        self.got = got.values | got.effects
        self.is_lowered = reference.loaded.stated_precision is not None
        runs = Runs(reference, trial.calls)
        found = candidates.find(reference, trial, runs)
        self.widths, self.flips = found.widths, found.flips
        self.exact = Choices(found.exact_indices, flips=tuple(each for each in found.exact_flips if len(each)))
        self.tied_orders = [n for n, widths in self.widths.items() if _has_ties(runs.recording.sites[n], widths)]

    def answer(self, choices: Choices) -> Answer:
        return answers.derive(self._reference, self._trial, self.chooser(choices), is_careful=True)

    def chooser(self, choices: Choices) -> Callable[[int, Site], torch.Tensor]:
        flips = defaultdict(list)
        for each in choices.flips:
            flips[each.site].append(each)

        def choose(number: int, site: Site) -> torch.Tensor:
            order, widths = Order.of(site) if number in self.widths else None, self.widths.get(number)
            if order and widths is not None and widths.shape == order.keys.shape:
                indices = choices.indices.get(number)
                if indices is None or indices.shape != order.indices.shape:
                    indices = choices.rule(order, widths) if choices.rule else order.indices
                return order.as_choice(order.admitted(indices, widths) if choices.is_admissible else indices)
            choice = site.choice
            for each in flips.get(number, ()):
                choice = each.applied_to(choice)
            return choice

        return choose

    def run(self, choices: Choices) -> Run | None:
        self.budget -= 1
        runs = Runs(self._reference, self._trial.calls, self.chooser(choices))
        if runs.recorded is None:
            return None
        values = runs.recorded.values | runs.recorded.effects
        wrong, count, squares = {}, 0.0, 0.0
        for name, expected in self.compared.items():
            ours, theirs = as_tensor(values.get(name)), as_tensor(self.got.get(name))
            if ours is None or theirs is None:
                continue
            if ours.shape != theirs.shape:
                wrong[name], count, squares = torch.ones(ours.shape, dtype=torch.bool), count + 1e9, math.inf
                continue
            wrong[name] = _differs(ours, theirs, expected)
            count += float(wrong[name].count_nonzero())
            errors = (ours[wrong[name]].double() - theirs[wrong[name]].double()) / (expected.size or 1)
            squares += float(errors.nan_to_num(1, 1, 1).square().sum())
        return Run(choices, runs.recorded, runs.recording.sites, wrong, (count, squares))

    def moved(self, one: Run, other: Run, name: Quantity) -> torch.Tensor:
        """The elements of a quantity in which two runs differ."""
        ours, theirs = one.value(name), other.value(name)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return torch.tensor(True)
        return _differs(ours, theirs, self.compared[name])


def _has_ties(site: Site, widths: torch.Tensor) -> bool:
    order = Order.of(site)
    return bool(order and order.tied_slots(widths))


def _differs(ours: torch.Tensor, theirs: torch.Tensor, expected: Expected) -> torch.Tensor:
    if not (expected.tiers and ours.is_floating_point()):
        return ours != theirs
    allowed = expected.allowed() if ours.shape == expected.centre.shape else expected.tiers[0].allowed

    def is_off(one: torch.Tensor, other: torch.Tensor, error: torch.Tensor | float) -> torch.Tensor:
        is_near = (one.double() - other.double()).abs() <= error + 1e-6 * one.abs().nan_to_num(0, 0, 0)
        return ~(is_near | (one == other) | (one.isnan() & other.isnan()))

    return chunks.computed(is_off, ours, theirs, allowed)
