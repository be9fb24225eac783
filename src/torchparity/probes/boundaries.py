"""The numbers that a line of the model compares something with, as read from its source."""

import ast
import functools
import linecache
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torchparity.probes.watch import Place

_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda base, exponent: float(base) ** exponent,
    ast.LShift: lambda number, bits: number * 2.0**bits,
}


def compared_in(file: str, named: Mapping[str, float]) -> Iterator[tuple[Place, int]]:
    """With each line of its comparison. ``named`` has the values of the model's settings and global constants."""
    for comparison in _comparisons("".join(linecache.getlines(file))):
        for side in (comparison.left, *comparison.comparators):
            with suppress(LookupError, ArithmeticError, TypeError, ValueError):  # It is no constant.
                number = int(_value(side, named))
                lines = range(comparison.lineno, (comparison.end_lineno or comparison.lineno) + 1)
                yield from ((Place(file, line, 0), number) for line in lines)


@functools.lru_cache(maxsize=32)
def _comparisons(source: str) -> list[ast.Compare]:
    """Without those that only refuse an input, since there eager has no answer to differ from."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []
    refusals = {inner for node in nodes if _only_refuses(node) for inner in ast.walk(node)}
    found = (node for node in nodes if isinstance(node, ast.Compare) and node not in refusals)
    return [node for node in found if any(isinstance(each, _ORDERS) for each in node.ops)]


def _only_refuses(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return isinstance(node.body[-1], ast.Raise) and not node.orelse
    return isinstance(node, ast.Assert)


def _value(node: ast.expr, named: Mapping[str, float]) -> float:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    if isinstance(node, ast.Name | ast.Attribute):
        return named[node.id if isinstance(node, ast.Name) else node.attr]
    if isinstance(node, ast.BinOp):
        return float(_ARITHMETIC[type(node.op)](_value(node.left, named), _value(node.right, named)))
    raise LookupError
