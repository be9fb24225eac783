"""The model in float64. Each operand is widened as it is used, so there is never a copy of all the weights.

The model itself sees its usual dtypes, and so takes its usual path. Beside the memory of each value that it computes
lies a twin in float64, from which the later operators read.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

from torchparity.calls import operators
from torchparity.calls.flow import name_of, tensors_in
from torchparity.calls.operators import Arguments, is_plain, is_real
from torchparity.comparisons.choices.sites import Replay, Site
from torchparity.comparisons.reference import kernels, large_operands
from torchparity.hardware import devices

_ROUNDS_ON_PURPOSE = ("nan_to_num", "nextafter", "frexp")  # Their results depend on the dtype.


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


class InFloat64(Replay):
    def __init__(self, sites: list[Site], device: torch.device) -> None:
        super().__init__(sites)
        self._device = device
        self._place = device if devices.has_float64(device) else torch.device("cpu")
        self._twins = WeakIdKeyDictionary()  # by storage: the dtype that it holds, and all its values in float64
        self.lacking: dict[str, None] = {}  # the operators that do not run in float64

    def _twin(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not (is_plain(tensor) and is_real(tensor)) or tensor.is_conj() or tensor.is_neg():
            return None
        storage = tensor.untyped_storage()
        dtype, values = self._twins.get(storage, (None, None))
        if dtype != tensor.dtype or len(values) * tensor.element_size() != storage.nbytes():
            return None
        twin: torch.Tensor = values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return twin

    def _give_twin(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        whole = tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
        self._twins[storage] = tensor.dtype, whole.to(self._place, _wide(tensor.dtype), copy=True)

    def widened(self, value: Any) -> Any:
        """An operator's argument, as its call in float64 gets it."""
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return _wide(value)
        if not isinstance(value, torch.Tensor):
            return self._place if value == self._device else value
        if not is_real(value):
            return value.to(self._place)
        twin = self._twin(value)
        return value.to(self._place, _wide(value.dtype), copy=True) if twin is None else twin

    def _follow(self, written: list[torch.Tensor]) -> None:
        """After an operator has run in the model's own dtypes alone."""
        for tensor in filter(is_plain, written):
            twin = self._twin(tensor)
            if twin is None:
                self._twins.pop(tensor.untyped_storage(), None)
            else:
                twin.copy_(tensor)

    def chose(self, written: list[torch.Tensor]) -> None:
        self._follow(written)

    def compute(self, func: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        operands, written = operators.operands_of(args, kwargs), operators.written_by(func, args, kwargs)
        if not self._can_widen(func, operands, written):
            result = func(*args, **kwargs)
            self._follow(written)
            return result
        if func in large_operands.PRODUCTS and is_real(args[0]) and all(each.dtype == args[0].dtype for each in args):
            return self._product(func, args, kwargs)
        for tensor in written:
            if self._twin(tensor) is None:
                self._give_twin(tensor)
        is_twinned = any(self._twin(tensor) is not None for tensor in operands)
        # An operator may write to more than it declares, as batch norm does, so its operands are read first.
        wide = tree_map(self.widened, (args, kwargs)) if written or "batch_norm" in name_of(func) else None
        drawn = devices.torch_random_state(self._device) if torch.Tag.nondeterministic_seeded in func.tags else None  # type: ignore[attr-defined]
        result = func(*args, **kwargs)
        results = tensors_in(result)
        has_drawn = drawn and (drawn != devices.torch_random_state(self._device) or kwargs.get("generator"))
        is_copied = not is_twinned and kernels.is_exact(func, args, result)
        if has_drawn or is_copied or not any(map(is_real, [*results, *written])) or not all(map(is_plain, results)):
            self._follow(written)
            return result
        try:
            exact = self._exact(func, args, kwargs, wide)
        except (RuntimeError, TypeError, NotImplementedError):
            self.lacking[name_of(func)] = None
            self._follow(written)
            return result
        for tensor in written:
            if (twin := self._twin(tensor)) is not None:
                tensor.copy_(twin)
        for tensor, values in zip(results, tensors_in(exact), strict=False):
            if tensor.shape == values.shape and not any(_shares_memory(tensor, each) for each in operands):
                self._keep(tensor, values)
        return result

    def _exact(self, func: Any, args: Arguments, kwargs: dict[str, Any], wide: Any = None) -> Any:
        """``wide`` are the arguments, if they have been widened already."""
        exact = large_operands.in_parts(func, args, kwargs, self.widened)
        if exact is None:
            return _call_in_float64(func, *(wide or tree_map(self.widened, (args, kwargs))))
        return exact

    def _product(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> torch.Tensor:
        """The dtype and the layout of a matrix product are known, so it need not be computed in its own dtype too."""
        exact = self._exact(func, args, kwargs)
        result: torch.Tensor = args[0].new_empty(exact.shape)
        self._keep(result, exact)
        return result

    def _can_widen(self, func: Any, operands: list[torch.Tensor], written: list[torch.Tensor]) -> bool:
        if not hasattr(func, "tags") or name_of(func) in _ROUNDS_ON_PURPOSE or not all(map(is_plain, operands)):
            return False
        return all(is_real(tensor) and tensor.numel() for tensor in written)

    def _keep(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        with suppress(RuntimeError):  # Its elements overlap.
            tensor.copy_(values)
            if not is_real(tensor):
                return
            is_whole = tensor.untyped_storage().nbytes() == tensor.nbytes and not tensor.storage_offset()
            if is_whole and values.stride() == tensor.stride() and values.dtype == _wide(tensor.dtype):
                self._twins[tensor.untyped_storage()] = tensor.dtype, _flat(values)
                return
            self._give_twin(tensor)
            if (twin := self._twin(tensor)) is not None:
                twin.copy_(values)


def _flat(values: torch.Tensor) -> torch.Tensor:
    flat = values.as_strided((values.numel(),), (1,))
    return flat.clone() if flat.storage_offset() else flat


def _shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _call_in_float64(func: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Floats that are made from integers or from nothing get the default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return func(*args, **kwargs)
    finally:
        torch.set_default_dtype(before)
