"""The operators that choose: an index, an order, a side of a threshold or a way to round.

The runs that measure a tolerance all repeat eager's choices. So a tolerance holds only rounding, and never a jump.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchparity.calls import operators
from torchparity.calls.flow import name_of, tensors_in
from torchparity.calls.operators import Arguments, OperatorMonitor, is_plain

# These return values and their indices. Any operator that makes only integers or booleans from floats chooses too.
_WITH_INDICES = frozenset({"topk", "sort", "max", "min", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin"})
_POOLS = frozenset({"max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d"})
_STEPS = frozenset({"floor", "ceil", "round", "trunc", "sign", "sgn", "floor_divide", "heaviside", "histc"})
SLOPED = ("frac", "remainder", "fmod", "threshold", "hardshrink")  # They are not constant between their jumps.
_STEPS |= {*SLOPED, "gt", "ge", "lt", "le", "eq", "ne"}
_MAKES_NO_CHOICE = ("_like", "_mask", "_sizes", "_offsets")


@dataclass
class Site:
    """One call of such an operator."""

    func: Any
    keys: torch.Tensor  # the values that it chose by
    choice: torch.Tensor
    settings: dict[str, Any]  # its other arguments

    @property
    def name(self) -> str:
        return name_of(self.func)


def _choice_in(func: Any, operands: list[torch.Tensor], results: list[torch.Tensor], kwargs: Any) -> int | None:
    """Which of an operator's results is a choice, if one is."""
    name = name_of(func)
    if not results or not operands or not all(map(is_plain, [*operands, *results])) or not results[0].numel():
        return 0 if name == "nonzero" and operands[0].is_floating_point() else None
    if name in ("topk", "sort"):  # Equal integers may come in any order too.
        return 1
    if not any(operand.is_floating_point() for operand in operands):
        return None
    if name in _WITH_INDICES or name in _POOLS:
        return 1 if len(results) == 2 else None
    if name in _STEPS or "fake_quant" in name or "_fq_" in name or kwargs.get("rounding_mode"):
        return None if "backward" in name else 0
    is_discrete = len(results) == 1 and not operators.is_real(results[0])
    return 0 if is_discrete and not (name.endswith(_MAKES_NO_CHOICE) or name.startswith("new_")) else None


class Choosing(OperatorMonitor):
    """Counts the choices of a run, and lets a subclass replace each."""

    def __init__(self) -> None:
        super().__init__()
        self._count = 0

    def compute(self, func: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def choose(self, number: int, site: Site) -> torch.Tensor:
        """The choice to go on with. ``site.choice`` is the operator's own."""
        return site.choice

    def chose(self, written: list[torch.Tensor]) -> None:
        """The choice was written to these tensors."""

    def call(self, func: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        if operators.is_view(func):
            return func(*args, **kwargs)
        if name_of(func) == "nms" and args[1].numel():
            args = (args[0], self._ranks(args[1]), *args[2:])
        operands, name = operators.operands_of(args, kwargs), name_of(func)
        keys = next((each for each in operands if each.is_floating_point()), operands[0] if operands else None)
        is_step = name in _STEPS or "fake_quant" in name or "_fq_" in name or kwargs.get("rounding_mode")
        if is_step and keys is not None and operators.written_by(func, args, kwargs):
            keys = keys.clone()
        result = func(*args, **kwargs) if is_step else self.compute(func, args, kwargs)
        results = tensors_in(result)
        place = _choice_in(func, operands, results, kwargs)
        if place is None or keys is None:
            self.chose(operators.written_by(func, args, kwargs) if is_step else [])
            return result
        site = Site(func, keys, results[place], operators.by_name(func, args, kwargs))
        choice, self._count = self.choose(self._count, site), self._count + 1
        if choice.shape != site.choice.shape:
            return choice.clone() if result is site.choice else result
        if choice is not site.choice:
            site.choice.copy_(choice)
            if name in ("topk", "sort") and keys.dim():
                results[0].copy_(keys.gather(site.settings["dim"], site.choice))
                self.chose(results[:1])
        self.chose([site.choice])
        return result

    def _ranks(self, scores: torch.Tensor) -> torch.Tensor:
        """Non-maximum suppression first sorts its scores, which is a choice of its own."""
        _, order = self.call(torch.ops.aten.sort.default, (scores, 0, True), {})
        return (len(order) - order.argsort()).to(scores.dtype)


class Replay(Choosing):
    """Repeats the choices of an earlier run, for as long as this run takes the same path."""

    def __init__(self, sites: list[Site] | None) -> None:
        super().__init__()
        self._sites = sites or []

    def recorded(self, number: int, site: Site) -> Site | None:
        old = self._sites[number] if number < len(self._sites) else None
        is_same = old and old.func == site.func and old.keys.shape == site.keys.shape
        return old if old and is_same and old.choice.dtype == site.choice.dtype else None

    def choose(self, number: int, site: Site) -> torch.Tensor:
        old = self.recorded(number, site)
        if old is None:
            return site.choice
        return site.choice.where(~has_jumped(site, old), old.choice) if _has_slope(site, old) else old.choice


def _has_slope(site: Site, old: Site) -> bool:
    """Between its jumps, an operator such as ``remainder`` passes its operand's error on."""
    return site.choice.is_floating_point() and site.choice.shape == old.choice.shape == site.keys.shape


def has_jumped(site: Site, old: Site) -> torch.Tensor:
    """Where an operator's own choice is not the recorded one. Both have the same shape."""
    if not _has_slope(site, old):
        return (site.choice != old.choice) & ~(site.choice.isnan() & old.choice.isnan())
    if site.name not in SLOPED:
        return (site.choice - old.choice).abs() > 0
    rounding = 64 * torch.finfo(site.choice.dtype).eps * old.keys.abs() * (site.choice.element_size() > 2)
    return (site.choice - old.choice).abs() > 4 * (site.keys - old.keys).abs() + rounding
