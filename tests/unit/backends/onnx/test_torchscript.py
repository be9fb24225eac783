import pytest
import torch
from torch import nn, randn

from torchparity import Target


def test_a_python_number_frozen_by_tracing_is_caught(check):
    outcome = check(lambda x: (x * 2, float(x.sum())), randn(4), backend="torchscript-onnx")
    assert outcome.accuracy.failed_output == "out[1]"


@pytest.mark.parametrize("backend", ["torchscript-onnx", "aot_eager"])
def test_torchs_own_encoder_passes_with_a_padding_mask(check, backend):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    padding = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    outcome = check(Target(model, (randn(2, 5, 8),), padding), backend=backend)
    assert outcome.status == "pass" and "at padded positions only" in outcome.accuracy.notes[0]
    assert model.use_nested_tensor and torch.backends.mha.get_fastpath_enabled()


class Branching(nn.Module):
    def forward(self, x):
        return x.sin() if bool(x.sum() > 0) else x.cos()


def test_a_scripted_module_keeps_its_branches(check):
    scripted = torch.jit._script.script(Branching())
    assert check(scripted, randn(4), backend="torchscript-onnx").status == "pass"
    assert "takes no scripted module" in check(scripted, randn(4), backend="dynamo-onnx").detail
