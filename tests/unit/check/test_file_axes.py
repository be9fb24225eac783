"""A file's own dynamic axes are checked without being asked for."""

from dataclasses import replace

import pytest
import torch
from torch import nn, randn

from torchparity import Axis, Target
from torchparity.backends import registry
from torchparity.check import pipeline
from torchparity.check.workspace import Workspace
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner

NAMED = {"x": {0: "rows", 1: "time", 2: "features"}, "mask": {0: "rows", 1: "time"}}


class Pool(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.gain = fault, nn.Parameter(torch.arange(1.0, 5))

    def forward(self, x, mask):
        mask = mask[:1] if self.fault == "the first row's mask" else mask
        length = int(x.shape[1]) if self.fault == "a frozen length" else x.shape[1]
        return (x * self.gain * mask[..., None]).sum(1) / length


def example(length=5):
    return randn(1, 5, 4), (torch.arange(5) < length).long()[None]


@pytest.fixture
def shipped(tmp_path):
    def export(fault=None, axes=NAMED, **keys):
        path = tmp_path / "m.onnx"
        torch.onnx.export(Pool(fault), example(), path, dynamo=False, input_names=["x", "mask"], dynamic_axes=axes)
        return registry.create("onnx-file", file=str(path), **keys)

    return export


@pytest.mark.parametrize(
    ("axes", "names"),
    [(NAMED, ["rows", "time"]), ({"x": [0, 1, 2], "mask": [0, 1]}, ["x_dynamic_axes_1", "x_dynamic_axes_2"])],
)
def test_the_axes_that_the_model_can_follow_are_varied(check, shipped, axes, names):
    outcome = check(Pool(), *example(), backend=shipped(axes=axes), strict=True)
    assert outcome.status == "pass", outcome.detail
    tried = outcome.accuracy.dynamic_axes
    assert list(tried) == names and [sizes[0] for sizes in tried.values()] == [1, 5]
    assert any("the model ran only at the example's size" in note for note in outcome.accuracy.notes)


def test_a_file_that_is_right_at_one_size_fails_unless_it_is_kept_there(check, shipped):
    backend = shipped("a frozen length")
    outcome = check(Pool(), *example(), backend=backend)
    assert outcome.status == "fail_accuracy" and "The file declares time as dynamic" in outcome.detail
    assert check(Pool(), *example(), backend=shipped("a frozen length", static=True)).status == "pass"
    assert check(Pool(), *example(), backend=backend, shapes="dynamic_batch").status == "pass"
    only_five = Target(Pool(), example(), valid=lambda x, mask: x.shape[1] == 5)
    assert check(only_five, backend=backend).status == "pass"


def test_the_targets_own_axis_comes_first(check, shipped):
    target = Target(Pool(), example(), dynamic_axes=[Axis("frames", {"x": 1, "mask": 1}, sizes=[7])])
    tried = check(target, backend=shipped(), search="off").accuracy.dynamic_axes
    assert tried == {"frames": [5, 7], "rows": [1, 4]}


def test_a_librarys_inputs_are_joined_into_a_batch_of_different_rows(shipped, tmp_path):
    built = Built(Target(Pool(), example(), more_inputs=[example(2), example(4)]), "seeded", has_varied_inputs=True)
    backend = shipped("the first row's mask")
    outcome = pipeline.run_check(built, backend, CaseOptions(search="off"), Workspace(tmp_path / "out"))
    assert (outcome.status, outcome.accuracy.failed_input) == ("fail_accuracy", "rows 4, joined from other inputs")


def test_shapes_static_reaches_the_back_end_and_the_command_that_repeats_the_case(shipped):
    options = CheckOptions(targets=["timm:resnet18"], onnx=[shipped().path])
    usual, static = Planner(options), Planner(replace(options, shapes=["static"]))
    assert (usual.backends["onnx-file"].static, static.backends["onnx-file"].static) == (False, True)
    assert "--shapes" not in usual.narrowed(usual.cases[0]).flags()
    assert "static" in static.narrowed(static.cases[0]).flags()


def test_an_axis_is_not_blamed_for_data_that_differs_in_a_fixed_size(check, shipped):
    backend = shipped(axes={"x": {0: "rows"}, "mask": {0: "rows"}})
    outcome = check(Pool(), *example(), backend=backend, data=[(randn(1, 7, 4), torch.ones(1, 7).long())] * 3)
    assert outcome.status == "fail_to_run" and "x.shape[1] is not as in the example" in outcome.detail, outcome.detail
