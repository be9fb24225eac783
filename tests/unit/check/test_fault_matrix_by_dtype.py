"""The rows of the fault matrix that a tolerance could hide, in each dtype. Each has an honest twin that must pass."""

from dataclasses import replace

import pytest
import torch
from torch import nn, randn

from torchparity import Target, Tolerance
from torchparity.backends.candidate.backend import Candidate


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


class Scaled(nn.Module):
    """Its sum cancels, so the rounding of float32 costs far more than an epsilon of the output."""

    def __init__(self, stored, computed=torch.float64, error=0.0):
        super().__init__()
        self.scale, self.computed, self.error = nn.Buffer(torch.linspace(1, 2, 8).to(stored)), computed, error

    def forward(self, x):
        return ((x.to(self.computed) * self.scale.to(self.computed) + 300) - 300 + self.error).double()


@pytest.mark.parametrize(
    ("given_as", "stored"),
    [(torch.float32, torch.float32), (torch.float32, torch.float64), (torch.float64, torch.float64)],
)
def test_float32_in_place_of_float64_fails_unless_that_precision_is_stated(check, given_as, stored):
    first, second = randn(2, 4, 8, dtype=given_as)
    target = Target(Scaled(stored), (first,), more_inputs=[(second,)], probes=False)

    def status(model, precision=None, **fault):
        backend = Candidate.of(Scaled(stored, **fault)).model_copy(update={"precision": precision})
        return check(model, backend=backend).status

    assert status(target) == "pass"
    assert status(target, computed=torch.float32) == "fail_accuracy"
    assert status(replace(target, tolerance=Tolerance(1e-10, "a test")), error=1e-7) == "fail_accuracy"
    assert status(target, "float32", computed=torch.float32) == "pass"
    assert status(target, "float32", error=0.1) == "fail_accuracy"


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.1, "fail_accuracy")])
def test_a_small_row_of_a_gradient(check, factor, status):
    def rows(x, factor=1):
        slope = 1 + (factor - 1) * (torch.arange(4) == 2)[:, None]
        return (x.detach() + (x - x.detach()) * slope).sin() * torch.tensor([[1], [1], [1e-6], [1]])

    target = given(rows, randn(4, 16), randn(4, 16))
    assert check(target, backend=lambda x: rows(x, factor), training=True).status == status
