import pytest
import torch
from torch import nn, randn

from torchparity import Axis, Target


class Any(nn.Module):
    def forward(self, x, y=None):
        return x


class Attention(nn.Module):
    def forward(self, x, mask):
        return (x @ x.transpose(1, 2) + mask).softmax(-1) @ x


def axes(*calls):
    model = Any()
    return Target.from_calls(model, lambda: [model(*args) for args in calls]).dynamic_axes


def test_sizes_that_varied_together_share_an_axis_over_the_range_that_was_seen():
    found = axes(*((randn(b, n, 4), {"n": randn(n), "fixed": randn(3)}) for b, n in ((3, 9), (2, 5), (7, 6))))
    assert found == [Axis("batch", {"x": 0}, min=2, max=7), Axis("x_dim1", {"x": 1, "y.n": 0}, min=5, max=9)]


def test_a_mask_that_is_one_longer_shares_the_axis_of_the_cache():
    found = axes(*((randn(2, n + 1), [randn(2, 3, n), randn(2, 3, n)]) for n in (4, 5, 8)))
    assert found == [Axis("y_dim2", {"y": 2, "x": 1}, min=4, max=8)]


def test_two_sizes_of_one_tensor_that_change_by_the_same_amount_stay_apart():
    assert [axis.dims for axis in axes((randn(2, 8),), (randn(4, 10),))] == [{"x": 0}, {"x": 1}]


def test_the_printed_axes_are_code_and_a_square_mask_is_resized_on_both_sides(check):
    model = Attention()
    target = Target.from_calls(model, lambda: [model(randn(2, n, 4), randn(n, n)) for n in (3, 6, 9)])
    outcome = check(target, backend="torchscript-onnx")
    assert outcome.status == "pass" and sorted(outcome.accuracy.dynamic_axes["x_dim1"]) == list(range(3, 10))
    code = "dynamic_axes=[Axis('x_dim1', {'x': 1, 'mask': (0, 1)}, min=3, max=9)]"
    assert code in outcome.accuracy.notes and code in str(target)
    assert eval(f"dict({code})") == {"dynamic_axes": target.dynamic_axes}


@pytest.mark.parametrize("shapes", [[(1, 5), (1, 6), (1, 5), (3, 4)], [(1, 5), (3, 1)]])
def test_the_example_has_no_size_that_a_tracer_takes_for_a_constant(shapes):
    model, calls = Any(), [randn(shape) for shape in shapes]
    target = Target.from_calls(model, lambda: list(map(model, calls)))
    kept = [target.args[0], *(args[0] for args, _ in target.more_inputs)]
    assert min(target.args[0].shape) > 1
    assert all(any(torch.equal(x, each) for each in kept) for x in calls)


def test_a_tensor_that_is_passed_twice_is_two_in_the_example_and_one_in_the_call():
    model, x = Any(), randn(2, 4)
    target = Target.from_calls(model, lambda: model(x, x))
    ((args, _),) = target.more_inputs
    assert target.args[0] is not target.args[1] and args[0] is args[1]


class Rows(nn.Module):
    def forward(self, x, count):
        return x.tanh().view(count, 4)


def test_a_compiler_may_tie_an_axis_to_an_integer_that_varied_with_it(check):
    model = Rows()
    target = Target.from_calls(model, lambda: [model(randn(n, 4), n) for n in (2, 4, 9)], probes=False)
    assert check(target, backend="eager").status == "pass"
    refused = check(target, backend="export")
    assert refused.status == "fail_to_run" and "dynamic_axes=[Axis('batch', {'x': 0}, min=2, max=9)]" in refused.detail
