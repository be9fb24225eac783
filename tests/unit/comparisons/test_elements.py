import itertools
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn, randn

from torchparity import Axis, Target, Tolerance

quick = settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@quick
@given(exponent=st.integers(-25, 25), size=st.integers(2, 200), seed=st.integers(0, 999))
def test_the_verdict_does_not_depend_on_scale(check, exponent, size, seed):
    torch.manual_seed(seed)
    x, weights, scale = randn(4, size), randn(size, 8), 10.0**exponent

    def exact(x):
        return (x.double() @ weights.double() * scale).float()

    assert check(lambda x: x @ weights.to(x.dtype) * scale, x, backend=exact).status == "pass"
    assert (
        check(lambda x: x @ weights.to(x.dtype) * scale, x, backend=lambda x: exact(x) * 1.001).status
        == "fail_accuracy"
    )


@quick
@given(place=st.integers(0, 59), seed=st.integers(0, 999))
def test_an_error_of_the_recorded_sensitivity_is_caught_anywhere(check, place, seed):
    torch.manual_seed(seed)
    model, x = nn.Sequential(nn.Linear(9, 10), nn.Tanh()), randn(6, 9)
    sensitivity = check(model, x).accuracy.sensitivity

    def off(x):
        out = model(x)
        out.view(-1)[place] += 3 * sensitivity * out.abs().max()
        return out

    assert sensitivity < 1e-4
    assert f"1 of 60 values are off; at {list(divmod(place, 10))}" in check(model, x, backend=off).detail


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda x: [x, x > 0, "a", 3], "out is a list of 4, but a tuple of 4"),
        (lambda x: (x, x > 0, "a"), "tuple of 3"),
        (lambda x: (x[None], x > 0, "a", 3), "out[0] has shape (1, 3, 4)"),
        (lambda x: (x.double(), x > 0, "a", 3), "out[0] is float64, but float32"),
        (lambda x: (x / (x != x[0, 0]), x > 0, "a", 3), "NaN or infinite"),
        (lambda x: (x, x > 0.5, "a", 3), "out[1]: "),
        (lambda x: (x, x > 0, "b", 3), "out[2] is 'b', but 'a'"),
        (lambda x: (x, x > 0, "a", 4), "it is 4, but 3 in eager"),
        (lambda x: (x, x > 0, None, 3), "is NoneType, but str"),
    ],
)
def test_everything_about_an_output_is_compared(check, answer, words):
    outcome = check(lambda x: (x * 1, x > 0, "a", 3), randn(3, 4), backend=answer)
    assert (outcome.status, outcome.stage) == ("fail_accuracy", "compare")
    assert words in outcome.detail


def test_large_integers_are_compared_exactly(check):
    x = torch.tensor([[2**60, 3, 2**59]])
    assert check(lambda x: x + 1, x, backend=lambda x: (x + 1).double().long() | 2).status == "fail_accuracy"


def test_tensors_inside_any_object_are_compared(check):
    @dataclass
    class Box:
        held: object

    class Cache:
        def __init__(self, keys):
            self.keys = [keys.numpy()]

    outcome = check(lambda x: Box(Cache(x)), randn(3), backend=lambda x: Box(Cache(-x)))
    assert outcome.accuracy.failed_output == "out.held.keys[0]"


class Private:
    def __init__(self, tensor):
        self._tensor, self._calls = tensor, 0


class Slotted:
    __slots__ = ("tensor",)

    def __init__(self, tensor):
        self.tensor = tensor


@pytest.mark.parametrize("holder", [Private, Slotted, lambda tensor: deque([tensor])])
def test_no_way_of_holding_a_tensor_hides_it(check, holder):
    x = randn(3)
    assert check(lambda x: (x + 1, holder(x * 2)), x, backend="torchscript-onnx").status == "pass"
    assert check(lambda x: (x + 1, holder(x * 2)), x, backend=lambda x: (x + 1, holder(x))).status == "fail_accuracy"


def test_complex_and_sparse_outputs(check):
    def model(x):
        return torch.fft.fft(x), x.relu().to_sparse(), np.float32(2)

    assert check(model, randn(8)).status == "pass"
    assert check(model, randn(8), backend=lambda x: (model(x)[0].conj(), *model(x)[1:])).status == "fail_accuracy"
    assert check(lambda z: z * z, randn(40, dtype=torch.complex64)).status == "pass"


@pytest.mark.parametrize(
    "mask",
    [
        lambda x: x.masked_fill(x < -1, -1e9),
        lambda x: x - 1e9 * (x < -1),
        lambda x: x.masked_fill(x < -1, torch.finfo(x.dtype).min),
    ],
)
def test_huge_masked_values_excuse_no_error_in_the_rest(check, mask):
    x = randn(8, 8)
    assert check(mask, x).status == "pass"
    assert check(mask, x, backend=lambda x: mask(x) + 1e-3).status == "fail_accuracy"


def test_a_value_exactly_on_an_edge_is_no_tie(check):
    x = torch.tensor([0.5, 1.5, 2.5, 0.3])
    target = Target(nn.Identity(), (x,), more_inputs=[(x + 2,)], probes=False)
    target.module.forward = torch.round
    assert check(target, backend=lambda x: (x + 0.5).floor()).status == "fail_accuracy"


