"""Thresholds and roundings: the other results that elements near a boundary may have."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchparity.comparisons.choices.sites import SLOPED, Site

_CASTS = ("_to_copy", "bucketize")
_POINTS = 9  # between the ends of a value's error, which in half precision may span several steps


@dataclass(frozen=True)
class Flips:
    """Other results for some elements of one choice."""

    site: int
    elements: torch.Tensor | None  # their flat indices; None stands for a whole result of another shape
    values: torch.Tensor

    def __len__(self) -> int:
        return 1 if self.elements is None else len(self.elements)

    def __getitem__(self, chosen: torch.Tensor | slice) -> "Flips":
        return self if self.elements is None else Flips(self.site, self.elements[chosen], self.values[chosen])

    @classmethod
    def between(cls, site: int, own: torch.Tensor, other: torch.Tensor) -> "Flips":
        elements = _differs(own, other).reshape(-1).nonzero().flatten()
        return cls(site, elements.cpu(), other.reshape(-1)[elements].cpu())

    def applied_to(self, choice: torch.Tensor) -> torch.Tensor:
        if self.elements is None:
            return self.values
        inside = self[self.elements < choice.numel()]
        changed = choice.clone(memory_format=torch.contiguous_format)
        changed.view(-1)[inside.elements] = inside.values.to(choice)
        return changed

    def missing_from(self, choice: torch.Tensor) -> "Flips | None":
        """Those that this result does not have yet."""
        changed = self.applied_to(choice)
        if changed.shape != choice.shape:
            return self
        found = Flips.between(self.site, choice, changed)
        return found if len(found) else None


def _differs(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (one != other) & ~(one.isnan() & other.isnan())


def include(results: list[torch.Tensor], own: torch.Tensor, other: torch.Tensor) -> None:
    """Add the elements of ``other`` that are new, using as few further results as can hold them."""
    is_new = _differs(own, other)
    for result in results:
        is_new &= _differs(result, other)
    for number, result in enumerate(results):
        is_placed = is_new & ~_differs(own, result)
        results[number], is_new = other.where(is_placed, result), is_new & ~is_placed
    if is_new.any():
        results.append(other.where(is_new, own))


def is_by_element(site: Site) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(site.func, "tags", ()) or site.name in _CASTS
    return is_pointwise and site.name not in SLOPED and site.keys.shape == site.choice.shape


def results_near(site: Site, exact: Mapping[str, Any], widths: torch.Tensor) -> Iterator[torch.Tensor]:
    """An operator's result for its arguments in float64, and then with its keys moved by up to their widths."""
    name = next(name for name, value in exact.items() if isinstance(value, torch.Tensor) and value.is_floating_point())
    keys, other = exact[name], exact.get("other") if name != "other" else None

    def result(moved: torch.Tensor) -> torch.Tensor:
        found: torch.Tensor = site.func(**{**exact, name: moved.clone()})
        return found.to(site.choice)

    yield result(keys)
    if other is not None and site.name in ("eq", "ne"):
        yield result(torch.where((keys - other).abs() <= widths, other, keys))
        return
    if isinstance(other, torch.Tensor):  # A value may be compared with a copy of itself, as with its window's maximum.
        widths = widths * (keys != other)
    ends = [result(keys - widths), result(keys + widths)]
    if (ends[1].double() - ends[0].double()).abs().gt(1).any():
        ends = [result(keys + share * widths) for share in torch.linspace(-1, 1, _POINTS).tolist()]
    yield from ends
