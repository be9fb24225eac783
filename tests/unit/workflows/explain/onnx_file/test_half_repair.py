"""The fewest nodes to keep in float32."""

import re
import runpy

import pytest
import torch
from torch import nn

import decoders
import halves
from explaining import assert_stands_alone, explained
from torchparity import Target
from torchparity.backends import registry
from torchparity.models.case_options import CaseOptions
from torchparity.models.transformers import generation


class Variance(nn.Module):
    """Nothing overflows, but the difference of the two means is lost."""

    def forward(self, x):
        shifted = x + 100
        return x * ((shifted * shifted).mean(-1, keepdim=True) - shifted.mean(-1, keepdim=True) ** 2) / 10


class Deep(nn.Module):
    """Layers that are sound, with harmless overflows among them, around those that float16 spoils."""

    def __init__(self, layer, largest, count):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(halves.Block(halves.NaiveSigmoid(), 20, halves.example()))
        for number in range(8):
            self.blocks.append(nn.TransformerEncoderLayer(16, 2, 32, dropout=0).eval())
            if number < count:
                self.blocks.append(halves.Block(layer(), largest, self.blocks(halves.example())))
        self.eval()

    def forward(self, x):
        return self.blocks(x) + x / 10


def explain(model, folder, **options):
    backend = halves.half_file(model, folder / "half.onnx", **options)
    before = backend.path.read_bytes()
    found = explained(Target(model, (halves.example(),)), backend, folder)
    assert backend.path.read_bytes() == before
    return found


def counts(found):
    assert found.workaround, found
    return tuple(map(int, re.findall(r"\b\d+\b", found.workaround.summary)))


def test_an_overflow_is_repaired_by_a_script_that_stands_alone(tmp_path):
    found = explain(halves.net("sum of squares", is_sound=False), tmp_path)
    assert (found.module, found.confirmed, found.tried) == ("blocks.1.layer", True, [])
    assert counts(found)[0] <= 4
    assert_stands_alone(found.workaround)


@pytest.mark.nightly
@pytest.mark.parametrize(("name", "places"), [("sum of squares", 2), ("exp", 1), ("residual stream", 1)])
def test_a_deep_model_keeps_few_nodes(tmp_path, name, places):
    layer, _, largest = halves.LAYERS[name]
    found = explain(Deep(layer, largest, places), tmp_path)
    kept, total = counts(found)
    assert kept <= min(5 * places, total / 10) and found.confirmed == (places == 1), found
    assert "blocks.0/" not in (tmp_path / "out/workaround.py").read_text()


def test_harmful_rounding_is_repaired(tmp_path):
    found = explain(halves.Net(Variance(), 5), tmp_path)
    assert "loses too much" in found.stage_evidence and counts(found)[0] <= 8


@pytest.mark.nightly
@pytest.mark.parametrize("options", [{"dynamo": True}, {"save_as_external_data": True, "size_threshold": 100}])
def test_other_kinds_of_file(tmp_path, options):
    found = explain(halves.net("exp", is_sound=False), tmp_path, **options)
    assert found.workaround.repaired_file.endswith("repaired.onnx" if "dynamo" in options else "repaired/half.onnx")
    assert_stands_alone(found.workaround)


def test_a_file_whose_weights_have_lost_too_much_gets_no_workaround(tmp_path):
    found = explain(halves.net("phase", is_sound=False), tmp_path)
    assert (found.workaround, found.confirmed) == (None, None) and "nodes in float32: fail_accuracy" in found.tried[0]
    assert not list((tmp_path / "out").glob("*.onnx"))


@pytest.mark.nightly
def test_a_further_fault_is_not_hidden(tmp_path):
    model, shipped = (halves.net("exp", is_sound=False) for _ in range(2))
    shipped.blocks[1].project.bias.data += 0.2
    found = explained(Target(model, (halves.example(),)), halves.half_file(shipped, tmp_path / "half.onnx"), tmp_path)
    assert (found.stage, found.workaround, found.confirmed) == ("half_precision", None, False)


@pytest.mark.parametrize("exporter", ["torchscript-onnx", pytest.param("dynamo-onnx", marks=pytest.mark.nightly)])
def test_the_repair_of_an_export_fits_the_users_own_export(tmp_path, check, exporter):
    def model():
        return halves.net("sum of squares", is_sound=False)

    x, own = halves.example(), tmp_path / "own.onnx"
    found = explained(Target(model(), (x,)), registry.create(exporter), tmp_path, dtype="float16")
    assert counts(found)[0] <= 4 and found.confirmed and not found.workaround.repaired_file
    torch.onnx.export(model().half(), (x.half(),), own, dynamo=exporter == "dynamo-onnx", verbose=False)
    shipped = registry.create("onnx-file", file=str(own))
    assert check(model(), x, backend=shipped).status == "fail_accuracy"
    runpy.run_path(found.workaround.file)["repair"](own)
    assert check(model(), x, backend=shipped).status == "pass"


@pytest.mark.nightly
def test_the_files_of_a_generative_model_are_repaired_together(tmp_path):
    model, folder, options = decoders.t5(), tmp_path / "t5", {"generate": True, "max_new_tokens": 2}
    for stack in (model.encoder, model.decoder):
        stack.block[0].layer[-1].DenseReluDense.wo.weight.data *= 1000
    folder.mkdir()
    decoders.export_encoder_decoder(model, folder)
    for file in folder.glob("*.onnx"):
        halves.converted(file)
    built = generation.build(model, "user", CaseOptions(**options))
    found = explained(built, registry.create("onnx-file", file=str(folder)), tmp_path, **options)
    kept, total = counts(found)
    assert kept <= total / 10 and found.confirmed is False and found.workaround.repaired_file.endswith("repaired")
