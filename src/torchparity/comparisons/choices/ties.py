"""At a tie, a back end may choose otherwise than eager. All that follows must then be right for its choice.

When an answer differs, this looks for admissible choices under which eager gives that very answer.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from torchparity.comparisons.choices import orders, undecided
from torchparity.comparisons.choices.alternatives import Alternatives, Choices, Run
from torchparity.comparisons.choices.flips import Flips
from torchparity.comparisons.choices.orders import Order
from torchparity.comparisons.reference.reference import Answer


class Ties:
    _best: Run

    def __init__(self, alternatives: Alternatives) -> None:
        self._alternatives, self._widths, self._flips = alternatives, alternatives.widths, alternatives.flips
        self._first_tie = min([*alternatives.tied_orders, *(each.site for each in self._flips)], default=-1)
        self.exist = self._first_tie >= 0
        self._is_inadmissible = False  # The back end has returned indices that no tie allows.

    def _is_over(self) -> bool:
        return not self._best.distance[0] or self._alternatives.budget <= 0

    def _try(self, choices: Choices) -> bool:
        """Keep these choices if they come closer to the back end's answer."""
        if self._is_over():
            return False
        run = self._alternatives.run(choices)
        is_closer = run is not None and run.distance < self._best.distance
        self._best = run if run and is_closer else self._best
        return is_closer

    def matching_answer(self) -> Answer | None:
        """The right answer under the admissible choices that come closest to the back end's."""
        if (eager := self._alternatives.run(Choices())) is None:
            return None
        self._best = eager
        read = self._returned_indices(eager)
        for rule in (None, orders.first_wins, orders.last_wins) if self._alternatives.tied_orders else ():
            self._try(Choices(read, rule))
        exact = self._alternatives.exact
        self._try(replace(exact, indices={**exact.indices, **read}))
        for number in (number for number in self._alternatives.tied_orders if number not in read):
            self._match_slots(number)
        for flips in self._flips:
            self._flip_where_wrong(flips)
        is_closer = True
        while is_closer:
            is_closer = self._flip_some([each for each in map(self._not_yet_made, self._flips) if each])
            is_closer |= self._swap_some([number for number in self._widths if number not in read])
        return self._alternatives.answer(self._best.choices)

    def _returned_indices(self, eager: Run) -> dict[int, torch.Tensor]:
        """Where the model returns the indices themselves, the back end's choice is plain to see."""
        found = {}
        for number, widths in self._widths.items():
            order = Order.of(eager.sites[number])
            for name, ours in eager.seen.values.items() if order else ():
                theirs = self._alternatives.got.get(name)
                if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor) and order):
                    continue
                own = order.site.choice.cpu()
                if ours.shape == theirs.shape and torch.equal(ours.reshape(-1).double(), own.reshape(-1).double()):
                    found[number] = order.as_indices(theirs.reshape(own.shape).long())
                    if number <= self._first_tie and not order.allows(found[number], widths).all():
                        self._is_inadmissible = True
        return found

    def _match_slots(self, number: int) -> None:
        """Where outputs have a row for each picked value, as detections do, one run tries a candidate in every slot."""
        order, widths, choices = self._order(number), self._widths[number], self._best.choices
        if order is None or self._is_over():
            return
        found, is_open = order.indices.clone(), _wrong_slots(order, self._best)
        candidates = order.candidates(is_open, widths)
        for turn in range(max(map(len, candidates.values()), default=0)):
            if not is_open.any() or self._is_over():
                break
            indices = found.clone()
            for place, own in candidates.items():
                if is_open[place]:
                    indices[place] = own[turn % len(own)]
            run = self._alternatives.run(
                replace(choices, indices={**choices.indices, number: indices}, is_admissible=False)
            )
            is_matched = is_open & ~_wrong_slots(order, run) if run else torch.zeros_like(is_open)
            found, is_open = indices.where(is_matched, found), is_open & ~is_matched
        self._try(replace(choices, indices={**choices.indices, number: found}))

    def _not_yet_made(self, flips: Flips) -> Flips | None:
        sites = self._best.sites
        return flips.missing_from(sites[flips.site].choice) if flips.site < len(sites) else None

    def _with(self, *flips: Flips) -> Choices:
        return replace(self._best.choices, flips=(*self._best.choices.flips, *flips))

    def _mended_by(self, flips: Flips) -> torch.Tensor:
        """For each element that is wrong so far, whether these flips make it right."""
        wrong, run = self._best.wrong, self._alternatives.run(self._with(flips))
        still = {name: run.wrong.get(name, mask) if run else mask for name, mask in wrong.items()}
        return torch.cat([~(still[name] if still[name].shape == m.shape else m)[m] for name, m in wrong.items()])

    def _flip_where_wrong(self, flips: Flips) -> None:
        """Where each wrong element follows from one flip, as in a mask or an image, a few runs tell from which.

        Each run makes the flips whose number has one bit set, so the runs that mend an element spell its flip's number.
        """
        bits = (len(flips) - 1).bit_length()
        if self._is_over() or not 0 < bits < self._alternatives.budget:
            return
        is_mended = self._mended_by(flips)
        if not is_mended.any():
            return
        numbers, spelt = torch.arange(len(flips)), torch.zeros(len(is_mended), dtype=torch.long)
        for bit in range(bits):
            spelt |= self._mended_by(flips[(numbers >> bit) % 2 == 1]).long() << bit
        self._try(self._with(flips[torch.isin(numbers, spelt[is_mended])]))

    def _flip_some(self, flips: Sequence[Flips]) -> bool:
        """By halving, which soon drops the flips that touch no wrong element."""
        best = self._best
        if not flips or self._is_over():
            return False
        if sum(map(len, flips)) == 1:
            return self._try(self._with(*flips))
        run = self._alternatives.run(self._with(*flips))
        if run and not run.distance[0]:
            self._best = run
            return True
        if run and not any(
            (self._alternatives.moved(best, run, name) & wrong).any() for name, wrong in best.wrong.items()
        ):
            return False
        if len(flips) == 1:
            flips = [flips[0][: len(flips[0]) // 2], flips[0][len(flips[0]) // 2 :]]
        middle = len(flips) // 2
        return self._flip_some(flips[:middle]) | self._flip_some(flips[middle:])

    def _swap_some(self, numbers: Sequence[int]) -> bool:
        is_closer = False
        for number in numbers:
            order, widths = self._order(number), self._widths[number]
            for row, slot in order.tied_slots(widths) if order else ():
                order = self._order(number)
                for indices in order.swaps(row, slot, widths) if order else ():
                    if self._is_over():
                        return is_closer
                    choices = self._best.choices
                    is_closer |= self._try(replace(choices, indices={**choices.indices, number: indices}))
        return is_closer

    def _order(self, number: int) -> Order | None:
        order = Order.of(self._best.sites[number]) if number < len(self._best.sites) else None
        return order if order and order.keys.shape == self._widths[number].shape else None

    def are_undecided(self, *, is_generated: bool) -> bool:
        """After no match: whether there are too many admissible choices to rule out, and they could give the answer."""
        is_exhausted = self._alternatives.budget > 0 and not is_generated and not self._flips
        if self._is_inadmissible or is_exhausted:
            return False
        return undecided.could_be_admissible(self._alternatives, self._best)


def _wrong_slots(order: Order, run: Run) -> torch.Tensor:
    """The places in an order's result at which an output that begins with that result's shape is wrong."""
    shape = order.site.choice.shape
    wrong = torch.zeros(shape, dtype=torch.bool)
    for mask in run.wrong.values():
        if mask.shape[: len(shape)] == shape:
            wrong |= mask.reshape(*shape, -1).any(-1)
    return order.as_indices(wrong)
