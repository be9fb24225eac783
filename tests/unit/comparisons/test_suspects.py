"""The search also finds faults in an output for which the back end draws its own numbers."""

import pytest
import torch


def noisy(function, generator=None):
    return lambda x: function(x) + 0.05 * torch.randn(x.shape, generator=generator)


@pytest.mark.parametrize("fault", [lambda x: x.clamp(-6, 6), lambda x: x * x.is_contiguous()])
def test_a_fault_on_a_generated_input_fails(check, fault):
    outcome = check(noisy(torch.clone), torch.randn(2, 4), backend=noisy(fault, torch.Generator()))
    assert outcome.status == "fail_accuracy" and "has another distribution" in outcome.detail


def test_a_frozen_branch_of_a_random_model_fails(check):
    def model(x):
        return (x * 2 if x.mean() > 3 else x) + 0.05 * torch.randn_like(x)

    outcome = check(model, torch.randn(2, 4), backend="torchscript-onnx")
    assert outcome.status == "fail_accuracy" and "has another distribution" in outcome.detail


@pytest.mark.parametrize(
    "model", [lambda x: x + 0.05 * torch.randn_like(x), lambda x: x.topk(2).indices + torch.rand_like(x[:, :1])]
)
def test_a_sound_export_passes(check, model):
    assert check(model, torch.randn(2, 4), backend="torchscript-onnx").status == "pass"
