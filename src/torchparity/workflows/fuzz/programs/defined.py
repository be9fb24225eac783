"""Whether what a program asks of eager has one right answer. C++ and IEEE 754 leave some results open."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torchparity.calls import operators
from torchparity.calls.flow import name_of, tensors_in
from torchparity.calls.operators import Arguments, OperatorMonitor
from torchparity.comparisons.reference import kernels
from torchparity.comparisons.reference.tolerance import coarsest

# Narrower integers are computed as int and then cut, so they wrap around on every machine.
_MAY_OVERFLOW = frozenset(
    """
    add sub rsub mul neg abs pow addcmul sum prod cumsum cumprod mm bmm mv dot addmm baddbmm convolution avg_pool2d
    scatter_add scatter_reduce index_add index_put
    """.split()  # noqa: SIM905
)
_NUMBERS = (
    "self", "other", "value", "fill_value", "alpha", "min", "max", "min_val", "max_val", "exponent", "threshold",
)  # fmt: skip
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
# Where in its arguments each has the value whose sign it reads. A sum or a maximum may give a zero of either sign.
_READ_SIGNS = {"div": 1, "floor_divide": 1, "reciprocal": 0, "rsqrt": 0, "copysign": 1, "signbit": 0, "nextafter": 0}


class Invalid(Exception):
    """A program fails in eager, or eager's answer is one of several right ones."""


class Defined(OperatorMonitor):
    """Raises ``Invalid`` at an operator whose result is open."""

    def __init__(self) -> None:
        self.is_exact = True  # No operator has rounded a float.
        self.precision = torch.float32  # or the coarser type of any value

    def call(self, func: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        name, operands = name_of(func), operators.operands_of(args, kwargs)
        if name in _DIVISIONS:
            _check_division(*args[:2])
        if "scaled_dot_product" in name and args[1].shape[:-1] != args[2].shape[:-1]:
            raise Invalid("each key needs one value, and the fused kernel reads past the end without one")
        if name in _READ_SIGNS:
            _check_sign(args[_READ_SIGNS[name]], has_nan=name in ("copysign", "signbit"))
        if name == "pow" and isinstance(args[1], int | float) and args[1] < 0:
            _check_sign(args[0])
        wide = _in_float64(func, args, kwargs) if name in _MAY_OVERFLOW and _are_integers(operands) else None
        result = func(*args, **kwargs)
        results = tensors_in(result) or operators.written_by(func, args, kwargs)
        if wide is not None and results[0].dtype in (torch.int32, torch.int64):
            _check_range(wide, results[0].dtype)
        if name in ("_to_copy", "copy") and operands[-1].is_floating_point() and _is_integer(results[0]):
            _check_range(operands[-1], results[0].dtype, room=1.0)
        if operands and results and _are_integers(results) and _is_integer(operands[0]):
            _check_numbers(func, args, kwargs, operands[0].dtype)
        floats = [each.dtype for each in (*operands, *results) if each.is_floating_point()]
        self.precision = coarsest([self.precision, *floats])
        is_rounded = any(each.is_floating_point() for each in results) and not func.is_view  # type: ignore[attr-defined]
        if is_rounded and not (kernels.is_exact(func, args, result) and len(set(floats)) == 1 and name != "_to_copy"):
            self.is_exact = False
        return result


def _is_integer(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype != torch.bool


def _are_integers(tensors: list[torch.Tensor]) -> bool:
    return not any(each.is_floating_point() for each in tensors)


def _check_division(dividend: Any, divisor: Any) -> None:
    dividend, divisor = torch.as_tensor(dividend), torch.as_tensor(divisor)
    if _is_integer(dividend) and (dividend == torch.iinfo(dividend.dtype).min).any() and (divisor.double() == -1).any():
        raise Invalid("the least integer over -1 overflows")


def _check_sign(value: Any, has_nan: bool = False) -> None:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    if is_float and ((value == 0).any() or (has_nan and value.isnan().any())):
        raise Invalid("the sign of a zero or a NaN is open")


def _in_float64(func: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> torch.Tensor:
    """Indices stay as they are."""
    names = [each.name for each in func._schema.arguments]  # type: ignore[attr-defined]
    wide = [
        value if name in ("index", "indices") else tree_map_only(torch.Tensor, torch.Tensor.double, value)
        for name, value in zip(names, args, strict=False)
    ]
    return tensors_in(func(*wide, **{key: value for key, value in kwargs.items() if key != "dtype"}))[0]


def _check_range(values: torch.Tensor, dtype: torch.dtype, room: float = 0.0) -> None:
    info, values = torch.iinfo(dtype), values.detach().double()
    if not ((values > max(info.min, -(2**62)) - room) & (values < min(info.max + 1, 2**62))).all():
        raise Invalid(f"a value does not fit {dtype}, so the result is undefined")


def _check_numbers(func: Any, args: Arguments, kwargs: dict[str, Any], dtype: torch.dtype) -> None:
    """Torch does not say what a number outside a tensor's range means to it, and its own kernels differ in that."""
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    info = torch.iinfo(dtype)
    for key in _NUMBERS:
        number = given.get(key)
        if isinstance(number, torch.Tensor) and not number.dim() and not number.is_floating_point():
            number = number.item()
        if isinstance(number, int | float) and not info.min <= number <= info.max:
            raise Invalid(f"{number} does not fit {dtype}")
