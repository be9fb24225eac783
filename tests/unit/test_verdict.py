import copy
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
def test_the_verdict_does_not_depend_on_scale(judge, exponent, size, seed):
    torch.manual_seed(seed)
    x, weights, scale = randn(4, size), randn(size, 8), 10.0**exponent

    def exact(x):
        return (x.double() @ weights.double() * scale).float()

    assert judge(lambda x: x @ weights.to(x.dtype) * scale, x, backend=exact).status == "pass"
    assert (
        judge(lambda x: x @ weights.to(x.dtype) * scale, x, backend=lambda x: exact(x) * 1.001).status
        == "fail_accuracy"
    )


@quick
@given(place=st.integers(0, 59), seed=st.integers(0, 999))
def test_an_error_of_the_recorded_sensitivity_is_caught_anywhere(judge, place, seed):
    torch.manual_seed(seed)
    model, x = nn.Sequential(nn.Linear(9, 10), nn.Tanh()), randn(6, 9)
    sensitivity = judge(model, x).accuracy.sensitivity

    def off(x):
        out = model(x)
        out.view(-1)[place] += 3 * sensitivity * out.abs().max()
        return out

    assert sensitivity < 1e-4
    assert f"1 of 60 values are off; at {list(divmod(place, 10))}" in judge(model, x, backend=off).detail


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
        (lambda x: (x, x > 0, "a", 4), "it is 4, not 3"),
        (lambda x: (x, x > 0, None, 3), "is NoneType, but str"),
    ],
)
def test_everything_about_an_output_is_compared(judge, answer, words):
    outcome = judge(lambda x: (x * 1, x > 0, "a", 3), randn(3, 4), backend=answer)
    assert (outcome.status, outcome.stage) == ("fail_accuracy", "compare")
    assert words in outcome.detail


def test_large_integers_are_compared_exactly(judge):
    x = torch.tensor([[2**60, 3, 2**59]])
    assert judge(lambda x: x + 1, x, backend=lambda x: (x + 1).double().long() | 2).status == "fail_accuracy"


def test_tensors_inside_any_object_are_compared(judge):
    @dataclass
    class Box:
        held: object

    class Cache:
        def __init__(self, keys):
            self.keys = [keys.numpy()]

    outcome = judge(lambda x: Box(Cache(x)), randn(3), backend=lambda x: Box(Cache(-x)))
    assert outcome.accuracy.failed_output == "out.held.keys[0]"


class Private:
    def __init__(self, tensor):
        self._tensor, self._calls = tensor, 0


class Slotted:
    __slots__ = ("tensor",)

    def __init__(self, tensor):
        self.tensor = tensor


@pytest.mark.parametrize("holder", [Private, Slotted, lambda tensor: deque([tensor])])
def test_no_way_of_holding_a_tensor_hides_it(judge, holder):
    x = randn(3)
    assert judge(lambda x: (x + 1, holder(x * 2)), x, backend="torchscript-onnx").status == "pass"
    assert judge(lambda x: (x + 1, holder(x * 2)), x, backend=lambda x: (x + 1, holder(x))).status == "fail_accuracy"


def test_complex_and_sparse_outputs(judge):
    def model(x):
        return torch.fft.fft(x), x.relu().to_sparse(), np.float32(2)

    assert judge(model, randn(8)).status == "pass"
    assert judge(model, randn(8), backend=lambda x: (model(x)[0].conj(), *model(x)[1:])).status == "fail_accuracy"
    assert judge(lambda z: z * z, randn(40, dtype=torch.complex64)).status == "pass"


@pytest.mark.parametrize(
    "mask",
    [
        lambda x: x.masked_fill(x < -1, -1e9),
        lambda x: x - 1e9 * (x < -1),
        lambda x: x.masked_fill(x < -1, torch.finfo(x.dtype).min),
    ],
)
def test_huge_masked_values_excuse_no_error_in_the_rest(judge, mask):
    x = randn(8, 8)
    assert judge(mask, x).status == "pass"
    assert judge(mask, x, backend=lambda x: mask(x) + 1e-3).status == "fail_accuracy"


def test_a_value_exactly_on_an_edge_is_no_tie(judge):
    x = torch.tensor([0.5, 1.5, 2.5, 0.3])
    target = Target(nn.Identity(), (x,), more_inputs=[(x + 2,)], probes=False)
    target.module.forward = torch.round
    assert judge(target, backend=lambda x: (x + 0.5).floor()).status == "fail_accuracy"


