from typing import NamedTuple

import pytest
import torch
from torch import nn, randn
from torch.nn.utils import prune

from torchparity import Target, assert_parity
from torchparity.hardware import devices


@pytest.mark.parametrize(
    "allow",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "tf32"),
    ],
    ids=["the older switches", "the newer"],
)
def test_the_verdict_is_reached_in_true_float32_whatever_the_model_allows(allow):
    def switches():
        backends = torch.backends
        return [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)]

    model, seen = nn.Linear(4, 4), set()
    model.register_forward_hook(lambda *_: seen.update(switches()))
    with devices.settings_restored():
        allow()
        allowed = switches()
        assert_parity(model, randn(3, 4), backend="dynamo-onnx")
        assert switches() == allowed
    assert "tf32" in allowed and seen <= {"ieee", "none"}
    assert torch.get_float32_matmul_precision() == "highest"


def test_assert_parity_works_beside_torchs_own_test_helpers(monkeypatch):
    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", False)  # as importing them does
    assert torch.backends.flags_frozen()
    assert_parity(nn.Linear(4, 4), randn(3, 4), backend="torchscript-onnx")


def test_assert_parity_says_what_is_wrong():
    model = nn.AvgPool2d(2, divisor_override=1)
    with pytest.raises(AssertionError, match=r"torchscript-onnx: fail_accuracy at compare: on input 'example', out: "):
        assert_parity(model, randn(1, 2, 4, 4), backend=["eager", "torchscript-onnx"])


def test_assert_parity_leaves_the_model_and_the_generator_alone():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), randn(9, 4)
    weight, random_state = model[0].weight.detach().clone(), torch.get_rng_state()
    assert_parity(Target(model, (x,)), backend="eager", dtype="bfloat16")
    assert_parity(model, (x,), backend=["torchscript-onnx"], dynamic_batch=True)
    assert model.training and torch.equal(model[0].weight, weight)
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "dynamo_onnx"}, "Did you mean 'dynamo-onnx'"),
        ({"backend": "dynamo-onnx", "training": True}, "nothing was checked"),
    ],
)
def test_assert_parity_refuses_a_wrong_call(options, words):
    with pytest.raises(ValueError, match=words):
        assert_parity(nn.Linear(2, 2), (randn(2, 2),), **options)


def test_assert_parity_refuses_inputs_beside_a_target():
    with pytest.raises(ValueError, match="more_inputs"):
        assert_parity(Target(nn.Linear(2, 2), (randn(2, 2),)), randn(3, 2))


def test_assert_parity_trains_under_no_grad():
    with torch.no_grad():
        assert_parity(nn.Linear(2, 2), randn(3, 2), backend="aot_eager", training=True)


def test_the_callers_compiled_code_is_kept():
    graphs, model, x = [], nn.Linear(4, 4).eval(), randn(3, 4)
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    compiled(x)
    assert_parity(model, (x,), backend="aot_eager")
    compiled(x)
    assert len(graphs) == 1


def test_what_went_unchecked_is_a_warning_and_fails_when_strict():
    model = nn.Identity()
    model.forward = lambda x: (x.sin(), x * float("nan"))
    with pytest.warns(UserWarning, match="has no finite value"):
        assert_parity(model, randn(8), backend="torchscript-onnx")
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_parity(model, randn(8), backend="torchscript-onnx", strict=True)


def test_a_back_end_that_is_a_named_tuple_is_one_back_end():
    class Scaled(NamedTuple):
        factor: float

        def prepare(self, request):
            return lambda x: request.module(x) * self.factor

    with pytest.raises(AssertionError, match="fail_accuracy"):
        assert_parity(nn.Linear(4, 2), (randn(3, 4),), backend=Scaled(1.01))


def bounded(layer):
    layer.weight.data = torch.renorm(layer.weight.data, 2, 0, 10.0)


def masked(layer):
    layer.weight.data *= torch.ones(16, 16).tril().to(layer.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("constrain", [bounded, masked])
def test_the_errors_of_the_reference_never_reach_weights_that_the_model_rewrites(constrain, dtype):
    class Constrained(nn.Linear):
        def forward(self, x):
            constrain(self)
            return super().forward(x)

    model = Constrained(16, 16, dtype=dtype)
    constrain(model)
    before = model.weight.detach().clone()
    assert_parity(model, (randn(4, 16, dtype=dtype),), candidate=lambda model: model)
    assert model.weight.equal(before)


def test_a_pruned_model_can_be_cast():
    model = prune.l1_unstructured(nn.Linear(16, 4), "weight", 0.5)
    assert assert_parity(model, (randn(4, 16),), candidate=lambda model: model, dtype="bfloat16")
    assert model.weight_orig.dtype == torch.float32
