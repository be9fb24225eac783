"""Faults that depend on how the model is called: strides, the range of values, shared memory and the loss."""

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

from torchparity import Target
from torchparity.calls import saved
from torchparity.models import loaded
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Calls

LAYOUTS = {
    "inputs channels-last": lambda x: x.is_contiguous(memory_format=torch.channels_last),
    "inputs transposed": lambda x: x.mT.is_contiguous(),
    "inputs sliced with a step of 2": lambda x: x.stride(-1) == 2,
    "inputs sliced from wider rows": lambda x: x.stride(-1) == 1 and x.stride(-2) > x.shape[-1],
    "inputs expanded from one sample": lambda x: 0 in x.stride(),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_fault_in_one_layout_is_found(check, name, training):
    outcome = check(torch.sin, randn(2, 3, 4, 5), backend=lambda x: x.sin() + LAYOUTS[name](x), training=training)
    assert outcome.accuracy.failed_input == name


def test_an_input_that_must_be_contiguous_does_not_shield_the_others(check):
    def model(x, y):
        return x.view(-1).sum() + y

    def wrong(x, y):
        return model(x, y) + y.mT.is_contiguous()

    assert check(model, randn(3, 4), randn(3, 4), backend=wrong).accuracy.failed_input == "inputs transposed"


def test_a_model_that_reads_other_values_through_other_strides_is_not_given_them(check):
    def frames(x):
        return x.as_strided((3, 4), (2, 1)) * 2

    assert check(frames, randn(2, 6), backend=lambda x: frames(x.contiguous())).status == "pass"


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[:, 1::2], lambda x: x[1:], lambda x: x[:1].expand(4, 6)])
def test_a_saved_input_keeps_its_strides_and_its_loss(tmp_path, view):
    x = view(randn(4, 6))
    model = loaded.prepare(Built(Target(nn.Tanh(), (x.contiguous(),))), CaseOptions())
    file = saved.save(tmp_path, "mine", Calls((model.example.with_leaves({"input": x}),), loss_on="out"))
    calls = saved.load(file, model)[1]
    (again,) = calls.inputs[0].clone().args
    assert (again.stride(), again.storage_offset(), calls.loss_on) == (x.stride(), x.storage_offset(), "out")
    assert torch.equal(again, x)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_formula_that_leaves_the_range_of_exp_fails(check, sign):
    def plain(x):
        return x.logsumexp(1).where(x.mean() * sign < 0, x.exp().sum(1).log())

    x = torch.rand(3, 8) - 0.5
    assert "120" in check(lambda x: x.logsumexp(1), x, backend=plain).accuracy.failed_input


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_a_narrow_sum_that_saturates_fails(check, dtype):
    def saturating(a, b):
        return (a.long() + b).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)

    a, b = torch.randint(50, (2, 4, 4), dtype=dtype)
    assert "whole range" in check(torch.add, a.clone(), b.clone(), backend=saturating).accuracy.failed_input


def test_large_ids_are_tried_beside_lengths_and_larger_ones_on_request(check):
    def bucket(ids, lengths, kind=torch.int64):
        return (ids.to(kind) % 7).long() * (torch.arange(6) < lengths[:, None])

    example = torch.randint(1000, (2, 6)), torch.tensor([6, 3])
    single, double = (lambda *args, kind=kind: bucket(*args, kind) for kind in (torch.float32, torch.float64))
    assert check(bucket, *example, backend=single).accuracy.failed_input == "arg0 spread as far as 2^31"
    assert check(bucket, *example, backend=double).status == "pass"
    assert check(bucket, *example, backend=double, search="extreme").status == "fail_accuracy"


def test_ids_that_are_hashed_into_a_table_are_no_indices(check):
    table, ids = nn.Embedding(101, 2), torch.randint(101, (2, 6))
    outcome = check(lambda ids: table(ids % 101), ids, backend=lambda ids: table((ids.float() % 101).long()))
    assert outcome.accuracy.failed_input == "arg0 spread as far as 2^31"


SMALL_INTEGERS = {
    "lengths": lambda n: (torch.arange(8) < n[:, None]).float(),
    "positions": lambda n: (n[:, None] * torch.tensor([1.0, 0.01])).cos(),
    "repeats": lambda n: torch.arange(4.0).repeat_interleave(n).sum(),
    "classes": lambda n: n.bincount()[:1] + n[0],
    "indices": lambda n: torch.arange(9.0)[n],
    "exponents": lambda n: 2**n,
    "indices, in a roundabout way": lambda n: torch.arange(99.0)[n * n],
}


@pytest.mark.parametrize("name", SMALL_INTEGERS)
def test_integers_that_the_model_takes_for_small_stay_small(check, name):
    model, largest = SMALL_INTEGERS[name], []
    outcome = check(model, torch.tensor([3, 7, 2, 5]), backend=lambda n: largest.append(int(n.max())) or model(n))
    assert outcome.status == "pass" and max(largest) < 100


