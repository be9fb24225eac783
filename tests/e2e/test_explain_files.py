"""``explain`` for existing files, as a user calls it."""

import json
import shlex
import subprocess
import sys

import pytest
import torch

MODEL = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)).eval(), (torch.randn(3, 8),)
"""


@pytest.mark.nightly
def test_a_saved_program_with_other_weights(cli):
    (cli.folder / "model.py").write_text(MODEL)
    other = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    torch.export.save(torch.export.export(other, (torch.randn(3, 8),)), cli.folder / "m.pt2")
    printed = cli("explain", "model.py:build", "--pt2", "m.pt2", code=1).stdout
    assert "other values than the model in 0.weight, 0.bias" in printed and "Export the model again" in printed
    refused = cli("explain", "model.py:build", "--pt2", "m.pt2", "--float-onnx", "m.pt2", code=2)
    assert "--float-onnx goes with --onnx" in refused.stderr


@pytest.mark.nightly
def test_the_manuals_overflow_is_repaired(cli, repository):
    target = f"{repository}/examples/half_precision.py:build"
    cli("explain", target, "--backend", "dynamo-onnx", "--dtype", "float16", "--out", "why", code=1)
    workaround = json.loads((cli.folder / "why/explain.json").read_text())["workaround"]
    subprocess.run([sys.executable, workaround["file"]], cwd=cli.folder, check=True)
    cli(*shlex.split(workaround["command"])[1:], code=0)
