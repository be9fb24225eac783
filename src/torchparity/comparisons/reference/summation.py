"""The error of a long sum, which depends on the order of its terms.

torch adds in a tree, which is nearly exact, so its own error says nothing of this. A runtime may as rightly add term by
term. Its error then grows with the root of their number, and with the number itself where they are equal.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchparity.calls import operators
from torchparity.calls.flow import name_of
from torchparity.comparisons.reference.tolerance import margin

_SPREADS = ("var", "std", "var_mean", "std_mean")
_REDUCTIONS = ("sum", "cumsum", "nansum", "mean", "logsumexp", "linalg_vector_norm", "norm", *_SPREADS)
_LOSSES = (
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "nll_loss_forward",
    "nll_loss2d_forward",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
# The gradients of a layer's bias and scale are sums over all places. These are their numbers among the results.
_BACKWARD = dict.fromkeys((f"native_{kind}_norm_backward" for kind in ("batch", "group", "layer")), (1, 2))
_BACKWARD["convolution_backward"] = (2, 2)
_ORDER_MARGIN = 4  # One other order of a sum only suggests the size of the error that any other has.
_FEWEST_TERMS = 64  # Fewer stay within the margin in any order.
_MOST_SOFTMAX_ERROR = 0.02
_MASKED = -9000  # A row of scores that are all below this is one that a mask covers.
_MOST_SUMS = 64  # Of more sums in one call, this many are tried.


class SumErrors(NamedTuple):
    """Relative errors. An operator that subtracts a mean is as sensitive to that mean as to its operand."""

    of_operand: float = 0.0
    of_results: Mapping[int, float] = {}
    of_logarithm: float = 0.0  # of the numbers whose logarithms the result holds


def errors_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SumErrors:
    name = name_of(func)
    if name in ("_softmax", "_safe_softmax"):
        return SumErrors(0, {0: _of_trained_softmax(args[0], args[1])})
    if name == "_log_softmax":
        return SumErrors(of_logarithm=_of_trained_softmax(args[0], args[1]))
    is_normalisation = name.endswith(("batch_norm", "layer_norm", "group_norm", "rms_norm", "batch_norm_legit"))
    if not (is_normalisation or name in _REDUCTIONS or name in _LOSSES or name in _BACKWARD):
        return SumErrors()
    x, given = args[0], operators.by_name(func, args, kwargs)
    if not (operators.is_plain(x) and x.is_floating_point() and x.numel()):
        return SumErrors()
    if name in _LOSSES:
        terms = func(**given | {"reduction": 0}) if given["reduction"] else x.new_zeros(1)
        return SumErrors(0, {0: order_error(_rows(terms[0] if isinstance(terms, tuple) else terms))})
    if name in _BACKWARD:
        is_last = name == "native_layer_norm_backward"
        dims = range(x.dim() - len(given["normalized_shape"])) if is_last else [0, *range(2, x.dim())]
        return SumErrors(0, dict.fromkeys(_BACKWARD[name], order_error(_rows(x, dims)) if dims else 0.0))
    rows = _normalised_rows(name, x, given) if is_normalisation else _rows(x, given.get("dim"))
    if rows is None:
        return SumErrors()
    least = margin(x.dtype) * torch.finfo(x.dtype).eps
    error = order_error(rows.softmax(1) if name == "logsumexp" else rows)
    if is_normalisation or name in _SPREADS or "norm" in name:
        error = max(error, order_error(rows.square()), order_error((rows - rows.mean(1, keepdim=True)).square()))
    if not (is_normalisation or name in _SPREADS):
        return SumErrors(0, {0: max(error, least if name == "mean" else 0.0)})
    # Where the values are nearly equal, subtracting their mean leaves little but its error.
    offset = float((rows.float().mean(1).abs() / rows.float().square().mean(1).sqrt()).nan_to_num(0, 0, 0).max())
    of_mean = max(error, least * offset)
    # A normalisation's second result is that mean, which the backward pass subtracts again.
    return SumErrors(of_mean, {1: of_mean} if is_normalisation else {0: error})


def _of_trained_softmax(scores: torch.Tensor, dim: int) -> float:
    """Fused attention and losses compute it for the backward pass as ``exp(scores - logsumexp)``, in float32 or better.

    The rounding of that sum then reaches even a probability of 1, which no error of the scores would move.
    """
    if not (scores.requires_grad and operators.is_plain(scores) and scores.is_floating_point() and scores.numel()):
        return 0.0
    sums = scores.detach().amax(dim).nan_to_num(0, 0, 0)
    largest = float(sums.masked_fill(sums < _MASKED, 0).abs().max())
    error = _ORDER_MARGIN * largest * torch.finfo(torch.promote_types(scores.dtype, torch.float32)).eps
    return min(error, _MOST_SOFTMAX_ERROR)


def _rows(x: torch.Tensor, dims: Sequence[int] | int | None = None) -> torch.Tensor:
    """A row for each of some of the sums over these dimensions, or over all."""
    summed = [dims] if isinstance(dims, int) else list(dims or range(x.dim()))
    if not x.dim():
        return x.reshape(1, 1)
    length = math.prod(x.shape[dim] for dim in summed)
    rows = x.movedim(summed, list(range(-len(summed), 0))).reshape(-1, length)
    return rows[:: math.ceil(len(rows) / _MOST_SUMS)]


def _normalised_rows(name: str, x: torch.Tensor, given: dict[str, Any]) -> torch.Tensor | None:
    if "normalized_shape" in given:
        return _rows(x, range(-len(given["normalized_shape"]), 0))
    if "group" in given:
        return _rows(x.reshape(len(x), given["group"], -1), -1)
    return _rows(x, [0, *range(2, x.dim())]) if given.get("training") else None


def order_error(rows: torch.Tensor) -> float:
    """The relative error that a sum of each row may have in another order, or 0 where the usual margin covers it."""
    if rows.shape[1] < _FEWEST_TERMS or rows.element_size() < 4:  # Half-precision kernels add up in float32.
        return 0.0
    terms = rows.detach().cpu().numpy()
    with np.errstate(all="ignore"):  # torch's own cumsum would add up in float64.
        exact = terms.cumsum(1, dtype=np.float64 if terms.dtype == np.float32 else np.longdouble)
        errors = np.abs(terms.cumsum(1) - exact).max(1) / np.abs(exact).max(1)
    error = float(np.nan_to_num(errors, nan=0, posinf=0).max())
    return _ORDER_MARGIN * error if error > margin(rows.dtype) * torch.finfo(rows.dtype).eps else 0.0
