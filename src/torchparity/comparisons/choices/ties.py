"""Top-k and sort may put values that are equal within tolerance in any order.

When an answer differs, this looks for an order of the ties under which eager gives that very answer. Whatever the
model then computes from the order, such as the rows that it selects, has to fit that one order.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from torchparity.calls import chunks
from torchparity.calls.flow import Monitor, name_of
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Quantity
from torchparity.comparisons.reference import answers, noise
from torchparity.comparisons.reference.reference import Answer, Reference
from torchparity.comparisons.reference.tolerance import as_tensor, margin

Chosen = Mapping[int, torch.Tensor]  # indices as rows, by the operator's place among the orderings of the calls
Rule = Callable[[int, torch.Tensor], torch.Tensor]  # From that place and the keys, the order of each row
_RANDOM_ORDERS = 6
_ORDERINGS: dict[str, tuple[str, ...]] = {"topk": ("input", "k", "dim", "largest", "sorted")}  # with their parameters
_ORDERINGS |= dict.fromkeys(("sort", "argsort"), ("input", "dim", "descending"))
# Of equal values these return the first, as a user's own input may show. A generated one has ties by its own making.
_WINNERS: dict[str, tuple[str, ...]] = dict.fromkeys(("argmax", "argmin", "max", "min"), ("input", "dim"))


@dataclass
class _Ordering:
    """One call of top-k or sort, with a row for each list that it orders."""

    keys: torch.Tensor  # The smallest come first in the result.
    indices: torch.Tensor
    result: torch.Tensor  # the indices as the model got them
    dim: int
    is_sorted: bool
    is_exact: bool  # It orders integers.


def _rows(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.detach().movedim(dim, -1).reshape(-1, tensor.shape[dim]).cpu()


def _typical(keys: torch.Tensor) -> float:
    """Probabilities are computed to an absolute accuracy, so their largest counts. A mask's -1e9 does not."""
    sizes = keys.nan_to_num(0, 0, 0).abs()
    return max(float(sizes.median()), min(float(sizes.max()), 1.0))


class _Orders(Monitor):
    """Records each ordering, and gives it the chosen indices, or else those of the rule."""

    def __init__(self, chosen: Chosen, rule: Rule | None = None, *, with_winners: bool) -> None:
        super().__init__()
        self.seen: list[_Ordering] = []
        self._chosen, self._rule = chosen, rule
        self._names = _ORDERINGS | _WINNERS if with_winners else _ORDERINGS

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, result = name_of(func), func(*args, **kwargs)
        if name not in self._names or kwargs.get("stable"):
            return result
        given, only_indices = dict(zip(self._names[name], args, strict=False)) | kwargs, name.startswith("arg")
        values, dim = given["input"], given.get("dim", None if name in _WINNERS else -1)
        if name in _WINNERS and (not (only_indices or isinstance(dim, int)) or values.isnan().any()):
            return result
        values, dim = (values.reshape(-1), 0) if dim is None else (values, dim)
        own = result if only_indices else result[1]
        if not values.dim() or not own.numel():
            return result
        indices = own if name in _ORDERINGS else own.reshape(values.narrow(dim, 0, 1).shape)
        descending = given.get("largest", given.get("descending", name in ("topk", "max", "argmax")))
        numbers = _rows(values, dim).double()  # Torch orders NaN above everything.
        keys, rows = numbers.where(~numbers.isnan(), torch.inf) * (-1 if descending else 1), _rows(indices, dim)
        chosen = self._chosen.get(len(self.seen))
        if chosen is None and self._rule:
            chosen = self._rule(len(self.seen), keys)[:, : rows.shape[1]]
        if chosen is not None and chosen.shape == rows.shape and int(chosen.max()) < keys.shape[1]:
            rows = chosen
            indices = rows.reshape(indices.movedim(dim, -1).shape).movedim(-1, dim).to(values.device).contiguous()
            picked = values.gather(dim, indices).view(own.shape), indices.view(own.shape)
            result = picked[1] if only_indices else type(result)(picked)
        is_sorted = bool(given.get("sorted", True))
        self.seen.append(_Ordering(keys, rows, indices.cpu(), dim, is_sorted, not values.is_floating_point()))
        return result


def _differ(first: torch.Tensor, second: torch.Tensor, allowed: float) -> torch.Tensor:
    return ~torch.isclose(first.double(), second.double(), 1e-6 * bool(allowed), allowed, True)


