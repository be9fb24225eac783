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
