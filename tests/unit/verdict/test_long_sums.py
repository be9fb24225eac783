"""The order of a long sum is no fault, and a wrong sum still is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchparity import assert_parity
from torchparity.verdict import summation

SUMS = {
    "global pool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "mean": lambda x: x.mean((2, 3)),
    "sum over a leading dimension": lambda x: x.flatten(2).transpose(1, 2).contiguous().sum(dim=1),
    "norm": lambda x: x.flatten(2).norm(dim=-1),
    "std": lambda x: x.std((2, 3)),
    "logsumexp": lambda x: x.logsumexp((2, 3)),
    "loss": lambda x: F.mse_loss(x, x / 2),
    "group norm": lambda x: F.group_norm(x, 2),
    "instance norm": lambda x: F.instance_norm(x),
}


class Summing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x + 0.3)


def image():
    return torch.randn(1, 4, 160, 160, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", SUMS)
def test_a_correct_long_sum_passes_on_flat_inputs(name):
    assert_parity(Summing(SUMS[name]).eval(), (image(),), backend="torchscript-onnx")


def test_a_mean_that_leaves_out_one_row_fails():
    def function(x):
        return (x[:, :, 1:] if torch.onnx.is_in_onnx_export() else x).mean((2, 3))

    with pytest.raises(AssertionError, match=r"fail_accuracy.*on input 'example'"):
        assert_parity(Summing(function).eval(), (image(),), backend="torchscript-onnx")


def test_sums_that_no_order_changes_widen_nothing():
    assert summation.order_error(torch.sum, (torch.ones(50_000),), {}) == 0
    assert summation.order_error(torch.sum, (image() + 1, -1), {}) == 0
    assert summation.order_error(torch.sum, (torch.full((50_000,), 0.3),), {}) > 1e-5
