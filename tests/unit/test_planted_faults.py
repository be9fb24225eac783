"""Faults planted behind the two models of the quick bench, at full size."""

import functools

import pytest
import torch

from torchparity.backends import trial
from torchparity.experiments.parity.plan import QUICK_MODELS
from torchparity.models import loading, subject
from torchparity.models.recipe import Recipe
from torchparity.results.failure import Steps
from torchparity.verdict import reference


@functools.cache
def reference_of(suite, model):
    return reference.build(subject.prepare(loading.load(model, suite, Recipe()).target), Steps())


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
    built = reference_of(suite, model)
    other_inputs = built.subject.more_inputs[-1].tensors().values()

    class Faulty:
        def prepare(self, request):
            flat = request.flatten()
            return flat.restore(lambda *tensors: FAULTS[fault](list(flat(*tensors)), lambda: flat(*other_inputs)))

    outcome = trial.attempt(Faulty(), built, Steps(), threads=1, folder=tmp_path)
    assert outcome.status == ("pass" if fault == "none" else "fail_accuracy")
    assert outcome.accuracy.reference == "float64"
