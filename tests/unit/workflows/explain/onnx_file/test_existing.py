"""Finding the module that is wrong inside an existing file."""

import copy

import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn, randn

import onnx
from torchparity import Target
from torchparity.backends import registry
from torchparity.check import pipeline
from torchparity.check.outcome import Outcome
from torchparity.check.workspace import Workspace
from torchparity.models.case_options import CaseOptions
from torchparity.results.failure import Steps
from torchparity.workflows.explain.onnx_file import existing


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.mix, self.gain = (
            nn.Conv1d(4, 4, 3, padding=1),
            nn.BatchNorm1d(4),
            nn.Linear(8, 8),
            0.5,
        )
        self.norm.running_mean.normal_()

    def forward(self, x):
        return x + self.mix(self.norm(self.conv(x)).relu() * self.gain)


def without_names(path):
    model, names = onnx.load(path), {}
    for node in model.graph.node:
        names |= {
            name: f"v{len(names) + n}" for n, name in enumerate(node.output) if name != model.graph.output[0].name
        }
        node.name = ""
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
    del model.graph.value_info[:]
    onnx.save(model, path)


def behind_links(path):
    """As in the hub's cache."""
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data", size_threshold=100)
    (path.parent / "blobs").mkdir()
    for file in (path, path.with_name("m.data")):
        file.symlink_to(file.rename(path.parent / "blobs" / f"hash of {file.name}"))


def in_ort_format(path):
    return optimized(path, ".ort")


def optimized(path, ending=".onnx"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(ending))
    onnxruntime.InferenceSession(path.read_bytes(), options)
    return path.with_suffix(ending)


def investigated(model, x, path):
    backend, options = registry.create("onnx-file", file=str(path)), CaseOptions(search="off")
    reference = pipeline.SharedModel(lambda: pipeline.load(Target(model, (x,)), backend, options)).reference(Steps())
    whole = Outcome(status="fail_accuracy", stage="compare", input="example")
    return existing.investigate(reference, backend, options, Workspace(path.parent / "work"), whole, path.parent)


def test_a_file_from_other_weights_is_called_that(tmp_path):
    x, path = randn(3, 4, 8), tmp_path / "m.onnx"
    torch.onnx.export(Block().eval(), x, path, dynamo=False)
    _, notes = investigated(Block().eval(), x, path)
    assert any("other weights" in note for note in notes)


@pytest.mark.parametrize("can_saturate", [True, False])
def test_saturation_is_suspected_only_where_it_can_happen(tmp_path, monkeypatch, can_saturate):
    monkeypatch.setattr(existing, "can_saturate_int8", lambda: can_saturate)
    model, x, path = nn.Sequential(nn.Linear(8, 8)).eval(), randn(3, 4, 8), tmp_path / "m.onnx"
    shipped = copy.deepcopy(model)
    shipped[0].weight.data *= 1.2
    torch.onnx.export(shipped, x, path, dynamo=False)
    quantize_dynamic(path, path, reduce_range=True)
    _, notes = investigated(model, x, path)
    assert "scales and zero points" in notes[0]
    assert any("saturate" in note for note in notes) == can_saturate


@pytest.mark.parametrize("change", [lambda path: None, without_names, optimized, behind_links, in_ort_format])
@pytest.mark.parametrize(
    ("damage", "blamed"),
    [
        (lambda model: model[1].mix.bias.data.add_(0.01), "1.mix"),
        (lambda model: model[1].mix.reset_parameters(), "1.mix"),
        (lambda model: model[2].conv.weight.data.mul_(1.05), "2.conv"),
        (lambda model: setattr(model[1], "gain", 0.51), "1"),
    ],
)
def test_the_first_wrong_module_is_named(tmp_path, change, damage, blamed):
    model, x, path = nn.Sequential(Block(), Block(), Block()).eval(), randn(3, 4, 8), tmp_path / "m.onnx"
    damage(shipped := copy.deepcopy(model))
    torch.onnx.export(shipped, x, path, dynamo=False)
    findings, notes = investigated(model, x, change(path) or path)
    assert not any("other weights" in note for note in notes)
    assert findings.get("module") == blamed, (findings, notes)


class Pools(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.encoder, self.pooler, self.pool = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh()), pool

    def forward(self, x):
        tokens = self.encoder(x)
        self.pooler(tokens[:, 0])
        return self.pool(tokens, 1)


def test_a_layer_that_no_output_depends_on_is_not_blamed(tmp_path):
    model, x, path = Pools(torch.mean), randn(3, 4, 8), tmp_path / "m.onnx"
    shipped = copy.deepcopy(model)
    shipped.pool = torch.sum
    torch.onnx.export(shipped, x, path, dynamo=False)
    backend, options = registry.create("onnx-file", file=str(path)), CaseOptions(search="off")
    reference = pipeline.SharedModel(lambda: pipeline.load(Target(model, (x,)), backend, options)).reference(Steps())
    whole = Outcome(status="fail_accuracy", stage="compare", input="example")
    findings, notes = existing.investigate(reference, backend, options, Workspace(tmp_path / "work"), whole, tmp_path)
    assert findings.get("module") == "", (findings, notes)
