"""The search finds planted faults that the example does not show, and respects what a target says of its inputs."""

import pytest
import torch
from torch import nn, randn

from torchparity import Axis, Target
from torchparity.calls import saved
from torchparity.models import loaded
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Calls

TRACED = "torchscript-onnx"


def target(forward, *args, **more):
    module = nn.Identity()
    module.forward = forward
    return Target(module, args, **more)


def rms(x, eps=1e-7):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def test_a_lost_epsilon_is_found_unless_the_search_is_off(check):
    outcome = check(rms, randn(6, 8), backend=lambda x: rms(x, 0))
    assert outcome.status == "fail_accuracy" and "torchparity generated this input" in outcome.detail
    off = check(Target(nn.Tanh(), (randn(6, 8),), more_inputs=[(randn(6, 8),)]), search="off").accuracy
    assert (off.inputs, off.searched) == (["example", "input 2"], 0)


def test_every_token_id_is_tried(check):
    table = nn.Embedding(300, 4)
    ids = torch.randint(100, (2, 8))
    assert check(table, ids, backend=lambda ids: table(ids.where(ids != 271, 0))).status == "fail_accuracy"


def test_every_size_is_tried_when_that_is_cheap(check):
    model = target(torch.sin, randn(16), dynamic_axes=[Axis("n", {0: 0}, min=0, max=200)])
    assert sorted(check(model).accuracy.dynamic_axes["n"]) == list(range(201))
    assert check(model, backend=lambda x: x.sin() + (len(x) == 157)).accuracy.failed_input == "n 157"


def test_an_input_is_steered_to_the_other_side_of_a_decision(check):
    direction = torch.tensor([1.0, -1.0] * 16)

    def gated(x):
        return x.cos() if (x @ direction.to(x.dtype)).min() > 70 else x.sin()

    assert "steered" in check(gated, randn(8, 32), backend=TRACED).accuracy.failed_input


def test_only_valid_inputs_are_generated(check):
    def area(boxes):
        return (boxes[:, 2:] - boxes[:, :2]).prod(1)

    def clamped(boxes):
        return (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(1)

    boxes = torch.cat([torch.rand(5, 2), 1 + torch.rand(5, 2)], 1)
    assert check(target(area, boxes), backend=clamped).status == "fail_accuracy"
    assert check(target(area, boxes, valid=lambda b: b[:, :2] < b[:, 2:]), backend=clamped).status == "pass"


def test_nan_is_fed_only_on_request(check):
    def wrong(x):
        return x.clamp(-1e30, 1e30).where(x == x, 1)

    assert check(torch.nan_to_num, randn(9), backend=wrong).status == "pass"
    assert check(torch.nan_to_num, randn(9), backend=wrong, search="extreme").status == "fail_accuracy"


def test_the_same_inputs_are_tried_each_time(check):
    x, seen = randn(4, 8), [[], []]
    for calls in seen:
        check(torch.sin, x, backend=lambda x, calls=calls: calls.append(x.clone()) or x.sin())
    assert len(seen[0]) > 20 and all(map(torch.equal, *seen))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64])
def test_a_saved_input_loads_as_it_was(tmp_path, dtype):
    memory = (randn(12) * 9).to(dtype)
    model = loaded.prepare(Built(target(lambda a, b, k: a + b * k, memory[:8], memory[4:], 0.5)), CaseOptions())
    inputs = model.example.with_leaves({"k": 3.0})
    name, calls = saved.load(saved.save(tmp_path, "mine", Calls((inputs, inputs))), model)
    a, b, k = calls.inputs[1].args
    assert (name, k) == ("mine", 3.0) and torch.equal(a, memory[:8]) and torch.equal(b, memory[4:])
    assert a[4:].data_ptr() == b.data_ptr()


def test_the_inputs_that_are_tried_do_not_grow_with_the_number_of_arguments(check):
    def tried(count):
        offsets = [torch.tensor([0, 2, 5]) + number for number in range(count)]
        return len(check(lambda offsets: torch.stack(offsets).sum(0), offsets).accuracy.inputs)

    assert tried(40) == tried(20)
