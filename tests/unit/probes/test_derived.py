import pytest
import torch
from torch import nn, randn

from torchparity import Target


@pytest.mark.parametrize(
    ("model", "baked", "probe"),
    [
        (lambda x: x if x.mean() > 0 else x * 2, lambda x: x, "negated"),
        (lambda x: x if x.abs().max() < 5 else x / 2, lambda x: x, "scaled by 10"),
    ],
)
def test_other_inputs_find_a_baked_branch(check, model, baked, probe):
    assert check(model, torch.rand(4, 4) + 0.1, backend=baked).accuracy.failed_input == probe


def test_a_mask_that_hides_nothing_is_probed_with_padding(check):
    class Pool(nn.Module):
        def forward(self, x, attention_mask):
            return (x * attention_mask).sum(1)

    outcome = check(Pool(), randn(2, 8), torch.ones(2, 8, dtype=torch.long), backend=lambda x, mask: x.sum(1))
    assert outcome.accuracy.failed_input == "redrawn"


class Steered(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, mask=None, value=None):
        return self.function(x, value if mask is None else mask)


@pytest.mark.parametrize(
    ("function", "name", "tensor", "probe"),
    [
        (lambda x, step: x * step, "value", torch.tensor([5]), "value -1"),
        (lambda x, lengths: x * lengths[:, None], "value", torch.tensor([6, 4, 2]), "value -1"),
        (lambda x, types: x + types, "value", torch.zeros(3, 8, dtype=torch.long), "value +1"),
        (lambda x, flag: x if flag else -x, "value", torch.tensor(True), "value inverted"),
        (lambda x, keep: x * keep, "value", torch.ones(3, 8, dtype=torch.bool), "value padded"),
        (lambda x, mask: x * mask[..., 0], "mask", torch.ones(3, 8, 1), "redrawn"),
        (lambda x, mask: (x + mask[:, 0]).softmax(-1), "mask", torch.zeros(3, 1, 8), "redrawn"),
        (lambda x, mask: x * mask, "mask", torch.ones(3, 8).tril(4), "mask shifted"),
    ],
)
def test_an_input_frozen_at_its_example_is_caught(check, function, name, tensor, probe):
    target = Target(Steered(function), (randn(3, 8),), {name: tensor})
    sound = check(target)
    assert (sound.status, sound.accuracy.notes) == ("pass", [])
    assert check(target, backend=lambda x, **_: function(x, tensor)).accuracy.failed_input == probe


def test_an_input_that_cannot_be_varied_is_named(check):
    outcome = check(Target(Steered(torch.mul), (randn(4, 4),), {"mask": torch.ones(4, 4).tril()}))
    assert outcome.accuracy.notes == ["not varied, so a value frozen at export would go unseen: mask"]


def test_a_tensor_that_is_passed_twice_is_also_drawn_apart(check):
    x = randn(8)
    assert check(lambda a, b: a - 2 * b, x, x, backend=lambda a, b: -b).accuracy.failed_input == "drawn apart"


@pytest.mark.parametrize(
    ("name", "dummy"),
    [
        ("mask", torch.ones(2, 4, dtype=torch.long)),
        ("value", torch.ones(2, 4, dtype=torch.bool)),
        ("value", torch.zeros(2, 4, dtype=torch.long)),
        ("value", torch.tensor([6, 4, 2])),
    ],
)
def test_a_repeated_mask_or_dummy_is_told_apart_too(check, name, dummy):
    target = Target(Steered(lambda x, other: x + 2.5 * other), (dummy,), {name: dummy})
    assert check(target, strict=True).status == "pass"
    outcome = check(target, backend=lambda x, **_: 3.5 * x)
    assert outcome.status == "fail_accuracy" and f"passes one tensor as both x and {name}" in outcome.detail


def test_tokens_that_are_read_from_their_mask_are_caught(check):
    ones, table = torch.ones(2, 4, dtype=torch.long), randn(9)
    target = Target(Steered(lambda ids, mask: table[ids] * mask), (ones,), {"mask": ones})
    assert check(target).status == "pass"
    outcome = check(target, backend=lambda _, mask: table[mask] * mask)
    assert outcome.status == "fail_accuracy" and "passes one tensor as both x and mask" in outcome.detail


def test_a_repeat_that_cannot_be_told_apart_is_listed(check):
    causal = torch.ones(4, 4).tril()
    model = Steered(lambda x, masks: x + masks[0] * masks[1])
    outcome = check(Target(model, (randn(4, 4),), {"mask": (causal, causal)}))
    assert outcome.status == "pass" and "no input told the two apart" in outcome.accuracy.unchecked[0]


@pytest.mark.parametrize("search", ["normal", "extreme"])
def test_bin_edges_stay_sorted(check, search):
    edges, values = torch.tensor([-1.0, 0.0, 1.0, 2.5]), randn(5)
    target = Target(Steered(torch.searchsorted), (edges, values), valid=lambda x, y: x.isfinite().all() & y.isfinite())
    assert check(target, backend=lambda x, y: (x < y[:, None]).sum(1), search=search).status == "pass"
    assert check(target, backend=lambda x, y: (x.abs() < y[:, None]).sum(1), search=search).status == "fail_accuracy"


def test_probes_outside_the_domain_are_dropped(check):
    def picky(x):
        assert x.max() < 5
        return x.log()

    outcome = check(picky, torch.rand(9) + 0.1)
    assert outcome.status == "pass"
    assert set(outcome.accuracy.dropped_inputs) == {"negated", "scaled by 10"}


@pytest.mark.parametrize(
    "ids", [torch.ones(1, 5, dtype=torch.long), torch.arange(5)[None], torch.tensor([[4, 9, 1, 4]])]
)
def test_token_ids_are_varied_within_range(check, ids):
    assert check(nn.Embedding(10, 4), ids).status == "pass"
