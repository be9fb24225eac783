"""Other runs of the eager model that show how far a correct answer may lie from its own."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchparity.calls import state
from torchparity.calls.flow import Monitor, name_of, tensors_in
from torchparity.calls.observe import Observation, observe
from torchparity.comparisons.reference import summation
from torchparity.hardware import devices
from torchparity.models.inputs import Calls
from torchparity.models.loaded import LoadedModel

_PATTERN_LENGTH = 1_000_003  # A prime, so that the pattern lines up with no layer's rows.
_EXACTNESS_LIMIT = 2**16  # Larger tensors hold measurements or learned values, not chosen numbers.
_ORDER_MARGIN = 4  # One other order of a sum only suggests the size of the error that any other has.
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Widen(TorchFunctionMode):
    """Reads float32 as float64 where a model asks for it by name, as in ``x.float()``."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        if func is torch.Tensor.view:  # Given a dtype, it reinterprets bits.
            return func(*args, **kwargs or {})
        args = [torch.float64 if arg is torch.float32 else arg for arg in args]
        return func(*args, **{k: torch.float64 if v is torch.float32 else v for k, v in (kwargs or {}).items()})


@contextmanager
def _float64_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widen():
            yield
    finally:
        torch.set_default_dtype(before)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def in_float64(
    loaded: LoadedModel, calls: Calls, grad_inputs: frozenset[str], monitor: Monitor | None = None
) -> Observation:
    """On the CPU, where the device has no float64."""
    device = loaded.device if devices.has_float64(loaded.device) else torch.device("cpu")

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return _widened(tensor.to(device))

    def call(*args: Any, **kwargs: Any) -> Any:
        with _float64_by_default():
            return loaded.module(*args, **kwargs)

    exact = replace(loaded, autocast_dtype=None, device=device)
    with state.swapped(loaded.module, widened):
        return observe(call, exact, calls.map_values(widened), grad_inputs, monitor)


def perturbed(
    loaded: LoadedModel,
    calls: Calls,
    grad_inputs: frozenset[str],
    size: float,
    draw: int,
    monitor: Monitor | None = None,
) -> Observation:
    """The model with every float input and weight off by up to ``size`` of itself.

    The same ``draw`` with ``-size`` goes the opposite way. A smooth output then moves by the same
    amount both times, whereas one that sits on an edge (a rounding, a threshold, a tie) jumps once.
    """
    with state.swapped(loaded.module, _perturber(size / 2, draw)):
        return observe(loaded.module, loaded, calls.map_values(_perturber(size, draw + 1000)), grad_inputs, monitor)


class Sums(Monitor):
    """Perturbs a long sum by what another order of its terms would change, the way that the sign of ``size`` says.

    On a generated input, each mean and what each normalisation gets are perturbed by at least ``size``. An input such
    as zeros can make a layer's values all equal. Subtracting their mean then leaves nothing but rounding, which no
    perturbation of inputs and weights shows, and which the normalisation magnifies.
    """

    def __init__(self, size: float, is_generated: bool) -> None:
        super().__init__()
        self._size, self._is_generated = size, is_generated

    def _moved(self, value: Any, size: float) -> Any:
        if not (
            size and isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided
        ):
            return value
        factors = (1 + math.copysign(size, self._size) * _pattern()[: min(value.numel(), _PATTERN_LENGTH)]).to(value)
        return value * factors.repeat(-(-value.numel() // _PATTERN_LENGTH))[: value.numel()].view(value.shape)

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (name := name_of(func)) not in summation.BROADCASTS or not torch.is_grad_enabled():
            return self._forward(name, func, args, kwargs)
        operands = tensors_in([*args, *kwargs.values()])
        if any(each.is_nested or each.layout != torch.strided for each in operands):
            return self._forward(name, func, args, kwargs)
        # A hook on a parameter itself would outlast this run, whereas one on a view of it does not.
        views = {
            id(each): each.view_as(each)
            for each in operands
            if each.requires_grad and summation.is_broadcast(name, each, operands)
        }
        args, kwargs = tuple(views.get(id(a), a) for a in args), {k: views.get(id(v), v) for k, v in kwargs.items()}
        result = self._forward(name, func, args, kwargs)
        for view in views.values():
            self._perturb_gradient(name, view, result)
        return result

    def _perturb_gradient(self, name: str, operand: torch.Tensor, result: torch.Tensor) -> None:
        shape, size = operand.shape, 0.0

        def measure(gradient: torch.Tensor | None) -> None:
            nonlocal size
            if gradient is not None:
                size = _ORDER_MARGIN * summation.gradient_order_error(name, shape, gradient)

        if result.requires_grad:
            result.register_hook(measure)
            operand.register_hook(lambda gradient: self._moved(gradient, size))

    def _forward(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name not in summation.FUNCTIONS or not args:
            return func(*args, **kwargs)
        size = _ORDER_MARGIN * summation.order_error(func, args, kwargs)
        if self._is_generated and name in ("mean", *summation.NORMALISATIONS):
            size = max(size, abs(self._size))
        if name in (*summation.NORMALISATIONS, *summation.SPREADS):  # These subtract a mean.
            args = (self._moved(args[0], size), *args[1:])
        return self._moved(func(*args, **kwargs), 0 if name in summation.NORMALISATIONS else size)


@functools.cache
def _pattern() -> torch.Tensor:
    """Factors between 0.5 and 1 in size. Drawing one for each weight would cost more than the model."""
    uniform = torch.rand(2 * _PATTERN_LENGTH, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return (uniform - 0.5) + (uniform - 0.5).sign() / 2


def _perturber(size: float, draw: int) -> Callable[[torch.Tensor], torch.Tensor]:
    offset = draw * 7919

    def perturb(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal offset
        if tensor.is_complex():
            return torch.view_as_complex(perturb(torch.view_as_real(tensor.resolve_conj())))
        if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.element_size() < 2:
            return tensor
        offset = (offset + 104_729) % _PATTERN_LENGTH
        factors = _pattern()[offset : offset + _PATTERN_LENGTH].to(tensor.device)
        old = tensor.reshape(-1)
        new = torch.empty_like(old)
        for before, after in zip(old.split(_PATTERN_LENGTH), new.split(_PATTERN_LENGTH), strict=True):
            torch.addcmul(before, before, factors[: len(before)].to(old.dtype), value=size, out=after)
        if len(old) <= _EXACTNESS_LIMIT:
            new = old.where(is_exact(old) | ~new.isfinite(), new)
        return (
            new.view(tensor.shape) if tensor.is_contiguous() else torch.empty_like(tensor).copy_(new.view(tensor.shape))
        )

    return perturb


def is_exact(values: torch.Tensor) -> torch.Tensor:
    """Numbers such as 2.5 carry no rounding error, so what happens exactly at them is no tie.

    A tensor of one repeated value is perturbed all the same: it cancels exactly where real data would not.
    """
    mantissa_bits = round(-math.log2(torch.finfo(values.dtype).eps))
    low_bits = values.contiguous().view(_INTEGERS[values.element_size()]) & ((1 << (mantissa_bits + 1) // 2) - 1)
    return (low_bits == 0) & (len(values) == 1 or bool((values != values[:1]).any()))
