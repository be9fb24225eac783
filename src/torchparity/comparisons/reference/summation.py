"""How much a long sum depends on the order of its terms.

torch adds in a tree, which is nearly exact, so its own error says nothing of this. A runtime may as rightly add term by
term. Its error then grows with the root of their number, and with the number itself where they are equal.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchparity.calls.flow import name_of
from torchparity.comparisons.reference.tolerance import margin

NORMALISATIONS = ("batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm")
SPREADS = ("var", "std")
_POOLS = ("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
_NORMS = ("norm", "normalize", "linalg_norm", "linalg_vector_norm")
_LOSSES = (
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "nll_loss",
    "cross_entropy",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "kl_div",
)
# For each reduction, the position of its argument `dim`.
_DIM = dict.fromkeys(("sum", "mean", "logsumexp", *SPREADS), 1) | dict.fromkeys(_NORMS, 2)
FUNCTIONS = frozenset({*NORMALISATIONS, *_POOLS, *_LOSSES, *_DIM})
_ELEMENTWISE = ("add", "sub", "mul", "div", "addcmul", "addcdiv")
_CHANNELS_LAST = ("linear", "addmm", "layer_norm", "rms_norm")
_CHANNELS_FIRST = (
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *("batch_norm", "group_norm", "instance_norm", "prelu"),
)
# These use an operand, such as a bias, at many places of their result. Its gradient is a sum over those places.
BROADCASTS = frozenset({*_ELEMENTWISE, *_CHANNELS_LAST, *_CHANNELS_FIRST})
_UNREDUCED = {"reduction": "none"}
_FEWEST_TERMS = 64  # Fewer stay within the margin in any order.
_MOST_SUMS = 64  # Of more sums in one call, this many are tried.


def order_error(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    """The relative error of a call's sums when added term by term, or 0 where the usual margin covers it."""
    name, x = name_of(func), args[0]
    if name in _LOSSES:
        name, x = "sum", None if kwargs.get("reduction", "none") == "none" else func(*args, **kwargs | _UNREDUCED)
        args, kwargs = (), {}
    # Half-precision kernels add up in float32.
    if not (isinstance(x, torch.Tensor) and x.dtype in (torch.float32, torch.float64) and x.layout == torch.strided):
        return 0.0
    if x.is_nested or x.numel() < _FEWEST_TERMS or not (found := _terms(name, x, args, kwargs)):
        return 0.0
    terms, length = found
    if length < _FEWEST_TERMS:
        return 0.0
    rows = terms.detach().reshape(-1, length)
    values = rows[:: math.ceil(len(rows) / _MOST_SUMS)].cpu().numpy()
    with np.errstate(all="ignore"):
        error = _in_turn(np.exp(values - values.max(1, keepdims=True)) if name == "logsumexp" else values)
        if name in (*NORMALISATIONS, *SPREADS, *_NORMS):
            error = max(error, _in_turn(values**2), _in_turn((values - values.mean(1, keepdims=True)) ** 2))
    return error if error > margin(x.dtype) * torch.finfo(x.dtype).eps else 0.0


def is_broadcast(name: str, operand: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    """Whether one of the ``BROADCASTS`` repeats this one of its ``operands``."""
    if name in _ELEMENTWISE:
        return operand.numel() * _FEWEST_TERMS <= max(each.numel() for each in operands)
    return operand.dim() == 1 or (name in NORMALISATIONS and operand is not operands[0])


def gradient_order_error(name: str, operand: torch.Size, gradient: torch.Tensor) -> float:
    """The ``order_error`` of the gradient of a broadcast operand of this shape, given the result's ``gradient``."""
    kept = (1, *operand) if name in _CHANNELS_FIRST else (*[1] * (gradient.dim() - len(operand)), *operand)
    dims = [dim for dim in range(gradient.dim()) if dim >= len(kept) or kept[dim] == 1]
    return order_error(torch.sum, (gradient, dims), {}) if dims else 0.0


def _terms(
    name: str, x: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[torch.Tensor, int] | None:
    """``x`` with the terms of each sum next to each other, and how many each sum has."""

    def argument(position: int, *keywords: str) -> Any:
        return args[position] if len(args) > position else next((kwargs[k] for k in keywords if k in kwargs), None)

    if name in _DIM:
        dim = argument(_DIM[name], "dim", "axis")
        dims = (
            [dim] if type(dim) is int else list(dim) if isinstance(dim, tuple | list) and dim else list(range(x.dim()))
        )
        return x.movedim(dims, list(range(-len(dims), 0))), math.prod(x.shape[d] for d in dims)
    if name in ("layer_norm", "rms_norm"):
        return x, int(np.prod(argument(1, "normalized_shape")))
    if name == "group_norm":
        return x, x[0].numel() // argument(1, "num_groups")
    if name == "instance_norm":
        return x, x[0, 0].numel()
    if name == "batch_norm":
        return (x.transpose(0, 1), x[:, 0].numel()) if kwargs.get("training") else None
    # torch itself adds up a pool's windows term by term, unless there is only one.
    is_global = set(np.ravel(argument(1, "output_size"))) == {1}
    return (x, math.prod(x.shape[-int(name[-2]) :])) if is_global else None


def _in_turn(rows: np.ndarray) -> float:
    """The largest error of any row's running sum. torch's own ``cumsum`` would add up in float64."""
    exact = rows.cumsum(1, dtype=np.float64 if rows.dtype == np.float32 else np.longdouble)
    errors = np.abs(rows.cumsum(1) - exact).max(1) / np.abs(exact).max(1)
    return float(np.nan_to_num(errors, nan=0, posinf=0).max())
