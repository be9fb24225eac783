"""A check exports and compiles as its user would, and repairs nothing."""

import pytest
from torch import nn, randn

from torchparity import Axis, Target
from torchparity.backends import registry
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions


class Difference(nn.Module):
    def forward(self, before, after):
        return after - 2 * before


@pytest.mark.parametrize("backend", ["export", "dynamo-onnx"])
def test_an_example_that_passes_one_tensor_twice_fails_with_the_remedy(check, backend):
    frame = randn(2, 4)
    outcome = check(Difference(), frame, frame, backend=backend)
    assert outcome.status == "fail_accuracy"
    assert "one tensor as both before and after" in outcome.detail and "before.clone()" in outcome.detail
    assert "search off" not in outcome.detail
    assert check(Difference(), frame, frame.clone(), backend=backend).status == "pass"


def test_one_tensor_twice_passes_where_the_result_is_right(check):
    frame = randn(2, 4)
    assert check(Difference(), frame, frame, backend="eager").status == "pass"


def test_a_suites_own_example_is_exported_with_distinct_tensors(tmp_path):
    frame = randn(2, 4)
    built = Built(Target(Difference(), (frame, frame)), weights="seeded")
    assert run_check(built, registry.create("export"), CaseOptions(), Workspace(tmp_path)).status == "pass"


class Squeezing(nn.Module):
    def forward(self, x):
        y = x.squeeze()
        return y.softmax(y.dim() - 1).reshape(x.shape)


def test_an_example_of_one_row_is_exported_with_one_row(check):
    def outcome(rows, backend):
        return check(Target(Squeezing(), (randn(rows, 4),), dynamic_axes=[Axis("rows", {"x": 0})]), backend=backend)

    assert "The example has rows 1" in outcome(1, "torchscript-onnx").detail
    assert outcome(1, "torchscript-onnx").status == "fail_accuracy"


def test_torch_export_gets_two_rows_and_says_so(check):
    outcome = check(nn.Linear(4, 2), randn(1, 4), backend="export", shapes="dynamic_batch")
    assert outcome.status == "pass"
    assert any("the example has batch 1" in note for note in outcome.accuracy.notes)


@pytest.mark.parametrize("backend", registry.EXPORTERS)
def test_a_sound_export_of_one_row_passes(check, backend):
    assert check(nn.Linear(4, 2), randn(1, 4), backend=backend, shapes="dynamic_batch").status == "pass"


class WithLinear(nn.Linear):
    def __init__(self, after):
        super().__init__(4, 4)
        self.after = after

    def forward(self, x):
        return self.after(super().forward(x))


@pytest.mark.parametrize("backend", ["export", "torchscript-onnx"])
def test_the_export_is_made_with_gradients_on(check, backend):
    model = WithLinear(lambda y: y.relu() if y.requires_grad else y.tanh())
    assert check(model, randn(3, 4), backend=backend).status == "fail_accuracy"


def test_an_export_that_needs_no_grad_gets_it_and_a_note(check):
    model = WithLinear(lambda y: y * y.numpy().shape[1])
    outcome = check(model, randn(3, 4), backend="torchscript-onnx")
    assert outcome.status == "pass", outcome.detail
    assert any("torch.no_grad()" in note for note in outcome.accuracy.notes)


def test_the_fused_path_of_attention_is_left_as_it_is(check):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    assert check(layer, randn(2, 3, 8), backend="torchscript-onnx").status == "pass"
    frozen = check(layer.requires_grad_(False), randn(2, 3, 8), backend="torchscript-onnx")
    assert (frozen.status, frozen.stage) == ("fail_to_run", "export")
    assert "_transformer_encoder_layer_fwd" in frozen.detail