def _first_wins(_: int, keys: torch.Tensor) -> torch.Tensor:
    """The rule of ONNX, and of most kernels."""
    return keys.argsort(stable=True)


def _last_wins(_: int, keys: torch.Tensor) -> torch.Tensor:
    return keys.shape[1] - 1 - keys.flip(1).argsort(stable=True)


@dataclass
class _Run:
    seen: Observation
    orderings: list[_Ordering]
    wrong: float  # how many elements differ from the back end's

    @property
    def chosen(self) -> dict[int, torch.Tensor]:
        return {number: ordering.indices for number, ordering in enumerate(self.orderings)}


class Ties:
    """``runs`` is how many eager runs the search may take."""

    def __init__(self, reference: Reference, answer: Answer, got: Observation, runs: int) -> None:
        self._reference, self._answer, self._got, self._runs = reference, answer, got, runs
        self._eager = self._run({})
        self._widths = self._tolerances() if self._eager.orderings else []

    @property
    def exist(self) -> bool:
        return any(len(self._tied_slots(number, each)) for number, each in enumerate(self._eager.orderings))

    @property
    def gave_up(self) -> bool:
        return self._runs <= 0

    def _orders(self, chosen: Chosen, rule: Rule | None = None) -> _Orders:
        return _Orders(chosen, rule, with_winners=self._answer.is_generated)

    def _run(self, chosen: Chosen, rule: Rule | None = None) -> _Run:
        self._runs -= 1
        orders = self._orders(chosen, rule)
        seen = self._reference.observe(self._reference.loaded.module, self._answer.calls, orders)
        return _Run(
            seen, orders.seen, sum(float(mask.count_nonzero()) for mask in self._differing(seen, self._got).values())
        )

    def _differing(self, one: Observation, other: Observation) -> dict[Quantity, torch.Tensor]:
        masks = {}
        for name, expected in self._answer.values.items():
            first, second = (as_tensor(side.values.get(name)) for side in (one, other))
            if first is not None and second is not None and first.shape != second.shape:
                masks[name] = torch.ones(max(first.numel(), second.numel()), dtype=torch.bool)
            elif first is not None and second is not None:
                allowed = 2 * expected.tiers[0][1] if expected.tiers else 0.0
                masks[name] = chunks.computed(_differ, first, second, allowed)
        return masks

    def _tolerances(self) -> list[torch.Tensor]:
        """For each value that is ordered: its rounding, or how far it moves under the usual perturbation."""
        reference, precision, widths = self._reference, self._answer.precision, []
        size, moved = margin(precision) * torch.finfo(precision).eps, self._orders(self._eager.chosen)
        with suppress(Exception):  # Perturbed out of the model's domain, which can only narrow the tolerance.
            noise.perturbed(reference.loaded, self._answer.calls, reference.grad_inputs, size, 0, moved)
        usual = self._orders({})
        if self._answer.is_generated:  # As for outputs: it may push all values into a tail that is never used.
            reference.observe(reference.loaded.module, reference.loaded.example, usual)
        for number, ordering in enumerate(self._eager.orderings):
            floor = max(_typical(each.keys) for each in (ordering, *usual.seen[number : number + 1]))
            sizes, other = ordering.keys.nan_to_num(0, 0, 0).abs(), [*moved.seen[number:], ordering][0].keys
            shift = (other - ordering.keys).nan_to_num(0, 0, 0).abs() if other.shape == sizes.shape else sizes * 0
            width = (size * sizes.clamp(min=floor)).maximum(shift.clamp(min=shift.median()))
            widths.append(width * (0 if ordering.is_exact else 2))
        return widths

    def _width(self, number: int, keys: torch.Tensor) -> torch.Tensor:
        known = self._widths[number] if number < len(self._widths) else keys * 0
        return known if known.shape == keys.shape else torch.zeros_like(keys)

    def _tied_slots(self, number: int, ordering: _Ordering) -> list[list[int]]:
        """The row and the place in the result of each value that has another within tolerance."""
        keys, order = ordering.keys.sort(stable=True)
        widths = self._width(number, ordering.keys).gather(1, order)
        close = (keys.diff() <= widths[:, 1:].maximum(widths[:, :-1])) | (keys[:, 1:] == keys[:, :-1])
        tied = torch.nn.functional.pad(close, (0, 1)) | torch.nn.functional.pad(close, (1, 0))
        tied |= not ordering.is_sorted
        return list(tied[:, : ordering.indices.shape[1]].nonzero().tolist())

    def _is_valid(self, number: int, ordering: _Ordering, indices: torch.Tensor) -> bool:
        """Whether these are distinct indices of values that equal the right ones within tolerance."""
        if indices.min() < 0 or indices.max() >= ordering.keys.shape[1] or (indices.sort().values.diff() == 0).any():
            return False
        picked, widths = ordering.keys.gather(1, indices), self._width(number, ordering.keys).gather(1, indices)
        picked = picked if ordering.is_sorted else picked.sort().values
        right = ordering.keys.sort().values[:, : indices.shape[1]]
        return bool((((picked - right).abs() <= widths) | (picked == right)).all())

    def _read_off(self) -> dict[int, torch.Tensor]:
        """Where the model returns the indices themselves, the back end's choice is plain to see."""
        chosen: dict[int, torch.Tensor] = {}
        for number, ordering in enumerate(self._eager.orderings):
            for name, ours in self._eager.seen.values.items():
                theirs = self._got.values.get(name)
                if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor) and ours.shape == theirs.shape:
                    is_indices = torch.equal(ours.reshape(-1).double(), ordering.result.reshape(-1).double())
                    rows = _rows(theirs.reshape(ordering.result.shape).long(), ordering.dim) if is_indices else None
                    chosen |= {number: rows} if rows is not None and self._is_valid(number, ordering, rows) else {}
        return chosen

    def _swaps(self, number: int, ordering: _Ordering, row: int, slot: int) -> Iterator[torch.Tensor]:
        keys, held = ordering.keys[row], int(ordering.indices[row, slot])
        near = ((keys - keys[held]).abs() <= 2 * self._width(number, ordering.keys)[row]) | (keys == keys[held])
        near[ordering.indices[row]] |= not ordering.is_sorted
        for other in (other for other in near.nonzero().flatten().tolist() if other != held):
            indices = ordering.indices.clone()
            indices[row] = indices[row].where(indices[row] != other, held)
            indices[row, slot] = other
            if self._is_valid(number, ordering, indices):
                yield indices

    def matching_answer(self) -> Answer:
        """The right answer under the order of ties that comes closest to the back end's."""
        best, read = self._eager, self._read_off()
        for rule in (_first_wins, _last_wins):
            best = min(best, self._run(read, rule), key=lambda run: run.wrong) if best.wrong else best
        for number in (number for number in range(len(best.orderings)) if number not in read):
            for row, slot in self._tied_slots(number, best.orderings[number]) if number < len(best.orderings) else ():
                earlier = {n: indices for n, indices in best.chosen.items() if n < number}
                for indices in self._swaps(number, best.orderings[number], row, slot):
                    if not best.wrong or self.gave_up:
                        break
                    best = min(best, self._run(earlier | {number: indices}, _first_wins), key=lambda run: run.wrong)
        answer, chosen = self._answer, best.chosen
        return answers.derive(
            self._reference, answer.name, answer.calls, best.seen, is_generated=answer.is_generated,
            monitor=lambda: self._orders(chosen),
        )  # fmt: skip

    def may_explain(self) -> bool:
        """Whether the back end differs only where other orders of the ties change eager's answer too."""
        generator, unsettled = torch.Generator().manual_seed(0), dict[Quantity, torch.Tensor]()

        def at_random(number: int, keys: torch.Tensor) -> torch.Tensor:
            shuffle = torch.rand(keys.shape, generator=generator).argsort()
            jitter = self._width(number, keys) * (torch.rand(keys.shape, generator=generator) - 0.5)
            return shuffle.gather(1, (keys + jitter).gather(1, shuffle).argsort(stable=True))

        wrong = self._differing(self._eager.seen, self._got)
        for _ in range(_RANDOM_ORDERS):
            for name, mask in self._differing(self._eager.seen, self._run({}, at_random).seen).items():
                alike = name in wrong and mask.shape == wrong[name].shape
                unsettled[name] = unsettled.get(name, False) | (mask if alike else mask.any())
        outside = {name: (mask & ~unsettled[name], unsettled[name].expand(mask.shape)) for name, mask in wrong.items()}
        return any(mask.any() for mask in wrong.values()) and all(a.sum() <= 0.1 * b.sum() for a, b in outside.values())