@pytest.mark.parametrize("as_float", [False, True])
def test_a_flip_within_rounding_is_a_tie(judge, as_float):
    x = randn(40, 2)
    x[0] = torch.tensor([0.3, 0.3]).nextafter(torch.tensor([1.0, 0.0]))

    def winner(x, bias=1.0):
        index = (x * torch.tensor([1, bias], dtype=x.dtype)).argmax(1)
        return index.to(x.dtype) if as_float else index

    assert judge(winner, x, backend=lambda x: winner(x, 1 + 3e-7)).status == "pass"
    assert judge(winner, x, backend=lambda x: winner(x, 1.5)).status == "fail_accuracy"


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x: torch.ones(3), "no output depends on the input"),
        (lambda x: x * 0, "no output depends on the input"),
        (lambda x: x * float("nan"), "every output is NaN"),
        (lambda x: (x / 100 + 1e5) - 1e5, "noise is as large"),
        (lambda x: None, "returns no numbers"),
    ],
)
def test_a_blind_check_is_inconclusive(judge, model, words):
    outcome = judge(model, randn(30))
    assert outcome.status == "inconclusive"
    assert words in outcome.detail


def test_a_blind_output_is_listed_and_still_held(judge):
    x = randn(30)
    assert judge(lambda x: (x * 2, x * 0), x).accuracy.blind_outputs == ["out[1]"]
    assert judge(lambda x: (x * 2, x * 0), x, backend=lambda x: (x * 2, x * 1e-9)).status == "fail_accuracy"


@pytest.mark.parametrize(
    ("model", "baked", "probe"),
    [
        (lambda x: x if x.mean() > 0 else x * 2, lambda x: x, "negated"),
        (lambda x: x if x.abs().max() < 5 else x / 2, lambda x: x, "scaled by 10"),
    ],
)
def test_other_inputs_find_a_baked_branch(judge, model, baked, probe):
    assert judge(model, torch.rand(4, 4) + 0.1, backend=baked).accuracy.failed_input == probe


def test_a_mask_that_hides_nothing_is_probed_with_padding(judge):
    class Pool(nn.Module):
        def forward(self, x, attention_mask):
            return (x * attention_mask).sum(1)

    outcome = judge(Pool(), randn(2, 8), torch.ones(2, 8, dtype=torch.long), backend=lambda x, mask: x.sum(1))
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
def test_an_input_frozen_at_its_example_is_caught(judge, function, name, tensor, probe):
    target = Target(Steered(function), (randn(3, 8),), {name: tensor})
    sound = judge(target)
    assert (sound.status, sound.accuracy.notes) == ("pass", [])
    assert judge(target, backend=lambda x, **_: function(x, tensor)).accuracy.failed_input == probe


def test_an_input_that_cannot_be_varied_is_named(judge):
    outcome = judge(Target(Steered(torch.mul), (randn(4, 4),), {"mask": torch.ones(4, 4).tril()}))
    assert outcome.accuracy.notes == ["not varied, so a value frozen at export would go unseen: mask"]


def test_a_tensor_that_is_passed_twice_is_also_drawn_apart(judge):
    x = randn(8)
    assert judge(lambda a, b: a - 2 * b, x, x, backend=lambda a, b: -b).accuracy.failed_input == "drawn apart"
    exported = judge(lambda a, b: a - 2 * b, x, x, backend="dynamo-onnx")
    assert exported.status == "pass" and "separate tensors" in exported.accuracy.notes[0]


def test_a_size_that_was_asked_for_and_cannot_run_is_named(judge):
    target = Target(nn.Identity(), (randn(5),), dynamic_axes=[Axis("length", {0: 0}, sizes=[4, 32])])
    target.module.forward = lambda x: x + torch.ones(8)[: len(x)]
    assert "not checked at length 32" in judge(target).accuracy.notes[0]


def test_probes_outside_the_domain_are_dropped(judge):
    def picky(x):
        assert x.max() < 5
        return x.log()

    outcome = judge(picky, torch.rand(9) + 0.1)
    assert outcome.status == "pass"
    assert set(outcome.accuracy.dropped_inputs) == {"negated", "scaled by 10"}


@pytest.mark.parametrize(
    "ids", [torch.ones(1, 5, dtype=torch.long), torch.arange(5)[None], torch.tensor([[4, 9, 1, 4]])]
)
def test_token_ids_are_varied_within_range(judge, ids):
    assert judge(nn.Embedding(10, 4), ids).status == "pass"


def test_a_model_that_cannot_run_in_float64_still_can_fail(judge):
    weights = randn(8, 8)  # in a closure, out of reach
    outcome = judge(lambda x: x @ weights, randn(4, 8))
    assert (outcome.status, outcome.accuracy.reference) == ("pass", "eager")
    assert judge(lambda x: x @ weights, randn(4, 8), backend=lambda x: x @ weights * 1.001).status == "fail_accuracy"


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.calls


@pytest.mark.parametrize("model", [lambda x: x + torch.rand(3), Counting()])
def test_eager_must_agree_with_itself(judge, model):
    assert judge(model, randn(3)).status == "eager_two_runs_differ"


