import torch
from torch import nn, randn

from torchparity.backends import registry


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, shift):
        return {"scores": self.layer(x) - shift, "doubled": x * 2}


def shipped(path, model, inputs, outputs, dtype=torch.float32):
    example = (randn(3, 4, dtype=dtype), randn(3, 4, dtype=dtype))
    torch.onnx.export(model, example, str(path), dynamo=False, input_names=inputs, output_names=outputs)
    return registry.create(base="onnx-file", file=str(path))


class Reordered(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, shift, x):
        return self.model(x, shift)["scores"]


def test_a_file_is_matched_by_name_or_order(check, tmp_path):
    model, other, args = TwoHeads(), TwoHeads(), (randn(3, 4), randn(3, 4))
    by_order = shipped(tmp_path / "a.onnx", model, ["a", "b"], ["c", "d"])
    assert check(model, *args, backend=by_order).status == "pass"
    assert check(other, *args, backend=by_order).status == "fail_accuracy"
    by_name = shipped(tmp_path / "b.onnx", Reordered(model), ["shift", "x"], ["scores"])
    assert check(model, *args, backend=by_name, outputs=("scores",)).status == "pass"
    lacking = check(model, *args, backend=by_name)
    assert (lacking.status, lacking.detail) == ("inconclusive", "the file has no output for out.doubled")
    nameless = check(model, *args, backend=shipped(tmp_path / "c.onnx", Reordered(model), ["shift", "x"], ["y"]))
    assert (nameless.status, nameless.detail) == ("inconclusive", "the file has no output for out.doubled")


def test_a_float16_file_needs_no_precision_stated(check, tmp_path):
    model, half, args = TwoHeads(), TwoHeads(), (randn(3, 4), randn(3, 4))
    half.load_state_dict(model.state_dict())
    spec = shipped(tmp_path / "half.onnx", half.half(), ["x", "shift"], ["scores", "doubled"], torch.float16)
    outcome = check(model, *args, backend=spec)
    assert (outcome.status, outcome.accuracy.precision) == ("pass", "float16")
