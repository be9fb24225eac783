"""A tie allows the other candidates and nothing else, and what follows must be right for the choice."""

import pytest
import torch
from torch import nn, randn

from torchparity import Target


def given_only(function, *examples):
    module = nn.Identity()
    module.forward = function
    return Target(module, (examples[0],), more_inputs=[(each,) for each in examples[1:]], probes=False)


def tied_scores():
    """In row 0, classes 2 and 4 are one rounding apart."""
    x = randn(8, 6)
    x[0, 2] = x[0, 4] = 5.03
    return x


def winners(x, in_row_0=None):
    index = (x * 1.1).argmax(1)
    if in_row_0 is not None and x[0, 2] == x[0, 4] > 5:
        index[0] = in_row_0
    return index


def test_what_follows_a_choice_must_fit_that_choice(check):
    table = randn(6, 5)

    def model(x, index=None, row=None, share=1.0):
        rows = share * table[winners(x, row)] + (1 - share) * table[winners(x)]
        return winners(x, index), rows

    def status(**wrong):
        target = given_only(model, tied_scores(), randn(8, 6))
        return check(target, backend=lambda x: model(x, **wrong)).status

    assert status(index=4, row=4) == "pass"
    assert status(index=4, row=2) == status(index=2, row=4) == status(index=4, row=4, share=0.5) == "fail_accuracy"


def test_of_equal_round_numbers_argmax_returns_the_first(check):
    x = torch.tensor([[1.0, 3.0, 3.0], [2.0, 0.0, 1.0]])
    target = given_only(lambda x: x.argmax(1), x, -x)
    assert check(target, backend=lambda x: 2 - x.flip(1).argmax(1)).status == "fail_accuracy"


@pytest.mark.parametrize("dense", [False, True])
def test_a_value_at_a_threshold_may_fall_on_either_side_and_no_further(check, dense):
    x, weights = randn(6, 20), randn(20, 7)
    x[0, 3] = x[2, 5] = x[2, 9] = 2 / 1.1

    def model(x, shift=0.0, step=0):
        rounded = (x * 1.1 + shift).floor() + step * (x == 2 / 1.1)
        return rounded @ weights if dense else rounded

    def status(**change):
        target = given_only(model, x, randn(6, 20))
        return check(target, backend=lambda x: model(x, **change), strict=True).status

    assert status(shift=5e-7) == status(shift=-5e-7) == "pass"
    assert status(shift=5e-7, step=1) == status(shift=5e-7, step=-0.5) == "fail_accuracy"


def test_too_many_ties_are_reported_as_not_checked_and_garbage_still_fails(check):
    torch.manual_seed(1)
    table, mix = nn.Embedding(200, 8), randn(12 * 8, 3) * 3

    def model(x, garbage=None):
        order = torch.randperm(200, generator=torch.Generator().manual_seed(5)) if garbage is not None else ...
        picked = torch.arange(200)[order][x[:, order].topk(12).indices]
        y = (table(picked).flatten(1) @ mix).sin()
        return y + (garbage or 0) * (x == 0).all()

    honest = check(model, randn(1, 200), backend=lambda x: model(x, 0))
    assert honest.status == "pass" and "depends on more ties than can be tried" in honest.accuracy.unchecked[0]
    assert check(model, randn(1, 200), backend=lambda x: model(x, 1e6)).status == "fail_accuracy"


def as_bytes(scores):
    return (scores * 255).to(torch.uint8).permute(0, 2, 3, 1)


def peaks(scores):
    return scores * (nn.functional.max_pool2d(scores, 3, 1, 1) == scores)


AFTER_A_SIGMOID = {
    "a mask": (lambda scores: scores > 0.5, lambda scores: scores > 0.52),
    "an image of bytes": (as_bytes, lambda scores: as_bytes(scores * 0.98)),
    "peaks": (peaks, lambda scores: peaks(scores) * (scores < scores.max())),
    "rounded codes": (lambda s: (s * 3.5).round().cumsum(1), lambda s: (s * 3.5).floor().cumsum(1)),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", AFTER_A_SIGMOID)
def test_many_values_on_boundaries_may_each_fall_on_either_side(check, name, dtype):
    """The inputs make the scores ordinary, nearly equal and saturated."""
    torch.manual_seed(0)
    (right, wrong), layer, x = AFTER_A_SIGMOID[name], nn.Conv2d(3, 3, 3, padding=1), randn(1, 3, 24, 24)
    target = given_only(lambda x: right(layer(x).sigmoid()), x, x * 1e-6, x * 1e-4, x * 10, x - 120)
    target.module.layer = layer
    outcome = check(target, backend="torchscript-onnx", dtype=dtype)
    assert outcome.status == "pass", outcome.detail
    outcome = check(target, backend=lambda x: wrong(layer(x).sigmoid()), dtype=dtype)
    assert (outcome.status, outcome.accuracy.failed_input) == ("fail_accuracy", "example")
