"""Finding where a saved program parts from eager."""

import copy
import zipfile

import pytest
import torch
import transformers
from torch import nn, randn

from explaining import explained
from torchparity import Target
from torchparity.backends import registry


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.gain, self.clips, self.skips, self.turns, self.start = 0.5, False, False, 2, 0

    def forward(self, x):
        if self.skips:
            return x
        y = self.norm(self.mix(x)) * self.gain
        if self.clips:
            y = y.clamp(max=0.1)
        for _ in range(self.turns):
            y = y.sin()
        y[:, self.start : self.start + 2] = 0
        return x + y


class Batchwise(nn.Module):
    def forward(self, x):
        if len(x) > 3:
            x = x - x.mean(0)
        return x.tanh()


def net():
    torch.manual_seed(0)
    return nn.Sequential(Layer(), Layer(), Layer()).eval()


def saved(model, x, folder, *, decomposed=False):
    program = torch.export.export(model, (x,))
    torch.export.save(program.run_decompositions() if decomposed else program, folder / "m.pt2")
    return registry.create("pt2-file", file=str(folder / "m.pt2"))


@pytest.mark.parametrize("decomposed", [False, pytest.param(True, marks=pytest.mark.nightly)])
@pytest.mark.parametrize(
    ("setting", "value", "is_shipped", "line", "words"),
    [
        ("gain", 0.501, True, "* self.gain", "aten.mul(tensor, 0.501)"),
        ("clips", True, True, "if self.clips:", "the program runs line"),
        pytest.param("clips", True, False, "if self.clips:", "eager runs line", marks=pytest.mark.nightly),
        pytest.param("skips", True, True, "if self.skips:", "eager runs line", marks=pytest.mark.nightly),
        pytest.param("turns", 3, True, "y.sin()", "aten.sin", marks=pytest.mark.nightly),
        pytest.param("turns", 3, False, "y.sin()", "sin", marks=pytest.mark.nightly),
        pytest.param("start", 1, True, "self.start + 2", "first differ", marks=pytest.mark.nightly),
    ],
)
def test_the_line_is_named(tmp_path, decomposed, setting, value, is_shipped, line, words):
    model, shipped, x = net(), net(), randn(3, 8)
    setattr((shipped if is_shipped else model)[1], setting, value)
    found = explained(Target(model, (x,)), saved(shipped, x, tmp_path, decomposed=decomposed), tmp_path)
    assert (found.module, found.module_class) == ("1", "Layer"), found
    assert line in found.source_text and words in found.part_detail and found.source.startswith(__file__), found
    assert "Export the model again" in found.advice and found.confirmed is None


@pytest.mark.parametrize("has_more", [False, pytest.param(True, marks=pytest.mark.nightly)])
def test_other_weights_are_named_and_confirmed(tmp_path, has_more):
    model, shipped, x = net(), net(), randn(3, 8)
    shipped[1].mix.bias.data += 0.01
    shipped[2].norm.running_var += has_more
    found = explained(Target(model, (x,)), saved(shipped, x, tmp_path, decomposed=has_more), tmp_path)
    assert (found.module, found.confirmed) == ("1.mix", not has_more), found
    assert found.operator == ("aten.addmm" if has_more else "aten.linear") and found.part_detail.endswith("1.mix.bias")
    assert has_more == any("2.norm.running_var" in note for note in found.notes)


@pytest.mark.nightly
def test_a_guard_is_traced_to_its_branch(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), Batchwise()).eval(), randn(3, 8)
    found = explained(Target(model, (x,), more_inputs=[(randn(5, 8),)]), saved(model, x, tmp_path), tmp_path)
    assert (found.status, found.module, found.source_text) == ("fail_to_run", "1", "if len(x) > 3:"), found
    assert not found.advice and found.tried[0].startswith("export the model again: fail_to_run")


@pytest.mark.nightly
def test_a_guard_that_is_the_only_fault(tmp_path):
    model = nn.Linear(8, 8)
    found = explained(Target(model, (randn(5, 8),)), saved(model, randn(3, 8), tmp_path), tmp_path)
    assert found.module is None and "only the program's guard" in found.notes[0], found


@pytest.mark.nightly
def test_a_librarys_decorators_and_masks_are_not_blamed(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(**sizes, num_hidden_layers=2, initializer_range=0.3, return_dict=False)
    model, example = transformers.BertModel(config).eval(), (torch.randint(50, (2, 7)), torch.ones(2, 7).long().tril(4))
    shipped = copy.deepcopy(model)
    shipped.encoder.layer[0].attention.self.key.weight.data *= 1.01
    torch.export.save(torch.export.export(shipped, example).run_decompositions(), tmp_path / "m.pt2")
    backend = registry.create("pt2-file", file=str(tmp_path / "m.pt2"))
    found = explained(Target(model, example), backend, tmp_path, search="off")
    assert (found.module, found.confirmed) == ("encoder.layer.0.attention.self.key", True), found
    assert found.operator == "aten.addmm" and "self.key(" in found.source_text


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.nightly
def test_a_later_call_is_followed(tmp_path):
    x = randn(3, 8)
    found = explained(Target(Counter(), (x,)), saved(Counter(), x, tmp_path), tmp_path)
    assert "mul(tensor, 2)" in found.part_detail and found.source_text == "return x * self.calls" and not found.advice


def test_a_compiled_package_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.pt2", "w") as archive:
        archive.writestr("m/data/aotinductor/model/wrapper.so", "")
    assert "AOTInductor" in registry.create("pt2-file", file=str(tmp_path / "m.pt2")).cannot_explain()
