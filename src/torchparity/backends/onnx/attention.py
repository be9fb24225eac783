"""What the fused attention in a decoder's graph asks of its caller.

GroupQueryAttention takes no mask. It is told how many tokens each row has, and takes those to be the row's first ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchparity.backends.onnx import reading

_COUNTS = {"GroupQueryAttention": 5, "SparseAttention": 8}  # the place of the input with each row's count of tokens
_CACHE = slice(3, 5)  # of the inputs of both
_COPIES = ("Cast", "Identity")
_SHAPE_ONLY = ("Shape", "Size")


@dataclass(frozen=True)
class Attention:
    counting: str  # the operator that gets the sum of each row of attention_mask in place of the mask, if one does
    windows: dict[str, int]  # the inputs of the cache that hold only a sliding window, each with that length


def of(graph: Any) -> Attention:
    nodes = [node for each in reading.graphs(graph) for node in each.node]
    makers = {name: node for node in nodes for name in node.output if name}

    def source(name: str) -> str:
        while name in makers and makers[name].op_type in _COPIES:
            name = makers[name].input[0]
        return name

    def sums_mask(node: Any) -> bool:
        return bool(node.op_type == "ReduceSum" and source(node.input[0]) == "attention_mask")

    counting, windows = "", {}
    for node in nodes:
        if len(node.input) <= _COUNTS.get(node.op_type, len(node.input)):
            continue
        if not counting and _comes_from(node.input[_COUNTS[node.op_type]], sums_mask, makers):
            counting = node.op_type
        numbers = {each.name: each.i for each in node.attribute}
        if numbers.get("sliding_window_cache"):
            windows |= dict.fromkeys(map(source, node.input[_CACHE]), max(numbers.get("local_window_size", 0), 0))
    return Attention(counting, windows)


def _comes_from(name: str, is_wanted: Callable[[Any], bool], makers: dict[str, Any]) -> bool:
    """Whether a value is computed from the result of such a node, and not merely from its shape."""
    waiting, seen = [name], {name}
    while waiting:
        node = makers.get(waiting.pop())
        if node is None or node.op_type in _SHAPE_ONLY:
            continue
        if is_wanted(node):
            return True
        waiting += set(node.input) - seen
        seen.update(node.input)
    return False
