"""Back ends for ``bench_fuzz.py``: eager itself, and ten that each corrupt one combination of two ATen operators."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx

Corruption = Callable[[torch.Tensor], torch.Tensor]


class Eager:
    supports_training = True

    def prepare(self, request: Any) -> Callable[..., Any]:
        return request.module


def _one_percent(value: torch.Tensor) -> torch.Tensor:
    return value * 1.01 if value.is_floating_point() else value


def _last_element(value: torch.Tensor) -> torch.Tensor:
    wrong = value.clone(memory_format=torch.contiguous_format)
    wrong.view(-1)[-1] = 0
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype).copy_(wrong)


def _in_place(value: torch.Tensor) -> torch.Tensor:
    return value.add_(0.01) if value.is_floating_point() else value


def _abort(value: torch.Tensor) -> torch.Tensor:
    os.abort()


class Planted(NamedTuple):
    """Runs a graph of ATen operators, and corrupts the result of ``second`` where it reads that of ``first``."""

    first: str
    second: str
    corrupt: Corruption

    def prepare(self, request: Any) -> Callable[..., Any]:
        def name(node: Any) -> str:
            return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))

        class Corrupting(torch.fx.Interpreter):
            def run_node(interpreter, node: Any) -> Any:
                value = super().run_node(node)
                is_hit = name(node) == self.second and self.first in map(name, node.all_input_nodes)
                return self.corrupt(value) if is_hit else value

        graphs: dict[Any, Any] = {}

        def call(*inputs: torch.Tensor) -> Any:
            if (shapes := tuple(x.shape for x in inputs)) not in graphs:
                graphs[shapes] = Corrupting(make_fx(request.module)(*(x.clone() for x in inputs)))
            return graphs[shapes].run(*inputs)

        return call


transpose_sum = Planted("transpose", "sum", _one_percent)
slice_add_ = Planted("slice", "add_", _in_place)
cat_softmax = Planted("cat", "_softmax", _last_element)
convolution_relu = Planted("convolution", "relu", _one_percent)
expand_cumsum = Planted("expand", "cumsum", _last_element)
sigmoid_mul = Planted("sigmoid", "mul", _one_percent)
pad_pool = Planted("constant_pad_nd", "avg_pool2d", _one_percent)
flip_gather = Planted("flip", "gather", _abort)
permute_bmm = Planted("permute", "bmm", _one_percent)
hardswish_amin = Planted("hardswish", "amin", _one_percent)
PLANTED = [name for name, value in dict(globals()).items() if isinstance(value, Planted)]