def test_errors_belong_to_the_side_that_raised(judge):
    assert judge(lambda x: x @ x, randn(2, 3)).status == "eager_fail_to_run"
    assert judge(torch.sin, randn(2, 3), backend=lambda x: x @ x).status == "fail_to_run"
    assert judge(torch.sin, randn(3), backend=lambda x: torch.empty(2**60)).status == "OOM"


def test_an_axis_that_was_never_varied_is_inconclusive(judge):
    outcome = judge(lambda x: x.view(2, 4) * 2, randn(2, 4), dynamic_batch=True)
    assert outcome.status == "inconclusive"
    assert "'batch'" in outcome.detail


def test_axes_are_run_at_their_ends_and_keep_their_offsets(judge):
    axes = [Axis("past", {0: 1, 1: 1}, min=2, max=20)]
    target = Target(nn.Identity(), (randn(2, 5), randn(2, 6)), dynamic_axes=axes)
    target.module.forward = lambda past, total: past + total[:, 1:]
    assert judge(target).accuracy.dynamic_axes == {"past": [5, 8, 2, 20]}


def test_a_tolerance_is_applied_and_recorded(judge):
    target = Target(nn.Tanh(), (randn(30),), tolerance=Tolerance(0.01, "int8"))
    assert judge(target, backend=lambda x: x.tanh() * 1.005).accuracy.tolerance_reason == "int8"
    assert judge(target, backend=lambda x: x.tanh() * 1.005).status == "pass"
    assert judge(target, backend=lambda x: x.tanh() * 1.02).status == "fail_accuracy"


@pytest.mark.parametrize(("dtype", "error"), [("float16", 0.02), ("bfloat16", 0.15), ("amp_bf16", 0.15)])
def test_noise_follows_the_precision(judge, dtype, error):
    model = nn.Linear(16, 16)
    assert judge(model, randn(8, 16), dtype=dtype, backend=lambda x: model(x) * (1 + error / 30)).status == "pass"
    assert judge(model, randn(8, 16), dtype=dtype, backend=lambda x: model(x) * (1 + error)).status == "fail_accuracy"


def network():
    return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.2), nn.Linear(12, 3))


def test_training_leaves_the_weights_as_they_were(judge):
    model = network()
    before = copy.deepcopy(model.state_dict())
    outcome = judge(model, randn(8, 6), backend="aot_eager", training=True)
    assert outcome.status == "pass"
    assert "gradient of 0.bias" in outcome.accuracy.blind_outputs  # Batch norm cancels it.
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_wrong_gradient_fails_though_outputs_match(judge):
    model = network()
    outcome = judge(model, randn(8, 6), training=True, backend=lambda x: model(x.detach() + (x - x.detach()) * 1.01))
    assert outcome.accuracy.failed_output == "gradient of input input"


@pytest.mark.parametrize(("distance", "status"), [(4e-6, "pass"), (1e-3, "fail_accuracy")])
def test_a_relu_may_flip_only_within_the_allowed_error(judge, distance, status):
    x = randn(8, 32)
    x[0, :2] = torch.tensor([0.7 - distance, 7.1])

    class Model(nn.Module):
        def forward(self, x, slip=0.0):
            z = x - 0.7
            return z.relu().detach() + (z - z.detach()) * (z + slip > 0) + x.cos()

    target = Target(Model(), (x,), more_inputs=[(randn(8, 32) + 9,)], probes=False)
    assert judge(target, training=True, backend=lambda x: Model()(x, 1.5 * distance)).status == status


def test_the_search_for_edges_leaves_a_smooth_models_gradients_keen(judge):
    outcome = judge(nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3)), randn(8, 6), training=True)
    assert outcome.accuracy.gradient_sensitivity < 1e-5


def test_weights_frozen_at_the_first_call_fail_after_a_step(judge):
    model = nn.Linear(6, 3)
    weight = model.weight.detach().clone()

    def stale(x):
        return nn.functional.linear(x, weight + (model.weight - model.weight.detach()), model.bias)

    assert judge(model, randn(8, 6), training=True, backend=stale).accuracy.failed_output == "after a step, out"


def test_training_without_gradients_is_inconclusive(judge):
    assert judge(lambda x: x.argmax(1), randn(4, 4), training=True).status == "inconclusive"


def test_zeros_are_blind_for_a_model_but_an_answer_for_an_operator(judge):
    x = randn(5)
    assert judge(torch.zeros_like, x).status == "inconclusive"
    assert judge(torch.zeros_like, x, needs_response=False).status == "pass"
    assert judge(torch.zeros_like, x, backend=torch.ones_like, needs_response=False).status == "fail_accuracy"
