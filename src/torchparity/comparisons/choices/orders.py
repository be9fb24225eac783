"""Top-k, sort and argmax: the orders in which values that are equal within their errors may come."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchparity.comparisons.choices.sites import Site
from torchparity.comparisons.reference.noise import has_few_digits

ORDERINGS = ("topk", "sort")
WINNERS = ("argmax", "argmin", "max", "min")


@dataclass
class Order:
    """One such call, with a row for each list that it orders."""

    site: Site
    keys: torch.Tensor  # The smallest come first in the result.
    indices: torch.Tensor
    is_sorted: bool
    dim: int | None

    @classmethod
    def of(cls, site: Site) -> "Order | None":
        is_order = site.name in ORDERINGS or (site.name in WINNERS and not site.keys.isnan().any())
        if not is_order or not site.keys.dim() or site.settings.get("stable"):
            return None
        settings, dim = site.settings, site.settings.get("dim")
        descending = settings.get("largest", settings.get("descending", site.name in ("max", "argmax")))
        order = cls(site, site.keys, site.choice, bool(settings.get("sorted", True)), dim)
        numbers = order.rows(site.keys).double()  # Torch orders NaN above everything.
        order.keys = numbers.where(~numbers.isnan(), torch.inf) * (-1 if descending else 1)
        order.indices = order.as_indices(site.choice)
        return order

    def rows(self, values: torch.Tensor) -> torch.Tensor:
        """Of a tensor that has the shape of the keys."""
        if self.dim is None:
            return values.reshape(1, -1).cpu()
        return values.movedim(self.dim, -1).reshape(-1, values.shape[self.dim]).cpu()

    def as_indices(self, choice: torch.Tensor) -> torch.Tensor:
        return self.rows(choice) if self.site.name in ORDERINGS else choice.reshape(-1, 1).cpu()

    def as_choice(self, indices: torch.Tensor) -> torch.Tensor:
        own = self.site.choice
        if self.site.name in WINNERS or self.dim is None:
            return indices.reshape(own.shape).to(own.device)
        return indices.reshape(own.movedim(self.dim, -1).shape).movedim(-1, self.dim).to(own.device)

    def typical_size(self) -> float:
        """Probabilities are computed to an absolute accuracy, so their largest counts. A mask's -1e9 does not."""
        sizes = self.keys.nan_to_num(0, 0, 0).abs()
        return max(float(sizes.median()), min(float(sizes.max()), 1.0))

    def round_keys(self) -> torch.Tensor:
        keys = self.site.keys
        return self.rows(has_few_digits(keys) if keys.is_floating_point() else torch.ones_like(keys, dtype=torch.bool))

    def tied_slots(self, widths: torch.Tensor) -> list[list[int]]:
        """The row and the place in the result of each value that has another within its width.

        A negative width stands for a value that has no ties, even with its equals.
        """
        keys, order = self.keys.sort(stable=True)
        reach = widths.gather(1, order)
        reach = reach[:, 1:].maximum(reach[:, :-1])
        close = (keys.diff() <= reach) | ((keys[:, 1:] == keys[:, :-1]) & (reach >= 0))
        tied = torch.nn.functional.pad(close, (0, 1)) | torch.nn.functional.pad(close, (1, 0))
        tied |= not self.is_sorted
        return list(tied[:, : self.indices.shape[1]].nonzero().tolist())

    def allows(self, indices: torch.Tensor, widths: torch.Tensor) -> torch.Tensor:
        """For each row, whether these are distinct indices of values that equal the right ones within their widths."""
        is_inside = ((indices >= 0) & (indices < self.keys.shape[1])).all(1)
        indices = indices.clamp(0, self.keys.shape[1] - 1)
        picked, reach = self.keys.gather(1, indices), widths.gather(1, indices)
        picked = picked if self.is_sorted else picked.sort().values
        right = self.keys.sort().values[:, : indices.shape[1]]
        is_near = ((picked - right).abs() <= reach) | ((picked == right) & (reach >= 0))
        is_near |= (indices == self.indices) & (reach < 0) if self.is_sorted else picked == right
        return is_inside & (indices.sort().values.diff() != 0).all(1) & is_near.all(1)

    def admitted(self, indices: torch.Tensor, widths: torch.Tensor) -> torch.Tensor:
        """These indices in the rows that allow them, and the operator's own in the others."""
        indices = indices[:, : self.indices.shape[1]]
        return indices.where(self.allows(indices, widths)[:, None], self.indices)

    def candidates(self, slots: torch.Tensor, widths: torch.Tensor) -> dict[tuple[int, int], list[int]]:
        """For each of these places in the result, the indices that may stand there, the nearest values first."""
        found = {}
        for row, slot in slots.nonzero().tolist():
            distances = (self.keys[row] - self.keys[row, self.indices[row, slot]]).nan_to_num(0).abs()
            nearest = distances.argsort(stable=True)
            found[row, slot] = nearest[distances[nearest] <= 2 * widths[row, nearest].clamp(min=0)].tolist()
        return found

    def swaps(self, row: int, slot: int, widths: torch.Tensor) -> Iterator[torch.Tensor]:
        keys, held = self.keys[row], int(self.indices[row, slot])
        near = ((keys - keys[held]).abs() <= 2 * widths[row]) | (keys == keys[held])
        near[self.indices[row]] |= not self.is_sorted
        for other in near.nonzero().flatten().tolist():
            indices = self.indices.clone()
            indices[row] = indices[row].where(indices[row] != other, held)
            indices[row, slot] = other
            if other != held and self.allows(indices, widths)[row]:
                yield indices


def first_wins(order: Order, widths: torch.Tensor) -> torch.Tensor:
    """The rule of ONNX, and of most kernels."""
    return order.keys.argsort(stable=True)


def last_wins(order: Order, widths: torch.Tensor) -> torch.Tensor:
    return order.keys.shape[1] - 1 - order.keys.flip(1).argsort(stable=True)


def at_random(generator: torch.Generator, order: Order, widths: torch.Tensor) -> torch.Tensor:
    shuffle = torch.rand(order.keys.shape, generator=generator).argsort()
    jitter = widths.clamp(min=0) * (torch.rand(order.keys.shape, generator=generator) - 0.5)
    return shuffle.gather(1, (order.keys + jitter).gather(1, shuffle).argsort(stable=True))
