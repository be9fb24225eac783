"""Ties, quantisation boundaries, state and sampling: what is right passes, and a planted fault in each fails."""

import pytest
import torch
from torch import nn, randn

from torchparity import Target

SEEDS = range(3)


def detections(scores, rows, *, reverse=False, shift=0):
    keys = (scores * 2).round().relu()
    order = keys.flip(-1).sort(descending=True, stable=True).indices if reverse else keys.topk(6).indices
    picked = (keys.shape[-1] - 1 - order if reverse else order)[:, shift : shift + 6]
    return keys.gather(1, picked), rows.gather(1, picked)


@pytest.mark.parametrize("seed", SEEDS)
def test_another_order_of_ties_passes_and_a_wrong_pick_fails(check, seed):
    torch.manual_seed(seed)
    args = randn(2, 20), randn(2, 20)

    def mixed_up(scores, rows):
        keys, picked = detections(scores, rows, reverse=True)
        return keys, picked.roll(1, 1)

    assert check(detections, *args, backend=lambda *a: detections(*a, reverse=True)).status == "pass"
    assert check(detections, *args, backend=lambda *a: detections(*a, reverse=True, shift=1)).status == "fail_accuracy"
    assert check(detections, *args, backend=mixed_up).status == "fail_accuracy"


def test_an_index_that_is_picked_twice_is_no_tie(check):
    def twice(x):
        values, indices = x.relu().topk(12)
        return values, torch.cat([indices[:, :-1], indices[:, -2:-1]], 1)

    assert check(lambda x: tuple(x.relu().topk(12)), randn(4, 14), backend=twice).status == "fail_accuracy"


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))

    def forward(self, x, scale=0.02, zero=128, noise=0.0):
        for layer in self.layers:
            x = torch.fake_quantize_per_tensor_affine(layer(x) * (1 + noise), scale, zero, 0, 255)
        return x


@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_on_a_boundary_passes_and_a_wrong_scale_or_zero_point_fails(check, seed):
    torch.manual_seed(seed)
    model, x = Quantised(), randn(400, 32)
    assert check(model, x, backend=lambda x: model(x, noise=5e-7)).status == "pass"
    for wrong in (lambda x: model(x, scale=0.021), lambda x: model(x, zero=127), lambda x: model(x) + 0.02):
        assert check(model, x, backend=wrong).status == "fail_accuracy"


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = None

    def forward(self, x):
        self.history = x if self.history is None else 0.5 * self.history + x
        return self.history.tanh()


def test_an_export_that_loses_state_fails_and_names_it(check):
    assert check(Smoother(), randn(8)).status == "pass"
    outcome = check(Smoother(), randn(8), backend="torchscript-onnx")
    assert outcome.status == "fail_accuracy" and "keeps state between calls, in history" in outcome.detail


def test_a_recurrent_model_is_fed_its_own_outputs(check):
    cell = nn.GRUCell(4, 6)
    target = Target(cell, (randn(2, 4), torch.zeros(2, 6)), feedback={"hx": "out"})
    assert "8 calls in a row" in check(target, backend="torchscript-onnx").accuracy.inputs
    outcome = check(target, backend=lambda x, h: cell(x, h * 0), search="off")
    assert outcome.accuracy.failed_output == "in call 2, out"


def sampler(draw):
    return lambda x: (x.tanh(), x + 0.5 * draw(x.shape))


@pytest.mark.parametrize("seed", SEEDS)
def test_other_draws_pass_and_wrong_noise_fails(check, seed):
    own = torch.Generator().manual_seed(100 + seed)
    frozen = torch.randn(4, 8, generator=own)

    def status(draw):
        return check(sampler(torch.randn), randn(4, 8), backend=sampler(draw), seed=seed).status

    assert status(lambda shape: torch.randn(shape, generator=own)) == "pass"
    assert status(lambda shape: frozen) == "fail_accuracy"
    assert status(lambda shape: 1.1 * torch.randn(shape, generator=own)) == "fail_accuracy"
    assert status(lambda shape: torch.randn(shape[-1], generator=own)) == "fail_accuracy"
