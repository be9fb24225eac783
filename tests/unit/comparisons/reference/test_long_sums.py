"""The order of a long sum is no fault, and a wrong sum still is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchparity import assert_parity
from torchparity.comparisons.reference import summation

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


class Pooled(nn.Module):
    """The mean hands each position the same gradient, so that of a bias or scale is a sum of equal terms."""

    def __init__(self, share=1.0):
        super().__init__()
        self.share = share
        self.conv, self.linear, self.norm = nn.Conv1d(4, 16, 1), nn.Linear(16, 16), nn.LayerNorm(16)
        self.scale, self.shift = nn.Parameter(torch.rand(16) + 0.5), nn.Parameter(torch.randn(1, 1, 16))

    def forward(self, x):
        x = self.conv(x).transpose(1, 2)
        x = x + self.linear(self.norm(x)) * self.scale
        x += self.shift * self.share + self.shift.detach() * (1 - self.share)
        return x.mean(1)


@pytest.mark.nightly
def test_gradients_that_inductor_adds_up_term_by_term_pass(check):
    torch.manual_seed(0)
    assert check(Pooled(), torch.randn(2, 4, 1500), backend="inductor", training=True).status == "pass"


@pytest.mark.nightly
def test_a_slightly_wrong_gradient_of_a_broadcast_operand_fails(check):
    torch.manual_seed(0)
    model = Pooled()

    def wrong(x):
        model.share = 0.998
        output = model(x)
        model.share = 1.0
        return output

    outcome = check(model, torch.randn(2, 4, 1500), backend=wrong, training=True)
    assert (outcome.status, outcome.accuracy.failed_output) == ("fail_accuracy", "gradient of shift")


def test_sums_that_no_order_changes_widen_nothing():
    assert summation.order_error(torch.ones(1, 50_000)) == 0
    assert summation.order_error(image().view(-1, 160) + 1) == 0
    assert summation.order_error(torch.full((1, 50_000), 0.3)) > 1e-5


def test_a_sum_of_large_equal_terms_may_be_added_term_by_term(check):
    def term_by_term(x):
        return torch.from_numpy(x.numpy().cumsum(1)[:, -1].copy())

    outcome = check(lambda x: x.sum(1), torch.full((4, 4096), -3927.06), backend=term_by_term)
    assert outcome.status == "pass", outcome.detail
