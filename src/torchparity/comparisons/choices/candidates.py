"""Which choices of a run are ties, and what else each could be, as runs with honest errors show."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torchparity.calls.trial import Trial
from torchparity.comparisons.choices.orders import ORDERINGS, Order
from torchparity.comparisons.choices.sites import Site, has_jumped
from torchparity.comparisons.reference.noise import Errors, Noise
from torchparity.comparisons.reference.reference import Reference
from torchparity.comparisons.reference.runs import Runs

_DRAWS = 4
_REACH = 4  # An operator errs by a quarter of the margin in the usual runs, and by all of it in these.


class Flip(NamedTuple):
    """Another result for one element of a choice."""

    site: int
    element: int  # its flat index; -1 stands for a whole result of another shape
    value: torch.Tensor


@dataclass
class Candidates:
    widths: dict[int, torch.Tensor] = field(default_factory=dict)  # for each order, how far each key may be off
    flips: list[Flip] = field(default_factory=list)


class _Probing(Noise):
    def __init__(self, errors: Errors, sites: list[Site], module: torch.nn.Module, found: "_Found") -> None:
        super().__init__(errors, sites, module)
        self._found = found

    def choose(self, number: int, site: Site) -> torch.Tensor:
        if old := self.recorded(number, site):
            self._found.add(number, site, old)
        return super().choose(number, site)


class _Found:
    def __init__(self, orders: dict[int, Order]) -> None:
        self._orders = orders
        self.shifts = {number: torch.zeros_like(order.keys) for number, order in orders.items()}
        self.flips: dict[tuple[int, int, object], Flip] = {}

    def add(self, number: int, site: Site, old: Site) -> None:
        if order := self._orders.get(number):
            shift = order.rows((site.keys.double() - old.keys.double()).nan_to_num(0, 0, 0).abs())
            self.shifts[number] = self.shifts[number].maximum(shift)
        elif site.choice.shape != old.choice.shape:
            self.flips.setdefault((number, -1, repr(site.choice.tolist())), Flip(number, -1, site.choice.clone()))
        else:
            for index in has_jumped(site, old).reshape(-1).nonzero().flatten().tolist():
                value = site.choice.reshape(-1)[index].clone()
                self.flips.setdefault((number, index, f"{value.item():.4g}"), Flip(number, index, value))


def find(reference: Reference, trial: Trial, runs: Runs) -> Candidates:
    sites, loaded = runs.recording.sites, reference.loaded
    orders = {number: order for number, site in enumerate(sites) if (order := Order.of(site))}
    found = _Found(orders)
    for draw in range(_DRAWS if sites else 0):
        for way in (1, -1):
            # In half precision the usual errors are wide already.
            size = way * (_REACH if torch.finfo(loaded.precision).bits > 16 else 1)
            errors = runs.stated(Errors(200 + draw, size, in_tails=bool(draw % 2), spares_round_numbers=True))
            runs.watched_by(_Probing(errors, sites, loaded.module, found))
    usual = Runs(reference, reference.trials[0].calls).recording.sites if trial.proposal.is_generated and orders else []
    widths = {}
    for number, order in orders.items():
        on_example = Order.of(usual[number]) if number < len(usual) else None
        widths[number] = _widths(order, found.shifts[number], on_example, runs.stated(Errors()))
        # Of equal values, argmax returns the first, and an operator's own samples show what it does with them.
        is_free = not loaded.samples and (order.site.name in ORDERINGS or trial.proposal.is_generated)
        if not is_free:
            widths[number].masked_fill_(order.round_keys() & (found.shifts[number] == 0), -1)
    return Candidates(widths, list(found.flips.values()))


def _widths(order: Order, shifts: torch.Tensor, on_example: Order | None, errors: Errors) -> torch.Tensor:
    """A generated input may push all values into a tail that is never used, so their size on the example counts."""
    if not order.site.keys.is_floating_point():
        return torch.zeros_like(order.keys)
    if order.site.keys.element_size() == 2 or errors.coarsest:  # The margin would be a large share of each value.
        return 2 * shifts.clamp(min=shifts.median())
    typical = max(each.typical_size() for each in (order, on_example) if each)
    rounding = errors.margin_of(order.site.keys.dtype) * order.keys.nan_to_num(0, 0, 0).abs().clamp(min=typical)
    return 2 * rounding.maximum(shifts.clamp(min=shifts.median()) / 2)
