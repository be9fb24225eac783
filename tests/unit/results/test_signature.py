"""A known failure excuses only itself."""

import pytest
import torch

from torchparity import Axis, Target
from torchparity.backends import registry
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


def test_another_dtype_does_not_excuse_other_values(check):
    def of(gain):
        return check(torch.tanh, torch.randn(4, 3), backend=lambda x: x.tanh().half() * gain).cause.signature

    assert not signature.news(of(1), of(1))
    assert signature.news(of(1), of(1.5))
    assert not signature.news("out: dtype", of(1.5))  # as format 2 wrote it


def test_a_wrong_output_does_not_excuse_a_missing_one(check, tmp_path):
    class Heads(torch.nn.Module):
        def __init__(self, gain, names):
            super().__init__()
            self.gain, self.names = gain, names

        def forward(self, x):
            return {name: {"a": x.tanh() * self.gain, "b": x.exp()}[name] for name in self.names}

    def of(names):
        x, path = torch.randn(4, 3), tmp_path / f"{names}.onnx"
        torch.onnx.export(Heads(1.01, names), (x,), path, dynamo=False, output_names=list(names))
        return check(Heads(1, "ab"), x, backend=registry.create("onnx-file", file=str(path)), search="off")

    known, worse = of("ab"), of("a")
    assert signature.news(known.cause.signature, worse.cause.signature) == ["out.b: not checked"]
    assert "the file has no output for out.b" in worse.detail


def test_a_random_output_of_another_dtype_is_no_other_draw(check):
    assert check(torch.rand_like, torch.ones(64), backend=lambda x: torch.rand(64).double()).status == "fail_accuracy"
