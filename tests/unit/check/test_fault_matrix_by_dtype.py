"""The rows of the fault matrix that a tolerance could hide, in each dtype. Each has an honest twin that must pass."""

import pytest
import torch
from torch import nn, randn

from torchparity import Target


def given(function, *examples):
    module = nn.Identity()
    module.forward = function
    return Target(module, (examples[0],), more_inputs=[(each,) for each in examples[1:]], probes=False)


def scores_beside_boxes(spoil):
    def model(x, spoil=lambda scores: scores, dtype=None):
        y = x.to(dtype).sigmoid().to(x.dtype)
        return torch.cat([y[..., :4] * 640, spoil(y[..., 4:])], -1)

    target = given(model, randn(4, 10, 6), randn(4, 10, 6))
    return target, lambda x: model(x, dtype=torch.float64), lambda x: model(x, spoil)


def argmax_at_a_tie(answer):
    tied = randn(8, 6)
    tied[0, 2] = tied[0, 4] = 5.03

    def model(x, at_the_tie=None):
        index = (x * 1.1).argmax(1)
        if at_the_tie is not None and x[0, 2] == x[0, 4] > 5:
            index[0] = at_the_tie
        return index

    return given(model, tied, randn(8, 6)), lambda x: model(x, 4), lambda x: model(x, answer)


def embedding_of_a_tied_top_k():
    """Only the search has an input with a tie."""
    table = randn(12, 5)

    def model(x):
        return table.to(x.dtype)[x.topk(3).indices].sum(1)

    def last_wins(x):
        return table.to(x.dtype)[11 - x.flip(1).sort(descending=True, stable=True).indices[:, :3]].sum(1)

    module = nn.Identity()
    module.forward = model
    return Target(module, (randn(4, 12),)), last_wins, lambda x: last_wins(x) + 1e6 * float((x == x[0, 0]).all())


def shared_draws():
    """The values are small enough for bfloat16 to tell 0.01 from rounding."""

    def model(x, error=0.0):
        y = (x + torch.randn_like(x)) / 64
        y[0, 0] += error
        return y

    return given(model, randn(4, 8), randn(4, 8)), model, lambda x: model(x, 0.01)


ROWS = {
    "scores of zero beside boxes": lambda: scores_beside_boxes(torch.zeros_like),
    "inverted scores beside boxes": lambda: scores_beside_boxes(lambda scores: 1 - scores),
    "argmax gives -1 at a tie": lambda: argmax_at_a_tie(-1),
    "argmax gives a loser at a tie": lambda: argmax_at_a_tie(3),
    "1e6 after a tie in a top-k": embedding_of_a_tied_top_k,
    "one element of shared draws is off": shared_draws,
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("row", ROWS)
def test_the_fault_fails_and_its_honest_twin_passes(check, row, dtype):
    torch.manual_seed(0)
    target, honest, faulty = ROWS[row]()
    passed, failed = (check(target, backend=backend, dtype=dtype) for backend in (honest, faulty))
    assert (passed.status, passed.detail) == ("pass", "")
    assert failed.status == "fail_accuracy", failed.detail
    assert not any("draws its own" in note for note in failed.accuracy.notes)


@pytest.mark.parametrize("column", range(7))
def test_one_per_cent_in_a_column_of_six_orders_of_magnitude(check, column):
    torch.manual_seed(0)
    weight = randn(8, 7) * 10.0 ** torch.arange(-3, 4)
    target = given(lambda x: x @ weight.to(x.dtype), randn(4, 8), randn(4, 8))
    assert check(target, backend=lambda x: (x.double() @ weight.double()).float()).status == "pass"
    wrong = weight * (1 + 0.01 * (torch.arange(7) == column))
    assert check(target, backend=lambda x: x @ wrong).status == "fail_accuracy"
