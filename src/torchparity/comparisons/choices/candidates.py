"""Which choices of a run are ties, and what else each could be, as runs with honest errors and in float64 show."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch

from torchparity.calls.trial import Trial
from torchparity.comparisons.choices import flips
from torchparity.comparisons.choices.flips import Flips
from torchparity.comparisons.choices.orders import ORDERINGS, Order
from torchparity.comparisons.choices.sites import Site, has_jumped
from torchparity.comparisons.reference.exact import InFloat64
from torchparity.comparisons.reference.noise import Errors, Noise, has_few_digits
from torchparity.comparisons.reference.reference import Reference
from torchparity.comparisons.reference.runs import Runs

_DRAWS = 4
_REACH = 4  # An operator errs by a quarter of the margin in the usual runs, and by all of it in these.


@dataclass
class Candidates:
    widths: dict[int, torch.Tensor] = field(default_factory=dict)  # for each order, how far each key may be off
    flips: list[Flips] = field(default_factory=list)
    # What float64 chooses, as a back end that is more exact than eager may
    exact_indices: dict[int, torch.Tensor] = field(default_factory=dict)
    exact_flips: list[Flips] = field(default_factory=list)


class _Found:
    def __init__(self) -> None:
        self.candidates = Candidates()
        self.shifts: dict[int, torch.Tensor] = {}  # the farthest that each key has moved
        self.results: dict[int, list[torch.Tensor]] = defaultdict(list)

    def add_keys(self, number: int, keys: torch.Tensor, old: Site) -> None:
        shift = (keys.double() - old.keys.to(keys.device).double()).nan_to_num(0, 0, 0).abs()
        self.shifts[number] = shift.maximum(self.shifts.get(number, shift).to(shift.device))

    def add_choice(self, number: int, site: Site, old: Site) -> None:
        if site.choice.shape == old.choice.shape:
            flips.include(self.results[number], old.choice, site.choice.where(has_jumped(site, old), old.choice))
        elif not any(each.site == number and torch.equal(each.values, site.choice) for each in self.candidates.flips):
            self.candidates.flips.append(Flips(number, None, site.choice.clone()))


class _WithErrors(Noise):
    def __init__(self, errors: Errors, sites: list[Site], module: torch.nn.Module, found: _Found) -> None:
        super().__init__(errors, sites, module)
        self._found = found

    def choose(self, number: int, site: Site) -> torch.Tensor:
        if old := self.recorded(number, site):
            self._found.add_keys(number, site.keys, old)
            if Order.of(old) is None:
                self._found.add_choice(number, site, old)
        return super().choose(number, site)


class _Exactly(InFloat64):
    """It runs last, when the errors of the keys are known. A few runs with errors would miss some flips of many."""

    def __init__(self, sites: list[Site], device: torch.device, found: _Found) -> None:
        super().__init__(sites, device)
        self._found = found

    def choose(self, number: int, site: Site) -> torch.Tensor:
        if old := self.recorded(number, site):
            self._add(number, site, old)
        return super().choose(number, site)

    def _add(self, number: int, site: Site, old: Site) -> None:
        found, keys = self._found, self.widened(site.keys)
        found.add_keys(number, keys, old)
        if order := Order.of(replace(site, keys=keys)):
            found.candidates.exact_indices[number] = order.keys.argsort(stable=True)
        elif flips.is_by_element(site):
            exact = {name: self.widened(value) for name, value in site.settings.items()}
            if site.settings.get("self") is site.choice:  # It has overwritten its operand.
                exact["self"] = keys
            near = flips.results_near(site, exact, _flip_widths(old.keys, found.shifts[number]))
            results = [each.where(old.keys.isfinite(), old.choice) for each in near]  # An overflow is no tie.
            found.candidates.exact_flips.append(Flips.between(number, old.choice, results[0]))
            if back := Flips.between(number, results[0], old.choice):  # A back end may follow float64 only in part.
                found.candidates.flips.append(back)
            for result in results:
                flips.include(found.results[number], old.choice, result)


def find(reference: Reference, trial: Trial, runs: Runs) -> Candidates:
    sites, loaded, found = runs.recording.sites, reference.loaded, _Found()
    if not sites:
        return found.candidates
    for draw in range(_DRAWS):
        for way in (1, -1):
            # In half precision the usual errors are wide already.
            size = way * (_REACH if torch.finfo(loaded.precision).bits > 16 else 1)
            errors = runs.stated(Errors(200 + draw, size, in_tails=bool(draw % 2), spares_round_numbers=True))
            runs.watched_by(_WithErrors(errors, sites, loaded.module, found))
    runs.followed_by(_Exactly(sites, loaded.device, found))
    for number, results in found.results.items():
        found.candidates.flips += [Flips.between(number, sites[number].choice, result) for result in results]
    orders = {number: order for number, site in enumerate(sites) if (order := Order.of(site))}
    usual = Runs(reference, reference.trials[0].calls).recording.sites if trial.proposal.is_generated and orders else []
    for number, order in orders.items():
        on_example = Order.of(usual[number]) if number < len(usual) else None
        shifts = order.rows(found.shifts[number]) if number in found.shifts else torch.zeros_like(order.keys)
        widths = found.candidates.widths[number] = _order_widths(order, shifts, on_example, runs.stated(Errors()))
        # Of equal values, argmax returns the first, and an operator's own samples show what it does with them.
        is_free = not loaded.samples and (order.site.name in ORDERINGS or trial.proposal.is_generated)
        if not is_free:
            widths.masked_fill_(order.round_keys() & (shifts == 0), -1)
    return found.candidates


def _flip_widths(keys: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    """The errors of one key may cancel in every run, so those of the other keys count too."""
    keys = keys.to(shifts.device)
    sizes = keys.double().nan_to_num(0, 0, 0).abs()
    usual_share = (shifts / sizes).where(sizes > 0, torch.nan).nanmedian().nan_to_num(0)
    widths = shifts.maximum((4 * shifts).minimum(shifts.median())).maximum(usual_share * sizes)
    return widths.masked_fill_(has_few_digits(keys) & (shifts == 0), 0)


def _order_widths(order: Order, shifts: torch.Tensor, on_example: Order | None, errors: Errors) -> torch.Tensor:
    """A generated input may push all values into a tail that is never used, so their size on the example counts."""
    if not order.site.keys.is_floating_point():
        return torch.zeros_like(order.keys)
    is_half = order.site.keys.element_size() == 2 or errors.coarsest.itemsize == 2
    if is_half:  # The margin would be a large share of each value.
        return 2 * shifts.clamp(min=shifts.median())
    typical = max(each.typical_size() for each in (order, on_example) if each)
    rounding = errors.margin_of(order.site.keys.dtype) * order.keys.nan_to_num(0, 0, 0).abs().clamp(min=typical)
    return 2 * rounding.maximum(shifts.clamp(min=shifts.median()) / 2)
