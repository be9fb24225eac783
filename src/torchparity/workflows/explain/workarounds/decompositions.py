"""Operators written in terms of others, which back ends get right more often.

Each function is copied into ``workaround.py``, with those here that it calls. It gets the model's own call: the
function of torch, and then its arguments. A form of that call which it does not cover stays as it is.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

BY_FUNCTION: dict[str, Callable[..., Any]] = {}
FOR_INTEGERS = ("floor_divide", "integer_sum")  # These leave a call on floats as it is.


def _replaces(*functions: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(replacement: Callable[..., Any]) -> Callable[..., Any]:
        BY_FUNCTION.update(dict.fromkeys(functions, replacement))
        return replacement

    return register


@_replaces("amax", "amin", "max", "min", "argmax", "argmin")
def extreme_with_nan(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """A reduction that looks for NaN itself."""
    result = func(x, *args, **kwargs)
    if not x.is_floating_point() or any(map(torch.is_tensor, [*args, *kwargs.values()])):
        return result
    is_nan = x.isnan().to(x.dtype)
    has_nan = is_nan.sum(*args, **kwargs) > 0
    if func.__name__.startswith("arg"):
        return torch.where(has_nan, is_nan.argmax(*args, **kwargs), result)
    if torch.is_tensor(result):
        return result.masked_fill(has_nan, math.nan)
    places = torch.where(has_nan, is_nan.argmax(*args, **kwargs), result[1])
    return type(result)((result[0].masked_fill(has_nan, math.nan), places))


@_replaces("atan2", "arctan2")
def atan2(func: Any, y: Any, x: Any) -> Any:
    """The arc tangent of the quotient, turned into its quadrant."""
    is_below, is_left = (y < 0) | (1 / y < 0), (x < 0) | (1 / x < 0)  # The second test finds -0.0.
    angle = torch.atan(y / x).masked_fill(y == 0, 0)
    return torch.where(is_left, torch.where(is_below, angle - math.pi, angle + math.pi), angle)


@_replaces("avg_pool2d", "avg_pool3d")
def average_pool(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """A plain average, scaled to the divisor."""
    names = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")
    given = dict(zip(names, args, strict=False)) | kwargs
    divisor, kernel = given.pop("divisor_override", None), given["kernel_size"]
    if not divisor or given.get("ceil_mode"):
        return func(x, *args, **kwargs)
    sides = [kernel] if isinstance(kernel, int) else kernel
    count = math.prod(sides) ** (int(func.__name__[-2]) // len(sides))
    return func(x, **given | {"count_include_pad": True}) * (count / divisor)


@_replaces("floor_divide", "__floordiv__", "div", "divide")
def floor_divide(func: Any, a: Any, b: Any, **kwargs: Any) -> Any:
    """A division that is corrected by its remainder."""
    rounds_down = "floor" in func.__name__ or kwargs.get("rounding_mode") == "floor"
    if not rounds_down or any(isinstance(x, float) or (torch.is_tensor(x) and x.is_floating_point()) for x in (a, b)):
        return func(a, b, **kwargs)
    quotient = a // b
    quotient = quotient + (a - quotient * b) // b
    rest = a - quotient * b
    is_too_large = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    is_too_small = ((rest >= b) & (b > 0)) | ((rest <= b) & (b < 0))
    return quotient - is_too_large.to(quotient.dtype) + is_too_small.to(quotient.dtype)


@_replaces("sum")
def integer_sum(func: Any, x: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    """The last of the running sums."""
    if x.is_floating_point() or kwargs or not x.dim():
        return func(x, dim, keepdim, **kwargs)
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    for each in sorted((each % x.dim() for each in dims), reverse=True):
        x = x.long().cumsum(each).select(each, -1)
        x = x.unsqueeze(each) if keepdim else x
    return x


@_replaces("any", "all")
def of_truth_values(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The same reduction of truth values."""
    return func(x if x.dtype in (torch.bool, torch.uint8) else x != 0, *args, **kwargs)


