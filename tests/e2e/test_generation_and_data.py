"""`--generate`, `--data` and `explain --onnx`, as a user calls them."""

import json
import shlex

import pytest

import decoders


@pytest.mark.nightly
def test_a_decoder_file_needs_the_flag_and_explain_goes_on_from_its_step(cli):
    model = decoders.mistral()
    model.save_pretrained(cli.folder / "tiny")
    decoders.export_decoder(model, cli.folder / "model.onnx", "positions start again")
    check = ["check", "hf:tiny", "--onnx", "model.onnx"]
    assert "add --generate" in cli(*check, code=2).stderr
    cli(*check, "--generate", "--max-new-tokens", "4", "--out", "out", code=1)
    (result,) = cli.results("out")
    assert "worst error over the tolerance" in (cli.folder / "out/report.html").read_text()
    cli(*shlex.split(result["explain"])[1:], "--out", "why", code=1)
    found = json.loads((cli.folder / "why/explain.json").read_text())
    assert (found["step"], found["module"]) == (2, "model.rotary_emb")


BACKEND = """
import torch

class Backend:
    # Its SiLU is wrong on a single token.
    def prepare(self, request):
        for layer in request.module.modules():
            if "SiLU" in type(layer).__name__:
                layer.register_forward_hook(lambda _, args, out: out * 2 if out.shape[1] == 1 else out)
        return request.module
"""


@pytest.mark.nightly
def test_explain_finds_the_layer_of_a_later_step(cli):
    decoders.mistral().save_pretrained(cli.folder / "tiny")
    cli.write("mine.py", BACKEND)
    cli(
        "explain",
        "hf:tiny",
        "--generate",
        "--max-new-tokens",
        "3",
        "--backend",
        "mine.py:Backend",
        "--out",
        "why",
        code=1,
    )
    found = json.loads((cli.folder / "why/explain.json").read_text())
    assert (found["step"], found["module"]) == (2, "model.layers.0.mlp.act_fn")


MODEL = """
import numpy as np, onnx, torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

def build():
    torch.manual_seed(0)
    layers = [nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)]
    return nn.Sequential(*layers), (torch.randn(4, 3, 32),)

if __name__ == "__main__":
    torch.onnx.export(*build(), "float.onnx", dynamo=False, input_names=["input"], dynamic_axes={"input": {0: "batch"}})
    quantize_dynamic("float.onnx", "sound.onnx", reduce_range=True)
    broken = onnx.load("sound.onnx")
    scale = [tensor for tensor in broken.graph.initializer if tensor.name.endswith("_scale")][1]
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(4), scale.name))
    onnx.save(broken, "broken.onnx")
    np.savez("data.npz", input=np.random.default_rng(0).normal(size=(70, 3, 32)))
"""


def test_quantised_files_are_compared_in_one_table_and_the_damaged_layer_is_named(cli):
    cli.write("m.py", MODEL)
    cli(program=["m.py"], code=0)
    check, data = ["check", "m.py:build", "--onnx", "sound.onnx"], ["--data", "data.npz"]
    advice = "torchparity check m.py:build --onnx sound.onnx --data data.npz --require 'cosine>=0.98'"
    exact = cli(*check, *data, code=1).stdout
    assert advice in exact and "snr" in exact
    timed = ["--performance", "--repeat", "2", "--out", "out"]
    table = cli(*check, "--onnx", "broken.onnx", *data, "--require", "cosine>=0.98", *timed, code=1).stdout
    assert all(words in table for words in ("size MB", "speed-up", "cosine>=0.98 missed", "data.npz, row "))
    results = {r["backend"].partition("=")[2]: r for r in cli.results("out") if r["scenario"] == "accuracy"}
    assert {name: r["status"] for name, r in results.items()} == {"sound.onnx": "pass", "broken.onnx": "fail_accuracy"}
    assert results["sound.onnx"]["accuracy"]["quality"]["examples"] == 70
    cli(*shlex.split(results["broken.onnx"]["explain"])[1:], "--out", "why", code=1)
    found = json.loads((cli.folder / "why/explain.json").read_text())
    assert found["module"] == "2" and [layer["module"] for layer in found["layers"] if layer["is_suspect"]] == ["2"]
    assert json.loads((cli.folder / "why/nodes_to_exclude.json").read_text())[0] == "/2/MatMul"
