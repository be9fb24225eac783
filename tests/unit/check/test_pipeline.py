"""Faults planted behind the two models of the quick bench, at full size."""

import functools

import pytest
import torch

from torchparity.backends import user
from torchparity.check.pipeline import SharedModel, run_check
from torchparity.check.workspace import Workspace
from torchparity.models import loaded
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites import registry as suites
from torchparity.models.suites.registry import QUICK_MODELS


@functools.cache
def shared(suite, model):
    return SharedModel(lambda: loaded.prepare(suites.get(suite).load(model, CaseOptions()), CaseOptions()))


def swapped(outputs, other):
    return outputs[::-1] if len(outputs) > 1 else [outputs[0].roll(1, -1)]


def one_element_off(outputs, other):
    last = outputs[-1].clone()
    last.view(-1)[last.abs().view(-1).argsort()[last.numel() // 4]] *= 1.01  # smaller than three in four
    return [*outputs[:-1], last]


FAULTS = {
    "zeros": lambda outputs, other: [torch.zeros_like(out) for out in outputs],
    "another input's output": lambda outputs, other: other(),
    "swapped outputs": swapped,
    "a scale of 1.001": lambda outputs, other: [out * 1.001 for out in outputs],
    "rounding through float16": lambda outputs, other: [out.half().float() for out in outputs],
    "one element off by 1%": one_element_off,
    "none": lambda outputs, other: outputs,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("suite", "model"), QUICK_MODELS)
@pytest.mark.nightly
def test_planted_fault(suite, model, fault, tmp_path):
    class Faulty:
        def prepare(self, request):
            flat, other_inputs = request.flatten(), shared(suite, model).loaded.more_inputs[-1].tensors().values()
            return flat.restore(lambda *tensors: FAULTS[fault](list(flat(*tensors)), lambda: flat(*other_inputs)))

    outcome = run_check(shared(suite, model), user.adopt(Faulty()), CaseOptions(), Workspace(tmp_path))
    assert outcome.status == ("pass" if fault == "none" else "fail_accuracy")
    assert outcome.accuracy.reference == "float64"


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model[1], "negative_slope", 0.5),
        lambda model: model[0].weight.data.mul_(1.01),
        lambda model: model.__setitem__(1, torch.nn.ReLU()),
        lambda model: model[0].register_forward_hook(lambda layer, args, out: out + 0.01),
    ],
)
def test_a_back_ends_edits_in_place_are_checked_and_then_undone(check, edit):
    class Editing:
        def prepare(self, request):
            edit(request.module)
            return request.module

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LeakyReLU()), torch.randn(8, 4)
    before = model(x)
    assert check(model, x, backend=Editing()).status == "fail_accuracy"
    assert torch.equal(model(x), before)


def test_precision_follows_what_an_output_was_computed_with(check):
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    model.register_buffer("unused", torch.ones(2, dtype=torch.bfloat16))
    assert check(model, x, backend=lambda x: model(x) * 1.002).status == "fail_accuracy"
    assert check(model, x).accuracy.precision == "float32"


def test_a_python_boolean_among_the_outputs_exports(check):
    assert check(lambda x: {"y": x.relu(), "done": True}, torch.randn(9), backend="torchscript-onnx").status == "pass"
