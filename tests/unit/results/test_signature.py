"""A known failure excuses only itself."""

import pytest
import torch

from torchparity import Axis, Target
from torchparity.results import signature


@pytest.fixture
def signature_of(check):
    """Of a back end that is off by these shares on the example, on the user's other input, and at batch 9."""
    example, other = torch.randn(4, 3), torch.randn(5, 3)

    def run(*errors):
        def backend(x):
            on_each = (x.equal(example), x.equal(other), len(x) == 9)
            error = next((error for error, is_on in zip(errors, on_each, strict=True) if is_on), 0)
            if error is None:
                raise KeyError("no such size")
            return x.tanh() * (1 + error)

        axes = [Axis("batch", {0: 0}, max=9)]
        target = Target(torch.nn.Tanh(), (example,), more_inputs=[(other,)], dynamic_axes=axes)
        return check(target, backend=backend, search="off").cause.signature

    return run


@pytest.mark.parametrize(
    ("recorded", "now", "is_new"),
    [
        ((0, 0, 1), (0, 0, 1), False),
        ((0, 0, 1), (1, 0, 1), True),
        ((0, 0, 1), (0, 1, 1), True),
        ((0, 1, 0), (1, 1, 0), True),
        ((1, 0, 0), (1, 1, 1), False),
        ((1e-3, 0, 0), (2e-3, 0, 1e-3), False),
        ((1e-3, 0, 0), (1e-3, 0, 1), True),
        ((0.05, 0, 0), (-2, 0, 0), True),
        ((0, 0, None), (0, 0, None), False),
        ((0, 0, None), (0, None, None), True),
    ],
)
def test_a_failure_excuses_no_larger_one_and_none_on_a_more_ordinary_input(signature_of, recorded, now, is_new):
    assert bool(signature.news(signature_of(*recorded), signature_of(*now))) == is_new


def test_signatures_of_format_2_match_what_they_matched(signature_of):
    assert not signature.news("out: 1e-03", signature_of(0.03, 0, 1))
    assert signature.news("out: 1e-03", signature_of(0.04, 0, 0))
    assert not signature.news("error: KeyError", signature_of(0, 0, None))
    assert not signature.news("cosine of out: missed", f"cosine of out: {signature.measured(0.9, 0.85)}")
