"""What the fused attention in a decoder's graph asks of its caller.

GroupQueryAttention takes no mask. It is told how many tokens each row has, and takes those to be the row's first ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchparity.backends.onnx import reading

_COUNTS = {"GroupQueryAttention": 5, "SparseAttention": 8}  # the place of the input with each row's count of tokens
_CACHE = slice(3, 5)  # of the inputs of both
_COPIES = ("Cast", "Identity")
_AFTER_SUM = (
    *_COPIES,
    "Sub",
    "Add",
    "Clip",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
)  # These keep each row's own.


@dataclass(frozen=True)
class Attention:
    counting: str  # the operator that gets the sum of each row of attention_mask in place of the mask, if one does
    windows: dict[str, int]  # the inputs of the cache that hold only a sliding window, each with that length


def of(graph: Any) -> Attention:
    nodes = [node for each in reading.graphs(graph) for node in each.node]
    makers = {name: node for node in nodes for name in node.output if name}

    def source(name: str, through: Sequence[str] = _COPIES) -> str:
        seen = set()  # A damaged graph may have a cycle.
        while name in makers and makers[name].op_type in through and name not in seen:
            seen.add(name)
            name = makers[name].input[0]
        return name

    def is_sum_of_mask(name: str) -> bool:
        node = makers.get(source(name, _AFTER_SUM))
        return node is not None and node.op_type == "ReduceSum" and source(node.input[0]) == "attention_mask"

    counting, windows = "", dict[str, int]()
    for node in nodes:
        if len(node.input) <= _COUNTS.get(node.op_type, len(node.input)):
            continue
        if is_sum_of_mask(node.input[_COUNTS[node.op_type]]):
            counting = node.op_type
        numbers = {each.name: each.i for each in node.attribute}
        if numbers.get("sliding_window_cache"):
            windows |= dict.fromkeys(map(source, node.input[_CACHE]), max(numbers.get("local_window_size", 0), 0))
    return Attention(counting, windows)
