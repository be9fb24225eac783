"""Operators in float64 that widen only a part of a large operand at a time.

One matrix or table may be most of a model, and float64 takes four times the room of bfloat16.
"""

from collections.abc import Callable
from typing import Any

import torch

from torchparity.calls import operators
from torchparity.calls.operators import Arguments

BLOCK = 2**20  # elements
_ATEN = torch.ops.aten
# The last two arguments of each are the factors. One before them is added to the product.
PRODUCTS = (_ATEN.mm.default, _ATEN.bmm.default, _ATEN.addmm.default, _ATEN.baddbmm.default)
_BAGS = (_ATEN._embedding_bag.default, _ATEN._embedding_bag_forward_only.default)

Widen = Callable[[Any], Any]


def in_parts(func: Any, args: Arguments, kwargs: dict[str, Any], widened: Widen) -> torch.Tensor | None:
    """The operator's first result. None for another operator, and for small operands."""
    if func in PRODUCTS and max(args[-2].numel(), args[-1].numel()) > BLOCK and all(each.numel() for each in args):
        return _product(func, args, kwargs, widened)
    if func in _BAGS and args[0].numel() > BLOCK and args[1].numel():
        return _bags(func, operators.by_name(func, args, kwargs), widened)
    return None


def _product(func: Any, args: Arguments, kwargs: dict[str, Any], widened: Widen) -> torch.Tensor:
    """The larger factor is split along a dimension that is not summed over, so each element has its whole sum."""
    *added, left, right = args
    splits_rows = left.numel() > right.numel()
    large, dim = (left, -2) if splits_rows else (right, -1)
    other = widened(right if splits_rows else left)
    result: torch.Tensor = other.new_empty(*left.shape[:-1], right.shape[-1])
    terms = [widened(term).expand_as(result) for term in added]
    size = max(1, BLOCK * large.shape[dim] // large.numel())
    for block, place, *own_terms in zip(*(each.split(size, dim) for each in (large, result, *terms)), strict=True):
        factors = (widened(block), other) if splits_rows else (other, widened(block))
        place.copy_(func(*own_terms, *factors, **kwargs))
    return result


def _bags(func: Any, given: dict[str, Any], widened: Widen) -> torch.Tensor:
    """From a table of only the rows that are read."""
    rows, places = given["indices"].unique(return_inverse=True)
    table = torch.cat([widened(part)[widened(own)] for part, own in _by_block(given["weight"], rows.long())])
    padding = (rows == given["padding_idx"]).nonzero()
    smaller = {"indices": places.to(rows.dtype), "padding_idx": int(padding) if len(padding) else -1}
    others = {name: widened(value) for name, value in (given | smaller).items() if name != "weight"}
    result: torch.Tensor = func(table, **others)[0]
    return result


def _by_block(table: torch.Tensor, rows: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The blocks that hold any of these sorted rows, with their places there. A copy would lose a twin in float64."""
    size = max(1, BLOCK // table.shape[1])
    blocks, counts = (rows // size).unique_consecutive(return_counts=True)
    starts = (blocks * size).tolist()
    return [(table[n : n + size], own - n) for n, own in zip(starts, rows.split(counts.tolist()), strict=True)]
