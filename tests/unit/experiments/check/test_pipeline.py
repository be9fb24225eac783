"""Faults planted behind the two models of the quick bench, at full size."""

import functools

import pytest
import torch

from torchparity.backends import user
from torchparity.experiments.check.pipeline import SharedModel, Workspace, run_check
from torchparity.models import loaded, suites
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites import QUICK_MODELS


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
def test_planted_fault(suite, model, fault, tmp_path):
    class Faulty:
        def prepare(self, request):
            flat, other_inputs = request.flatten(), shared(suite, model).loaded.more_inputs[-1].tensors().values()
            return flat.restore(lambda *tensors: FAULTS[fault](list(flat(*tensors)), lambda: flat(*other_inputs)))

    outcome = run_check(shared(suite, model), user.adopt(Faulty()), CaseOptions(), Workspace(tmp_path))
    assert outcome.status == ("pass" if fault == "none" else "fail_accuracy")
    assert outcome.accuracy.reference == "float64"