@pytest.mark.parametrize("as_float", [False, True])
def test_a_flip_within_rounding_is_a_tie(check, as_float):
    x = randn(40, 2)
    x[0] = torch.tensor([0.3, 0.3]).nextafter(torch.tensor([1.0, 0.0]))

    def winner(x, bias=1.0):
        index = (x * torch.tensor([1, bias], dtype=x.dtype)).argmax(1)
        return index.to(x.dtype) if as_float else index

    assert check(winner, x, backend=lambda x: winner(x, 1 + 3e-7)).status == "pass"
    assert check(winner, x, backend=lambda x: winner(x, 1.5)).status == "fail_accuracy"


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x: torch.ones(3), "no output depends on the input"),
        (lambda x: x * 0, "no output depends on the input"),
        (lambda x: x * float("nan"), "every output is NaN"),
        (lambda x: (x / 100 + 1e5) - 1e5, "noise is as large"),
        (lambda x: None, "all outputs are empty"),
    ],
)
def test_an_insensitive_check_is_inconclusive(check, model, words):
    outcome = check(model, randn(30))
    assert outcome.status == "inconclusive"
    assert words in outcome.detail


def test_a_single_input_is_inconclusive_and_says_why_there_was_no_other(check):
    x = randn(30)
    off = check(torch.tanh, x, search="off")
    alone = check(Target(nn.Tanh(), (x,), valid=lambda other: torch.equal(other, x)))
    assert (off.status, alone.status) == ("inconclusive", "inconclusive")
    assert off.detail.endswith("the search is off")
    assert alone.detail.endswith("the model accepts no other")


def test_an_insensitive_output_is_listed_and_still_compared(check):
    x = randn(30)
    assert check(lambda x: (x * 2, x * 0), x).accuracy.blind_outputs == ["out[1]"]
    assert check(lambda x: (x * 2, x * 0), x, backend=lambda x: (x * 2, x * 1e-9)).status == "fail_accuracy"


def test_a_size_that_was_asked_for_and_cannot_run_is_named(check):
    target = Target(nn.Identity(), (randn(5),), dynamic_axes=[Axis("length", {0: 0}, sizes=[4, 32])])
    target.module.forward = lambda x: x + torch.ones(8)[: len(x)]
    outcome = check(target)
    assert outcome.status == "inconclusive" and "not checked at length 32" in outcome.detail


def test_weights_in_a_closure_are_widened_too(check):
    weights = randn(8, 8)
    outcome = check(lambda x: x @ weights, randn(4, 8))
    assert (outcome.status, outcome.accuracy.reference) == ("pass", "float64")
    assert check(lambda x: x @ weights, randn(4, 8), backend=lambda x: x @ weights * 1.001).status == "fail_accuracy"


def test_eager_must_agree_with_itself(check):
    calls, generator = itertools.count(), np.random.default_rng(0)
    for model in (lambda x: x + next(calls), lambda x: x + generator.random()):
        assert check(model, randn(3)).status == "eager_two_runs_differ"


def test_errors_belong_to_the_side_that_raised(check):
    assert check(lambda x: x @ x, randn(2, 3)).status == "eager_fail_to_run"
    assert check(torch.sin, randn(2, 3), backend=lambda x: x @ x).status == "fail_to_run"
    assert check(torch.sin, randn(3), backend=lambda x: torch.empty(2**60)).status == "OOM"


def test_an_axis_that_was_never_varied_is_inconclusive(check):
    outcome = check(lambda x: x.view(2, 4) * 2, randn(2, 4), shapes="dynamic_batch")
    assert outcome.status == "inconclusive"
    assert "'batch'" in outcome.detail


def test_axes_are_run_at_their_ends_and_keep_their_offsets(check):
    axes = [Axis("past", {0: 1, 1: 1}, min=2, max=20)]
    target = Target(nn.Identity(), (randn(2, 5), randn(2, 6)), dynamic_axes=axes)
    target.module.forward = lambda past, total: past + total[:, 1:]
    assert check(target).accuracy.dynamic_axes.keys() == {"past"}
    assert sorted(check(target).accuracy.dynamic_axes["past"]) == list(range(2, 21))


def test_a_tolerance_is_applied_and_recorded(check):
    target = Target(nn.Tanh(), (randn(30),), tolerance=Tolerance(0.01, "int8"))
    assert check(target, backend=lambda x: x.tanh() * 1.005).accuracy.tolerance_reason == "int8"
    assert check(target, backend=lambda x: x.tanh() * 1.005).status == "pass"
    assert check(target, backend=lambda x: x.tanh() * 1.02).status == "fail_accuracy"


@pytest.mark.parametrize(("dtype", "error"), [("float16", 0.02), ("bfloat16", 0.15), ("amp_bf16", 0.15)])
def test_noise_follows_the_precision(check, dtype, error):
    model = nn.Linear(16, 16)
    assert check(model, randn(8, 16), dtype=dtype, backend=lambda x: model(x) * (1 + error / 30)).status == "pass"
    assert check(model, randn(8, 16), dtype=dtype, backend=lambda x: model(x) * (1 + error)).status == "fail_accuracy"


def test_zeros_are_insensitive_for_a_model_but_an_answer_for_an_operator(check):
    x = randn(5)
    assert check(torch.zeros_like, x).status == "inconclusive"
    assert check(torch.zeros_like, x, constants_count=True).status == "pass"
    assert check(torch.zeros_like, x, backend=torch.ones_like, constants_count=True).status == "fail_accuracy"


def test_a_model_that_differs_from_itself_by_rounding_gets_a_wider_tolerance(check):
    x, calls = randn(4, 8), itertools.count()
    steady = check(lambda x: x * 1.0, x, search="off").accuracy.sample[0].bound
    unsteady = check(lambda x: x * (1 + 1e-6 * (next(calls) == 0)), x, search="off").accuracy.sample[0].bound
    assert unsteady > 4 * steady
