"""Back ends for ``bench_fuzz.py``: eager itself, and one that corrupts ten combinations of two ATen operators."""

import copy
import os
from collections.abc import Callable
from typing import Any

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


# By two operators: what happens to the result of the second where it reads that of the first.
PLANTED: dict[tuple[str, str], Corruption] = {
    ("transpose", "sum"): _one_percent,
    ("slice", "add_"): _in_place,
    ("cat", "_softmax"): _last_element,
    ("convolution", "relu"): _one_percent,
    ("expand", "cumsum"): _last_element,
    ("sigmoid", "mul"): _one_percent,
    ("constant_pad_nd", "avg_pool2d"): _one_percent,
    ("flip", "gather"): _abort,
    ("permute", "bmm"): _one_percent,
    ("hardswish", "amin"): _one_percent,
}


def _name(node: Any) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


class _Corrupting(torch.fx.Interpreter):
    def run_node(self, node: Any) -> Any:
        value = super().run_node(node)
        for pair in {(_name(operand), _name(node)) for operand in node.all_input_nodes} & PLANTED.keys():
            value = PLANTED[pair](value)
        return value


class Planted:
    def prepare(self, request: Any) -> Callable[..., Any]:
        graphs: dict[Any, Any] = {}

        def call(*inputs: torch.Tensor) -> Any:
            # A graph holds for one layout, and tracing may write to its inputs.
            layouts = tuple((x.shape, x.stride()) for x in inputs)
            if layouts not in graphs:
                graphs[layouts] = _Corrupting(make_fx(request.module)(*copy.deepcopy(inputs)))
            return graphs[layouts].run(*inputs)

        return call
