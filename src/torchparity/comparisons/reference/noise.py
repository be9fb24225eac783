"""The model with the error that an honest kernel may make added to each operator's result."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchparity.calls import operators
from torchparity.calls.flow import name_of, tensors_in
from torchparity.calls.operators import Arguments, is_plain, is_real
from torchparity.comparisons.choices.sites import Replay, Site
from torchparity.comparisons.reference import kernels, summation
from torchparity.comparisons.reference.tolerance import margin

_PATTERN_LENGTH = 1_000_003  # A prime, so that the pattern lines up with no layer's rows.
_EXACTNESS_LIMIT = 2**16  # Larger tensors hold measurements or learned values, not chosen numbers.
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# An operator's result is off by up to this share of the margin, and the tail of a bounded function by this share.
_RELATIVE, _ABSOLUTE = 1 / 4, 1 / 16


@dataclass(frozen=True)
class Errors:
    """One draw of errors. The opposite ``size`` gives the opposite errors."""

    draw: int = 0
    size: float = 1.0  # as a multiple of the usual errors
    coarsest: torch.dtype = torch.float64  # Every value is as inexact as this dtype, if it is not more so.
    of_inputs: float = 1 / 2  # as a share of the margin
    in_tails: bool = False  # Bounded functions such as sigmoid are right only to an absolute accuracy.
    spares_round_numbers: bool = False
    in_casts: bool = False  # A value gets the error of an input where it is widened.

    def margin_of(self, dtype: torch.dtype) -> float:
        kind = max(dtype.to_real(), self.coarsest, key=lambda each: torch.finfo(each).eps)
        return self.size * margin(kind) * torch.finfo(kind).eps


class Noise(Replay):
    """Without ``sites``, each choice is made anew from the values with their errors."""

    def __init__(self, errors: Errors, sites: list[Site] | None = None, module: torch.nn.Module | None = None) -> None:
        super().__init__(sites)
        self._errors, self._offset = errors, errors.draw * 7919
        weights = module.parameters() if module else ()
        self._weights = {weight.untyped_storage().data_ptr() for weight in weights if is_plain(weight)}

    def on_input(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy with errors, which stand for those inside the operators that read it."""
        if not (is_plain(tensor) and is_real(tensor)):
            return tensor
        copy = tensor.resolve_conj().clone()
        self._perturb(copy, self._errors.margin_of(copy.dtype) * self._errors.of_inputs, spares_round_numbers=True)
        return copy

    def compute(self, func: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        sums = summation.errors_of(func, args, kwargs)
        if sums.of_operand:
            args = (args[0].clone(), *args[1:])
            self._perturb(args[0], math.copysign(sums.of_operand, self._errors.size) * abs(self._errors.size))
        result = func(*args, **kwargs)
        if kernels.is_exact(func, args, result) and not (self._errors.in_casts and name_of(func) == "_to_copy"):
            return result
        written = operators.written_by(func, args, kwargs)
        read = {id(each.untyped_storage()) for each in operators.operands_of(args, kwargs) if is_plain(each)}
        for number, tensor in enumerate(tensors_in(result) or written):
            if not (is_plain(tensor) and is_real(tensor) and tensor.numel()) or tensor.is_conj():
                continue
            storage = tensor.untyped_storage()
            if storage.data_ptr() in self._weights or (not written and id(storage) in read):
                continue
            size = self._errors.margin_of(tensor.dtype)
            of_sum = sums.of_results.get(number, 0.0) * self._errors.size
            relative = max(size * _RELATIVE, of_sum, key=abs)
            self._perturb(tensor, relative, self._errors.spares_round_numbers, may_be_mask=not of_sum)
            if sums.of_logarithm:
                tensor.add_(self._factors(tensor), alpha=sums.of_logarithm * self._errors.size)
            scale = kernels.absolute_scale(func, args, tensor) if self._errors.in_tails else None
            if scale is not None:
                tensor = _as_real(tensor)
                tensor.add_(self._factors(tensor) * scale, alpha=size * _ABSOLUTE)
        return result

    def _factors(self, like: torch.Tensor) -> torch.Tensor:
        self._offset = (self._offset + 104_729) % _PATTERN_LENGTH
        factors = _pattern()[self._offset : self._offset + min(like.numel(), _PATTERN_LENGTH)].to(like)
        if like.numel() > _PATTERN_LENGTH:
            factors = factors.repeat(-(-like.numel() // _PATTERN_LENGTH))[: like.numel()]
        return factors.view(like.shape)

    def _perturb(
        self, tensor: torch.Tensor, size: float, spares_round_numbers: bool = False, may_be_mask: bool = True
    ) -> None:
        values = _as_real(tensor)
        if 0 in values.stride() and values.numel() > 1 and not values.is_contiguous():
            return
        # A mask such as -1e9 must stay as it is: it swallows the score that is added to it in every runtime alike.
        largest = min(2.0**20 if may_be_mask else math.inf, torch.finfo(values.dtype).max / 8)
        is_large = values.numel() > _PATTERN_LENGTH and values.is_contiguous()
        is_small = values.numel() <= _EXACTNESS_LIMIT
        for part in values.view(-1).split(_PATTERN_LENGTH) if is_large else [values]:
            scale = part.clamp(-largest, largest)
            if spares_round_numbers and is_small:
                scale.mul_(~is_round(part))
            part.addcmul_(scale, self._factors(part), value=size)
            if is_small and abs(size) < 1:  # The sum has lost the sign of a zero, which atan2 turns into 2π.
                part.copysign_(scale)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@functools.cache
def _pattern() -> torch.Tensor:
    """Factors between 0.5 and 1 in size. Drawing one for each value would cost more than the model."""
    uniform = torch.rand(2 * _PATTERN_LENGTH, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return (uniform - 0.5) + (uniform - 0.5).sign() / 2


def has_few_digits(values: torch.Tensor) -> torch.Tensor:
    """Numbers such as 2.5 carry no rounding error, so what happens exactly at them is no tie."""
    mantissa_bits = round(-math.log2(torch.finfo(values.dtype).eps))
    return values.contiguous().view(_INTEGERS[values.element_size()]) & ((1 << (mantissa_bits + 1) // 2) - 1) == 0


def is_round(values: torch.Tensor) -> torch.Tensor:
    """A tensor of one repeated value counts as inexact all the same: it cancels exactly where real data would not."""
    is_constant = values.numel() > 1 and bool((values == values.reshape(-1)[0]).all())
    return has_few_digits(values) & (not is_constant)