@_replaces("index_add", "index_add_")
def index_add(func: Any, x: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    """A scatter_add."""
    places = index.long().view([-1 if each == dim % x.dim() else 1 for each in range(x.dim())])
    result = x.scatter_add(dim, places.expand_as(source), source if alpha == 1 else source * alpha)
    return x.copy_(result) if func.__name__.endswith("_") else result


@_replaces("index_put", "index_put_")
def accumulating_put(func: Any, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    """A scatter_add."""
    if not accumulate or any(index is None or index.dtype in (torch.bool, torch.uint8) for index in indices):
        return func(x, indices, values, accumulate)
    places: Any = 0
    for dim, index in enumerate(indices):
        places = places * x.shape[dim] + torch.where(index < 0, index + x.shape[dim], index).long()
    rows = x.flatten(0, len(indices) - 1)
    source = values.to(x.device).expand(*places.shape, *rows.shape[1:]).reshape(-1, *rows.shape[1:])
    result = index_add(torch.index_add, rows, 0, places.to(x.device).reshape(-1), source).view_as(x)
    return x.copy_(result) if func.__name__.endswith("_") else result


@_replaces("scatter_reduce", "scatter_reduce_")
def scatter_mean(func: Any, x: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True) -> Any:
    """A scattered sum, divided by a scattered count."""
    if reduce != "mean" or not x.is_floating_point():
        return func(x, dim, index, src, reduce, include_self=include_self)
    count = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(src))
    total = torch.zeros_like(x).scatter_add(dim, index, src)
    result = (total + x) / (count + 1) if include_self else torch.where(count > 0, total / count.clamp(min=1), x)
    return x.copy_(result) if func.__name__.endswith("_") else result


@_replaces("interpolate")
def resize(func: Any, x: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **more: Any) -> Any:
    """A selection of rows, whose places are computed as eager computes them."""
    if more.get("antialias") or not mode.startswith(("nearest", "linear", "bilinear", "trilinear")):
        return func(x, size, scale_factor, mode, **more)
    given = scale_factor if size is None else size
    for dim, wanted in enumerate(given if isinstance(given, tuple | list) else [given] * (x.dim() - 2), 2):
        old = x.shape[dim]
        new = wanted if size is not None else _scaled_size(old, wanted)
        step = 1 / wanted if size is None and not more.get("recompute_scale_factor") else old / new
        steps = torch.arange(new, device=x.device).float()
        if mode.startswith("nearest"):
            places = (steps + 0.5 if mode == "nearest-exact" else steps) * step
            x = x.index_select(dim, places.long().clamp(max=old - 1))
            continue
        places = steps * ((old - 1) / (new - 1)) if more.get("align_corners") else (steps + 0.5) * step - 0.5
        before = places.clamp(min=0).long().clamp(max=old - 1)
        share = (places - before).clamp(0, 1).to(x.dtype).view(-1, *[1] * (x.dim() - dim - 1))
        after = (before + 1).clamp(max=old - 1)
        x = x.index_select(dim, before) * (1 - share) + x.index_select(dim, after) * share
    return x


def _scaled_size(size: Any, factor: float) -> Any:
    """Eager multiplies in float64, and an exported graph would in float32."""
    if type(size) is int:
        return int(size * factor)
    count = size if torch.is_tensor(size) else torch.scalar_tensor(size, dtype=torch.int64)
    scaled = (count.reshape(1).double() * torch.tensor([factor], dtype=torch.float64)).long().squeeze(0)
    return scaled if torch.is_tensor(size) else scaled.item()


@_replaces("searchsorted", "bucketize")
def count_of_smaller(func: Any, first: Any, second: Any, *, right: bool = False, **more: Any) -> Any:
    """A count of the boundaries below each value."""
    boundaries, values = (first, second) if func.__name__ == "searchsorted" else (second, first)
    if more.keys() - {"side", "out_int32"} or not torch.is_tensor(values):
        return func(first, second, right=right, **more)
    boundaries, values = boundaries.unsqueeze(-2) if boundaries.dim() > 1 else boundaries, values.unsqueeze(-1)
    is_above = boundaries > values if right or more.get("side") == "right" else boundaries >= values
    return (~is_above).long().sum(-1).to(torch.int32 if more.get("out_int32") else torch.int64)


@_replaces("sigmoid", "special_expit")
def sigmoid(func: Any, x: Any) -> Any:
    """A quotient of exponentials, which is exact in the tails."""
    small = torch.exp(-x.abs())
    return torch.where(x < 0, small, 1) / (1 + small)


@_replaces("log1p")
def log1p(func: Any, x: Any) -> Any:
    """A series for small values."""
    ratio = x / (2 + x)
    square = ratio * ratio
    series = 2 * ratio * (1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square / 9))))
    return torch.where(x.abs() < 0.25, series, torch.log(1 + x))


