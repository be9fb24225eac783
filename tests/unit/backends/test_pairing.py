import pytest
import torch
from torch import nn, randn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from torchparity.backends import registry
from torchparity.backends.pairing import pair


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.pooler = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        tokens = self.layer(x)
        return BaseModelOutputWithPooling(last_hidden_state=tokens, pooler_output=self.pooler(tokens[:, 0]).tanh())


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.end, self.wide = nn.Linear(16, 4), nn.Linear(16, 4), nn.Linear(16, 6)

    def forward(self, x):
        return {"start": self.start(x), "end": self.end(x), "wide": self.wide(x)}


class Picking(nn.Module):
    def __init__(self, model, pick):
        super().__init__()
        self.model, self.pick = model, pick

    def forward(self, x):
        return self.pick(self.model(x))


@pytest.fixture(params=["onnx", "pt2"])
def against(request, check, tmp_path):
    """The outcome for a file that returns what `pick` makes of a model's output, under names that say nothing."""

    def run(model, pick, exported=None, **options):
        x, path, shipped = randn(3, 5, 16), tmp_path / f"model.{request.param}", Picking(exported or model, pick).eval()
        if request.param == "onnx":
            torch.onnx.export(shipped, (x,), str(path), dynamo=False, input_names=["x"])
        else:
            torch.export.save(torch.export.export(shipped, (x,)), path)
        return check(model, x, backend=registry.create(f"{request.param}-file", file=str(path)), **options)

    return run


def sentence(out):
    return out.last_hidden_state, out.last_hidden_state.mean(1)


def test_a_pooled_embedding_is_not_taken_for_the_pooler(against):
    outcome = against(Encoder(), sentence)
    assert outcome.status == "pass", outcome.detail
    lacking, further = sorted(outcome.accuracy.unchecked)
    assert lacking == "not in the file, so not compared: out.pooler_output"
    assert further.startswith("only in the file, so not compared: ")


def test_an_output_that_only_the_file_has_fails_a_strict_check(against):
    model = nn.Linear(16, 8)
    assert against(model, lambda out: out, strict=True).status == "pass"
    outcome = against(model, lambda out: (out, out.sum(-1)), strict=True)
    assert outcome.status == "inconclusive" and "only in the file" in outcome.detail


def test_a_failure_says_how_the_outputs_were_paired(against):
    outcome = against(Encoder(), sentence, exported=Encoder())
    assert outcome.status == "fail_accuracy"
    assert "with last_hidden_state (by shape and order)" in outcome.detail


def test_a_nameless_pooler_that_is_a_little_wrong_fails(against):
    outcome = against(Encoder(), lambda out: (out.last_hidden_state, out.pooler_output * 1.01))
    assert (outcome.status, outcome.cause.outputs) == ("fail_accuracy", ["out.pooler_output"])


def test_swapped_outputs_of_one_shape_fail(against):
    outcome = against(Heads(), lambda out: (out["end"], out["start"], out["wide"]))
    assert outcome.status == "fail_accuracy"
    assert "They are swapped" in outcome.detail and "holds the values of end" in outcome.detail


def test_another_order_of_distinct_shapes_passes_and_is_told(against):
    outcome = against(Heads(), lambda out: (out["wide"], out["start"], out["end"]))
    assert outcome.status == "pass", outcome.detail
    assert any("with wide (by value)" in note for note in outcome.accuracy.notes)


@pytest.mark.parametrize("spoil", [torch.neg, lambda y: y[:, 0]], ids=["values", "shape"])
def test_a_wrong_output_is_not_taken_for_an_extra(against, spoil):
    outcome = against(Heads(), lambda out: (out["start"], spoil(out["end"]), out["wide"]))
    assert (outcome.status, outcome.cause.outputs) == ("fail_accuracy", ["out.end"])


def test_a_file_with_nothing_in_common_is_refused(against):
    assert "cannot match the file's outputs" in against(Heads(), lambda out: out["wide"].sum(0)).detail


def test_the_error_of_quantisation_does_not_hide_the_pair():
    first, second = randn(4, 32), randn(4, 32)
    found = pair({"y": second + 0.3 * randn(4, 32)}, {"first": first, "second": second}, ())
    assert (found.places, found.how) == ({"y": "second"}, {"y": "value"})
