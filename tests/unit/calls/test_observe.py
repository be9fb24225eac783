import copy

import pytest
import torch
from torch import nn, randn

from torchparity import Target


def network():
    return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.2), nn.Linear(12, 3))


def test_training_leaves_the_weights_as_they_were(check):
    model = network()
    before = copy.deepcopy(model.state_dict())
    outcome = check(model, randn(8, 6), backend="aot_eager", training=True)
    assert outcome.status == "pass"
    assert "gradient of 0.bias" in outcome.accuracy.blind_outputs  # Batch norm cancels it.
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_wrong_gradient_fails_though_outputs_match(check):
    model = network()
    outcome = check(model, randn(8, 6), training=True, backend=lambda x: model(x.detach() + (x - x.detach()) * 1.01))
    assert outcome.accuracy.failed_output == "gradient of input input"


@pytest.mark.parametrize(("distance", "status"), [(4e-6, "pass"), (1e-3, "fail_accuracy")])
def test_a_relu_may_flip_only_within_the_allowed_error(check, distance, status):
    x = randn(8, 32)
    x[0, :2] = torch.tensor([0.7 - distance, 7.1])

    class Model(nn.Module):
        def forward(self, x, slip=0.0):
            z = x - 0.7
            return z.relu().detach() + (z - z.detach()) * (z + slip > 0) + x.cos()

    target = Target(Model(), (x,), more_inputs=[(randn(8, 32) + 9,)], probes=False)
    assert check(target, training=True, backend=lambda x: Model()(x, 1.5 * distance)).status == status


def test_the_search_for_edges_leaves_a_smooth_models_gradients_sensitive(check):
    outcome = check(nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3)), randn(8, 6), training=True)
    assert outcome.accuracy.gradient_sensitivity < 1e-5


def test_weights_frozen_at_the_first_call_fail_after_a_step(check):
    model = nn.Linear(6, 3)
    weight = model.weight.detach().clone()

    def stale(x):
        return nn.functional.linear(x, weight + (model.weight - model.weight.detach()), model.bias)

    assert check(model, randn(8, 6), training=True, backend=stale).accuracy.failed_output == "after a step, out"


def test_training_without_gradients_is_inconclusive(check):
    assert check(lambda x: x.argmax(1), randn(4, 4), training=True).status == "inconclusive"


def test_a_large_buffer_may_still_be_resized_by_a_call(check):
    class Growing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.ones(2**18))

        def forward(self, x):
            return x + self.table.resize_(2**19).fill_(2)[-1]

    model = Growing()
    assert check(model, torch.randn(3)).status == "pass"
    assert model.table.shape == (2**18,) and (model.table == 1).all()
