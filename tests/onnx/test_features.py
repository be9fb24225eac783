"""Shapes, control flow, structured inputs and outputs, opsets, external data and custom operators."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn, randn

import onnx
from torchparity import Axis, Target
from torchparity.backends.registry import EXPORTERS

pytestmark = pytest.mark.parametrize("backend", EXPORTERS)


def exported(parity):
    return onnx.load(parity.folder / "model.onnx", load_external_data=False)


def operators(parity):
    return {node.op_type for node in exported(parity).graph.node}


def test_dynamic_batch(parity, backend):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(64, 5))
    outcome = parity(model, randn(2, 3, 6, 6), backend=backend, shapes="dynamic_batch")
    assert {1, 2, 5, 512} < set(outcome.accuracy.dynamic_axes["batch"])


def test_dynamic_image_size(parity, backend):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1))
    axes = [Axis("height", {0: 2}, min=5, max=40), Axis("width", {0: 3}, min=5, max=40)]
    parity(Target(model, (randn(2, 3, 9, 12),), dynamic_axes=axes), backend=backend)


class Positions(nn.Module):
    def forward(self, x):
        length = x.shape[1]
        causal = torch.ones(length, length).tril()
        return causal @ x + torch.arange(length)[:, None] / length


def test_tensors_made_from_a_dynamic_length(parity, backend):
    parity(Target(Positions(), (randn(2, 6, 4),), dynamic_axes=[Axis("length", {"x": 1}, max=30)]), backend=backend)


def test_recurrent_layer_at_other_lengths(parity, backend):
    parity(Target(nn.GRU(4, 5), (randn(6, 2, 4),), dynamic_axes=[Axis("length", {0: 0}, min=2)]), backend=backend)


def test_output_size_that_depends_on_values(parity, backend):
    parity(lambda x: (x > 0.3).nonzero(), randn(5, 6), backend=backend)


class Cond(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 3, (x,))


def test_cond(parity, backend):
    parity(Cond(), randn(3, 4), backend=backend)
    assert "If" in operators(parity)


def branch_and_loop(x):
    x = x * 2 if bool(x.sum() > 0) else x - 3
    while bool(x.abs().sum() < 100):
        x = x.abs() * 2 + 1
    return x


def test_scripted_branch_and_loop(parity, backend):
    scripted = torch.jit._script.script(branch_and_loop)
    parity(lambda x: scripted(x), randn(3, 4), backend=backend)
    assert {"If", "Loop"} <= operators(parity)


def test_loop_over_layers_is_unrolled(parity, backend):
    parity(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), randn(2, 4), backend=backend)
    graph = exported(parity).graph
    assert [node.op_type for node in graph.node] == ["Gemm"] * 3


@dataclass
class Prediction:
    scores: torch.Tensor
    extras: dict


class Structured(nn.Module):
    def forward(self, batch, *, gain, shift=None, label="plain"):
        first, second = batch["pair"]
        scores = (first + second) * gain + (0 if shift is None else shift)
        return Prediction(scores, {"best": [scores.argmax(1), None], "label": label, "rows": scores.shape[0]})


def test_keyword_and_nested_inputs_and_outputs(parity, backend):
    target = Target(Structured(), ({"pair": [randn(3, 4), randn(3, 4)]},), {"gain": 2.5, "shift": randn(3, 1)})
    assert parity(target, backend=backend, shapes="dynamic_batch").accuracy.outputs == 5


def test_unused_input_and_output_returned_twice(parity, backend):
    parity(lambda x, unused: (y := x.exp(), y), randn(3), randn(2), backend=backend)


def test_input_returned_as_it_is(parity, backend):
    parity(lambda x, y: (x, x + y), randn(3), randn(3), backend=backend)


@pytest.mark.parametrize("opset", [17, 18, 20, 23])
def test_opset(parity, opset, backend):
    model = nn.Sequential(nn.LayerNorm(8), nn.GELU(), nn.TransformerEncoderLayer(8, 2, 16), nn.Softmax(1))
    parity(model, randn(5, 2, 8), backend=backend, opset=opset)
    assert ("Gelu" in operators(parity)) == (opset >= 20)  # That opset introduced it.


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(parity, dtype, backend):
    parity(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), randn(4, 8), backend=backend, dtype=dtype)


@pytest.mark.large
def test_weights_over_2_gb_go_to_external_data(parity, backend):
    # Several tables, since the TorchScript exporter copies each as it writes it, and cannot write one of over 2 GB.
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            for number in range(8):
                self.register_buffer(f"table{number}", torch.arange(2**25 + 2**18).view(-1, 64).add_(number))

        def forward(self, rows):
            return sum(number * table[rows] for number, table in enumerate(self.buffers(), 1))

    target = Target(Tables(), (torch.tensor([0, 2**19]),), more_inputs=[(torch.tensor([7, 1]),)], probes=False)
    parity(target, backend=backend)
    assert sum(file.stat().st_size for file in parity.folder.iterdir() if file.suffix != ".onnx") > 2**31


def test_custom_operator(parity, backend):
    @torch.library.custom_op("torchparity_test::scaled_relu", mutates_args=())
    def scaled_relu(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x.relu() * y

    scaled_relu.register_fake(lambda x, y: torch.empty_like(x))
    options = {}
    if backend == "dynamo-onnx":
        from onnxscript import opset18 as op

        table = {torch.ops.torchparity_test.scaled_relu.default: lambda x, y: op.Mul(op.Relu(x), y)}
        options = {"custom_translation_table": table}
    else:
        torch.onnx.register_custom_op_symbolic(
            "torchparity_test::scaled_relu", lambda g, x, y: g.op("Mul", g.op("Relu", x), y), 9
        )
    parity(lambda x, y: scaled_relu(x, y), randn(3, 4), randn(3, 4), backend=backend, export_options=options)
    assert {"Relu", "Mul"} <= operators(parity)
