"""The nodes to leave unquantised, found by quantising again."""

import json

import numpy as np
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

import onnx
from explaining import assert_stands_alone, explained
from torchparity import Target
from torchparity.backends import registry
from torchparity.workflows.explain.onnx_file.exclusions import choices
from torchparity.workflows.explain.record import LayerError

DATA = torch.randn(64, 4, 32, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """Layer 2 has huge weights for an input that is always 0, so that the others get few levels."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(5))
        self.layers[1].weight.data[0] = 0
        self.layers[2].weight.data[:, 0] = 30
        self.eval()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def dynamic(**options):
    return lambda source, path: quantization.quantize_dynamic(source, path, **options)


def static(**options):
    def quantise(source, path):
        feeds = iter([{"x": DATA.numpy()}])
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(feeds, None)})()
        quantization.quantize_static(source, path, reader, activation_type=QuantType.QUInt8, **options)

    return quantise


def in_blocks(source, path):
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


UNSIGNED = dynamic(weight_type=QuantType.QUInt8)


@pytest.fixture
def explain(tmp_path):
    def run(quantise, require="cosine>=0.97", float_file="float.onnx", model=Net):
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(model(), (DATA[:16],), tmp_path / "float.onnx", dynamo=False, **names)
        quantise(tmp_path / "float.onnx", tmp_path / "int8.onnx")
        np.savez(tmp_path / "data.npz", x=DATA.numpy())
        backend = registry.create("onnx-file", file=str(tmp_path / "int8.onnx"))
        flags = {"data": str(tmp_path / "data.npz"), "require": (require,)}
        return explained(
            Target(model(), (DATA[:16],)), backend, tmp_path, float_file and tmp_path / float_file, **flags
        )

    return run


@pytest.mark.parametrize(
    "quantise",
    [
        UNSIGNED,
        *(
            pytest.param(each, marks=pytest.mark.nightly)
            for each in (
                dynamic(per_channel=True, reduce_range=True),
                static(weight_type=QuantType.QUInt8),
                static(reduce_range=True, quant_format=QuantFormat.QOperator),
                in_blocks,
            )
        ),
    ],
)
def test_the_one_layer_that_matters_is_excluded(explain, tmp_path, quantise):
    found = explain(quantise)
    assert found.workaround and found.nodes_to_exclude == ["/layers.2/MatMul"] and not found.advice, found
    assert json.loads((tmp_path / "out/nodes_to_exclude.json").read_text()) == found.nodes_to_exclude
    assert_stands_alone(found.workaround)


def test_without_the_float_file_the_list_is_said_to_be_unchecked(explain):
    found = explain(UNSIGNED, float_file=None)
    assert not found.workaround and "not checked" in found.advice and "kB" in found.advice
    assert [layer.float_bytes for layer in found.layers] == [32 * 32 * 3] * 5


@pytest.mark.nightly
def test_earlier_exclusions_stay(explain):
    found = explain(dynamic(weight_type=QuantType.QUInt8, nodes_to_exclude=["/layers.4/MatMul"]))
    assert found.workaround and found.nodes_to_exclude == ["/layers.4/MatMul", "/layers.2/MatMul"], found


@pytest.mark.nightly
def test_a_float_file_of_other_weights_is_refused(explain, tmp_path):
    other = Net()
    for weight in other.parameters():
        weight.data.normal_()
    torch.onnx.export(other, (DATA[:16],), tmp_path / "other.onnx", dynamo=False, input_names=["x"])
    found = explain(UNSIGNED, float_file="other.onnx")
    assert not found.workaround and "could not be made again" in found.advice


@pytest.mark.nightly
def test_a_requirement_that_only_the_float_file_meets(explain):
    found = explain(UNSIGNED, require="snr>=80")
    assert not found.workaround and found.tried and "Only the file with every layer in float" in found.advice, found


def test_a_small_layer_comes_before_a_large_one_that_has_more_error():
    sizes_and_effects = [(1000, 0.3), (100, 0.2), (100, 0.1), (5000, 0.01)]
    layers = [LayerError(module="", module_class="", error=0, float_bytes=n, effect=e) for n, e in sizes_and_effects]
    assert [each.layers for each in choices(layers, 1000)] == [(1,), (1, 2), (0,), (0, 1), (0, 1, 2), (0, 1, 2, 3)]


class Residual(nn.Module):
    """As ``Net``, with what a static quantiser folds or shares: ReLU, pooling, a sum, and a Gemm."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.third = (nn.Conv1d(4, 4, 3, padding=1, bias=False) for _ in range(3))
        self.head = nn.Linear(64, 16)
        self.first.weight.data[0] = 0
        self.second.weight.data[:, 0] = 60
        self.eval()

    def forward(self, x):
        x = nn.functional.max_pool1d(self.first(x).relu(), 2)
        x = self.second(x).relu()
        return self.head((x + self.third(x)).flatten(1))


@pytest.mark.nightly
@pytest.mark.parametrize(
    "quantise",
    [UNSIGNED, static(weight_type=QuantType.QUInt8), static(reduce_range=True, op_types_to_quantize=["Conv", "Gemm"])],
    ids=["dynamic", "static", "some operators"],
)
def test_a_convolutional_file_is_made_again(explain, quantise):
    found = explain(quantise, "snr>=25", model=Residual)
    assert found.workaround and "/second/Conv" in found.nodes_to_exclude, found


@pytest.mark.nightly
def test_a_damaged_scale_needs_no_exclusion(explain):
    def damaged(source, path):
        quantization.quantize_dynamic(source, path, weight_type=QuantType.QUInt8, nodes_to_exclude=["/layers.2/MatMul"])
        file = onnx.load(path)
        scale = next(each for each in file.graph.initializer if each.name.endswith("_scale"))
        scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(3), scale.name))
        onnx.save(file, path)

    found = explain(damaged)
    assert found.workaround.summary == "quantise again" and "except for" in found.notes[-1], found
