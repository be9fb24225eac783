"""An eager run that records its choices, and the coarsest type that each result was computed with."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torchparity.calls import operators
from torchparity.calls.flow import name_of, tensors_in
from torchparity.calls.operators import Arguments
from torchparity.comparisons.choices.sites import Choosing, Site
from torchparity.comparisons.reference import kernels
from torchparity.comparisons.reference.tolerance import coarsest, is_double

Chooser = Callable[[int, Site], torch.Tensor]  # From a choice's number and the operator's own, the one to go on with


class Recording(Choosing):
    """A value that is only stored in half precision, and is widened before any arithmetic, has lost nothing."""

    def __init__(self, chooser: Chooser | None = None, *, with_precision: bool = False) -> None:
        super().__init__()
        self._chooser, self._with_precision = chooser, with_precision
        self._types = WeakIdKeyDictionary()  # by storage
        self._escaped = torch.float64  # of the values that Python has read, on which all later ones may depend
        self.sites: list[Site] = []
        self.precisions: dict[Any, torch.dtype] = {}  # of the outputs and gradients
        self.written: set[int] = set()  # the addresses of the storages that were written to in place

    def choose(self, number: int, site: Site) -> torch.Tensor:
        choice = self._chooser(number, site) if self._chooser else site.choice
        settings = {name: value for name, value in site.settings.items() if not isinstance(value, torch.Tensor)}
        self.sites.append(replace(site, keys=site.keys.clone(), choice=choice.clone(), settings=settings))
        return choice

    def call(self, func: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        for tensor in filter(operators.is_plain, operators.written_by(func, args, kwargs)):
            self.written.add(tensor.untyped_storage().data_ptr())
        result = super().call(func, args, kwargs)
        if self._with_precision and name_of(func) == "lift_fresh" and is_double(result) and result.dim():
            self._types[result.untyped_storage()] = torch.float32  # NumPy may have computed it in that.
        if not self._with_precision or operators.is_view(func):
            return result
        name, operands = name_of(func), operators.operands_of(args, kwargs)
        types = [] if name.endswith("_like") or name.startswith("new_") else [*map(self._type_of, operands)]
        results = tensors_in(result) or operators.written_by(func, args, kwargs)
        if not kernels.is_exact(func, args, result):
            types += [each.dtype.to_real() for each in results if operators.is_real(each)]
        if getattr(func, "namespace", "") != "aten" and any(map(is_double, results)):  # Its steps are hidden.
            types.append(torch.float32)
        for tensor in filter(operators.is_plain, results):
            self._types[tensor.untyped_storage()] = coarsest([*types, self._type_of(tensor)])
        if not results:
            self._escaped = coarsest([*types, self._escaped])
        return result

    def _type_of(self, tensor: torch.Tensor) -> torch.dtype:
        if not operators.is_plain(tensor):
            return tensor.dtype.to_real() if operators.is_real(tensor) else torch.float32
        found: torch.dtype = self._types.get(tensor.untyped_storage(), torch.float64)
        return found

    def returned(self, name: Any, output: Any) -> None:
        if self._with_precision and isinstance(output, torch.Tensor):
            self.precisions[name] = coarsest([self._type_of(output), self._escaped])