@_replaces("expm1")
def expm1(func: Any, x: Any) -> Any:
    """A series for small values."""
    series = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6 * (1 + x / 7))))))
    return torch.where(x.abs() < 0.25, series, torch.exp(x) - 1)


@_replaces("softplus")
def softplus(func: Any, x: Any, beta: float = 1, threshold: float = 20) -> Any:
    """A logarithm that is exact in the tails."""
    scaled = x * beta
    return torch.where(scaled > threshold, x, (scaled.clamp(min=0) + log1p(func, torch.exp(-scaled.abs()))) / beta)


@_replaces("log_sigmoid")
def log_sigmoid(func: Any, x: Any) -> Any:
    """A logarithm that is exact in the tails."""
    return x.clamp(max=0) - log1p(func, torch.exp(-x.abs()))


@_replaces("logaddexp")
def logaddexp(func: Any, a: Any, b: Any) -> Any:
    """A sum relative to the larger term."""
    gap = (a - b).abs().masked_fill(a == b, 0)  # Two equal infinities have no difference.
    return torch.maximum(a, b) + log1p(func, torch.exp(-gap))


@_replaces("logsumexp")
def logsumexp(func: Any, x: Any, dim: Any, keepdim: bool = False) -> Any:
    """A sum relative to the largest term."""
    x = x if x.is_floating_point() else x.float()
    largest = x.amax(dim, keepdim=True)
    largest = largest.masked_fill(largest.isinf(), 0)
    return (x - largest).exp().sum(dim, keepdim).log() + largest.sum(dim, keepdim)


@_replaces("isinf", "isfinite")
def beyond_the_range(func: Any, x: Any) -> Any:
    """A comparison with the largest value of the dtype, which also holds where a back end computes in a wider one."""
    if not x.is_floating_point():
        return func(x)
    size, largest = x.float().abs() if x.element_size() < 4 else x.abs(), torch.finfo(x.dtype).max
    return size > largest if func.__name__ == "isinf" else size <= largest


@_replaces("scaled_dot_product_attention")
def attention(func: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Attention that gives zeros for a row that sees nothing."""
    result = func(query, key, value, attn_mask, *args, **kwargs)
    if attn_mask is None:
        return result
    is_seen = attn_mask if attn_mask.dtype == torch.bool else attn_mask > -math.inf
    return result.masked_fill(~is_seen.any(-1, keepdim=True), 0)


@_replaces("_pad_packed_sequence")
def pad_packed(func: Any, data: Any, sizes: Any, batch_first: bool, value: float, total_length: int) -> Any:
    """An unpacking that fills the padding itself."""
    padded, lengths = func(data, sizes, batch_first, value, total_length)
    is_padding = torch.arange(padded.shape[int(batch_first)])[:, None].float() >= lengths.float()
    is_padding = is_padding.t() if batch_first else is_padding
    return padded.masked_fill(is_padding.unsqueeze(-1).to(padded.device), value), lengths