@pytest.mark.parametrize("area", [torch.mul, lambda h, w: torch.stack([h, w]).prod(0), lambda h, w: h**2 + w**2])
def test_products_of_inputs_pass_32_bits_only_in_the_extreme_search(check, area):
    sides = torch.tensor([30, 480, 64]), torch.tensor([640, 20, 48])
    assert check(area, *sides, backend=lambda h, w: area(h, w).int().long()).status == "pass"
    outcome = check(area, *sides, backend=lambda h, w: area(h, w).int().long(), search="extreme")
    assert outcome.status == "fail_accuracy" and "as far as 2^41" in outcome.detail


def test_lengths_that_are_only_passed_on_are_made_large_only_in_the_extreme_search(check):
    class Halves(torch.nn.Module):
        def forward(self, x_lens):
            return x_lens // 2

    def through_float(x_lens):
        return (x_lens.float() // 2).long()

    assert check(Halves(), torch.tensor([30, 480]), backend=through_float).status == "pass"
    assert check(Halves(), torch.tensor([30, 480]), backend=through_float, search="extreme").status == "fail_accuracy"


def test_a_time_that_is_multiplied_by_a_mask_is_still_made_large(check):
    times, keep = torch.tensor([30, 480, 64]), torch.tensor([1, 0, 1])
    outcome = check(torch.mul, times, keep, backend=lambda times, keep: (times.float() * keep).long())
    assert outcome.status == "fail_accuracy" and "as far as 2^31" in outcome.detail


def test_the_extreme_search_keeps_offsets_sorted(check):
    table, given = randn(10, 3), []

    def bags(ids, offsets):
        given.append(offsets.tolist())
        return functional.embedding_bag(ids, table, offsets)

    outcome = check(bags, torch.randint(10, (12,)), torch.tensor([0, 3, 7, 9]), search="extreme")
    assert outcome.status == "pass" and all(offsets == sorted(offsets) for offsets in given)


def test_outputs_may_share_memory_only_where_they_do_in_eager(check):
    def twice(x):
        return (x.sin(),) * 2

    def apart(x):
        return x.sin(), x.sin()

    outcome = check(apart, randn(4, 4), backend=twice)
    assert outcome.status == "fail_accuracy" and "the memory of out[1] is shared with out[0]" in outcome.detail
    assert check(twice, randn(4, 4), backend=apart).status == "pass"
    assert check(apart, randn(4, 4), backend=lambda x: torch.stack(apart(x), -1).unbind(-1)).status == "pass"


@pytest.mark.parametrize("training", [False, True])
def test_an_answer_that_a_later_call_overwrites_fails(check, training):
    model, memory = nn.Linear(4, 2), torch.empty(3, 2)
    outcome = check(model, randn(3, 4), backend=lambda x: memory.detach().copy_(model(x)), training=training)
    assert outcome.status == "fail_accuracy" and "out is overwritten by a later call" in outcome.detail


def test_a_loss_on_one_output_shows_a_nan_from_the_other(check):
    def model(x):
        return x.sin(), (x - x).square().sqrt()

    def joined(x):
        return torch.stack(model(x)).clone().unbind()

    assert check(model, randn(6), backend=joined, training=True).accuracy.failed_input == "a loss on out[0] alone"
    honest = check(model, randn(6), training=True)
    assert honest.status == "pass" and "no finite value for the gradient of input" in honest.accuracy.unchecked[0]
    assert check(model, randn(6), training=True, strict=True).status == "inconclusive"


class Roots(nn.Module):
    def forward(self, x):
        return x.sin(), (x - x).sqrt()


def test_a_target_names_the_outputs_of_its_loss(check):
    def target(*loss_on):
        return Target(Roots(), (randn(6),), more_inputs=[(randn(6),)], probes=False, loss_on=loss_on)

    def joined(x):
        return torch.stack(Roots()(x)).clone().unbind()

    assert check(target("out[0]"), training=True).status == "pass"
    assert "gradient of input x" in check(target("out[0]"), backend=joined, training=True).detail
    assert "out[2]" in check(target("out[2]"), training=True).detail


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.idle = nn.Linear(4, 2), nn.Linear(4, 9)

    def forward(self, x):
        return {"loss": self.main(x).square().mean(), "idle": self.idle(x)}


def test_zeros_in_place_of_no_gradient_are_a_note(check):
    outcome = check(Heads(), randn(3, 4), backend="aot_eager", training=True)
    assert outcome.status == "pass", outcome.detail
    assert any("zeros where eager's gradient is None (idle.bias, idle.weight)" in n for n in outcome.accuracy.notes)


def test_a_lost_gradient_is_called_so(check):
    model = nn.Linear(4, 2)
    detached = check(model, randn(3, 4), backend=lambda x: model(x).detach(), training=True)
    assert detached.status == "fail_accuracy" and "out has lost its gradient" in detached.detail
    frozen = check(model, randn(3, 4), backend=lambda x: x @ model.weight.detach().T + model.bias, training=True)
    assert "the gradient of weight is lost" in frozen.detail
