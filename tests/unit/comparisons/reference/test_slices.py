"""Each row, column or channel is judged at its own scale, and rounding alone still passes."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn, randn

from torchparity import Target, Tolerance

SCALES = 10.0 ** torch.arange(-3, 4)


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(column=st.integers(0, 6), rows=st.sampled_from([1, 4, 32]), seed=st.integers(0, 999), transposed=st.booleans())
def test_one_per_cent_in_any_column_of_six_orders_of_magnitude_fails(check, column, rows, seed, transposed):
    torch.manual_seed(seed)
    layer, x = nn.Linear(8, 7), randn(rows, 8)
    layer.weight.data *= SCALES[:, None]
    layer.bias.data *= SCALES

    def model(x, error=0.0, dtype=torch.float32):
        y = nn.functional.linear(*(each.to(dtype) for each in (x, layer.weight, layer.bias))).float()
        y = y * (1 + error * (torch.arange(7) == column))
        return y.T if transposed else y

    assert check(model, x, backend=lambda x: model(x, dtype=torch.float64)).status == "pass"
    assert check(model, x, backend=lambda x: model(x, 0.01)).status == "fail_accuracy"


class Head(nn.Module):
    """Pixel boxes and class scores in one tensor, with channels before anchors, as in YOLO."""

    def __init__(self, bias=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 4 * 8 + 5, 1))
        self.bias, self.bins = bias, nn.Buffer(torch.arange(8.0).view(1, 1, 8, 1))
        self.anchors = nn.Buffer(torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)).T + 0.5)

    def forward(self, image):
        distances, scores = self.body(image).flatten(2).split([32, 5], 1)
        near, far = (distances.unflatten(1, (4, 8)).softmax(2) * self.bins).sum(2).chunk(2, 1)
        low, high = self.anchors - near, self.anchors + far
        return torch.cat([(low + high) / 2 * 80, (high - low) * 80, (scores + self.bias).sigmoid()], 1)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("bias", [0, -16])
def test_a_detection_head_passes(check, dtype, bias):
    outcome = check(Head(bias), randn(1, 3, 16, 16), backend="torchscript-onnx", dtype=dtype, strict=True)
    assert outcome.status == "pass", outcome.detail
    assert outcome.accuracy.part_sensitivity >= outcome.accuracy.sensitivity


def test_scores_that_should_be_near_zero_may_not_be_large(check):
    model = Head(-20)
    phantoms = torch.tensor([0] * 4 + [0.5] * 5).half()[:, None]
    outcome = check(model, randn(1, 3, 16, 16), backend=lambda x: model(x) + phantoms, dtype="float16")
    assert outcome.status == "fail_accuracy" and "at the scale of that row or column" in outcome.detail


def test_the_least_sensitive_part_is_named(check):
    accuracy = check(lambda x: torch.cat([x * 640, (x[:, :1] - 9).sigmoid()], 1), randn(32, 4)).accuracy
    assert accuracy.least_sensitive_part == "out[:, 4]"
    assert accuracy.sensitivity < 1e-5 < accuracy.part_sensitivity < 1


def test_a_stated_tolerance_holds_for_every_column(check):
    model = nn.Identity()
    model.forward = lambda x: x * SCALES
    target = Target(model, (randn(32, 7),), tolerance=Tolerance(0.01, "an approximate kernel"))
    assert check(target, backend=lambda x: x * SCALES + x.abs().max() * 0.1).status == "pass"


def test_where_autocast_is_off_values_and_gradients_are_judged_as_float32(check):
    class Island(nn.Linear):
        def forward(self, x, forward_dtype=torch.float32, backward_dtype=torch.float32):
            with torch.autocast("cpu", enabled=False):
                y = super().forward(x).to(forward_dtype).float()
                y.register_hook(lambda gradient: gradient.to(backward_dtype).float())
                return y.softmax(-1)

    model, x = Island(16, 4), randn(12, 16)

    def outcome(**dtypes):
        return check(model, x, backend=lambda x: model(x, **dtypes), dtype="amp_bf16", training=True)

    assert outcome().status == "pass"
    assert outcome(forward_dtype=torch.bfloat16).accuracy.failed_output == "out"
    assert outcome(backward_dtype=torch.bfloat16).accuracy.failed_output.startswith("gradient of")


def test_the_reference_never_replaces_a_weight(check):
    class Watchful(nn.Linear):
        def forward(self, x):
            seen.add((self.weight.data_ptr(), self.weight.dtype))
            return super().forward(x)

    seen, model = set(), Watchful(8, 8)
    exact = nn.Linear(8, 8)
    exact.load_state_dict(model.state_dict())
    outcome = check(model, randn(4, 8), backend=exact)
    assert (outcome.status, outcome.accuracy.reference, len(seen)) == ("pass", "float64", 1)


def test_after_quantisers_scores_are_still_judged_apart_from_boxes(check):
    first, second = nn.Linear(16, 64), nn.Linear(64, 5)

    def quantised(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.03, 0, -128, 127)

    def model(x, score=1):
        return second(quantised(first(quantised(x)))).sigmoid() * torch.tensor([640, 640, 640, 640, score])

    outcome = check(model, randn(64, 16), backend=lambda x: model(x, 0), search="off")
    assert outcome.status == "fail_accuracy" and "at the scale of that row or column" in outcome.detail


@pytest.mark.parametrize(("error", "status"), [(0.0, "pass"), (0.01, "fail_accuracy")])
def test_the_gradient_of_a_rare_token_is_judged_at_its_own_scale(check, error, status):
    class Weighted(nn.Embedding):
        def forward(self, ids, error=0.0):
            table = self.weight * 1
            table.register_hook(lambda gradient: gradient * (1 + error * (torch.arange(8) == 7))[:, None])
            return (table[ids] * torch.where(ids == 7, 1e-5, 1)[:, None]).tanh().sum(0)

    model = Weighted(8, 16)
    target = Target(model, (torch.arange(24) % 8,), more_inputs=[(torch.arange(24) % 5,)], probes=False)
    outcome = check(target, backend=lambda ids: model(ids, error), training=True)
    assert outcome.status == status, outcome.detail
    assert status == "pass" or ("gradient of weight" in outcome.detail and "at [7, " in outcome.detail)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.nightly) for seed in range(1, 8))])
def test_rows_of_a_gradient_that_cancel_or_lie_in_a_tail_may_be_computed_in_another_way(check, seed):
    class Confident(nn.Linear):
        def forward(self, x, fused=False):
            y = super().forward(x)
            scores = 10 * (y * (0.5 + 0.5 * (y / 2).tanh()) if fused else nn.functional.silu(y))
            best = scores.detach().argmax(1)
            if fused:
                return (scores.logsumexp(1) - scores.gather(1, best[:, None])[:, 0]).sum() + scores[0].mean()
            return nn.functional.cross_entropy(scores, best, reduction="sum") + scores[0].mean()

    torch.manual_seed(seed)
    model = Confident(16, 20)
    model.bias.data += 5 * randn(20)
    target = Target(model, (randn(24, 16),), more_inputs=[(randn(24, 16),)], probes=False)
    outcome = check(target, backend=lambda x: model(x, fused=True), training=True)
    assert outcome.status == "pass", outcome.detail


@pytest.mark.parametrize(
    ("model", "other", "status"),
    [
        (lambda x: x.double().cumsum(0), lambda x: x.cumsum(0).double(), "fail_accuracy"),
        (lambda x: (x.sin(), x.double().exp()), lambda x: (x.sin(), x.exp().double()), "fail_accuracy"),
        (lambda x: x.double().cumsum(0), lambda x: torch.ones(12, 12).tril().double() @ x.double(), "pass"),
        (lambda x: x.exp().double().cumsum(0), lambda x: x.double().exp().cumsum(0), "pass"),
        (lambda x: torch.from_numpy((x.numpy() / 3).astype(float)), lambda x: x.double() / 3, "pass"),
    ],
)
def test_a_float64_output_is_as_exact_as_its_coarsest_step(check, model, other, status):
    outcome = check(model, randn(12, 4), backend=other)
    assert outcome.status == status, outcome.detail
