"""In training, a candidate's parameters are matched with the model's by name, and then by value."""

import pytest
import torch
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

from torchparity import Target
from torchparity.backends.candidate.backend import Candidate


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.q, self.k = nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.second, self.stats = nn.LayerNorm(4), nn.BatchNorm1d(4)

    def forward(self, x):
        x = self.first(x)
        return self.stats(self.second(self.q(x) * self.k(x).sigmoid()))


class Fused(nn.Module):
    """Nothing has its old name, the equal norms are in another order, and one transposed matrix stands for two."""

    def __init__(self, net, momentum=0.1, leak=0.0):
        super().__init__()
        self.after, self.before, self.tail = nn.LayerNorm(4), nn.LayerNorm(4), nn.BatchNorm1d(4, momentum=momentum)
        self.matrix = nn.Parameter(torch.cat([net.k.weight, net.q.weight]).T.contiguous())
        self.shift, self.leak = nn.Parameter(torch.cat([net.k.bias, net.q.bias])), leak

    def forward(self, x):
        matrix = self.matrix + self.leak * (self.matrix - self.matrix.detach())
        k, q = (self.before(x) @ matrix + self.shift).chunk(2, -1)
        return self.tail(self.after(q * k.sigmoid()))


@pytest.fixture
def trained(check):
    target = Target(Net(), (randn(6, 4),), more_inputs=[(randn(6, 4),)], probes=False)
    return lambda candidate, **options: check(target, backend=Candidate.of(candidate), training=True, **options)


def recomputed(net):
    forward = net.q.forward
    net.q.forward = lambda x: checkpoint(forward, x, use_reentrant=True)
    return net


@pytest.mark.parametrize("candidate", [Fused, Net, recomputed, lambda net: lambda x: net(x)])
def test_every_parameter_finds_its_partner(trained, candidate):
    outcome = trained(candidate, strict=True)
    assert outcome.status == "pass", outcome.detail


def frozen(net):
    net.k.bias.requires_grad_(False)
    return net


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        (lambda net: Fused(net, leak=0.01), "gradient of q.weight"),
        (lambda net: Fused(net, momentum=0.2), "buffer stats.running_mean"),
        (frozen, "gradient of k.bias is lost"),
        (lambda net: lambda x: checkpoint(net, x, use_reentrant=False), "buffer stats.running_mean"),
    ],
)
def test_a_fault_of_training_fails(trained, candidate, words):
    outcome = trained(candidate)
    assert outcome.status == "fail_accuracy" and words in outcome.detail, outcome.detail


def test_parameters_without_a_partner_are_listed(trained):
    class Doubled(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.twice, self.bias = nn.Parameter(layer.weight * 2), layer.bias

        def forward(self, x):
            return x @ self.twice.T / 2 + self.bias

    def rewrite(net):
        net.q = Doubled(net.q)
        return net

    outcome = trained(rewrite)
    assert outcome.status == "pass", outcome.detail
    assert [line.rpartition(": ")[2] for line in outcome.accuracy.unchecked] == ["q.weight", "q.twice"]
    assert trained(rewrite, strict=True).status == "inconclusive"


def test_a_candidate_must_not_train_what_is_frozen(check):
    model = Net()
    model.q.requires_grad_(False)

    def outcome(candidate):
        return check(model, randn(6, 4), backend=Candidate.of(candidate), training=True, strict=True)

    assert outcome(lambda net: net).status == "pass"
    unfrozen, fused = outcome(lambda net: net.requires_grad_()), outcome(Fused)
    assert unfrozen.status == "fail_accuracy" and "the model does not: q.weight, q.bias" in unfrozen.detail
    assert fused.status == "inconclusive" and "no partner: matrix, shift" in fused.detail


def test_both_sides_may_update_buffers_in_the_backward_pass(check):
    class Checkpointed(Net):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    outcome = check(Checkpointed(), randn(6, 4), backend=Candidate.of(lambda net: net), training=True)
    assert outcome.status == "pass", outcome.detail
