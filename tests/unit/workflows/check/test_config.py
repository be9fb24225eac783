import re

import pytest

from torchparity.common.errors import UsageError
from torchparity.workflows.check import config
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner

GOOD = """
[tool.torchparity.targets.ranker]
target = "timm:resnet18"
backends = ["serving", "inductor"]
dtypes = ["float32", "amp_bf16"]
dynamic_axes = { side = { dims = { x = 2 }, max = 300 } }
expected = [{ backend = "serving", dtype = "amp_bf16", status = "fail_to_run", reason = "no kernel" }]

[tool.torchparity.backends.serving]
base = "dynamo-onnx"
opset = 21
"""


@pytest.fixture
def pyproject(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pyproject.toml"


def test_each_target_has_its_own_axes_and_expectations(pyproject):
    pyproject.write_text(GOOD)
    planner = Planner(CheckOptions())
    assert [(case.model, case.dtype, case.backend) for case in planner.cases] == [
        ("ranker", dtype, backend) for dtype in ("float32", "amp_bf16") for backend in ("serving", "inductor")
    ]
    assert [row.case_id for row in planner.experiment().expectations] == [planner.cases[2].case_id]
    assert planner.experiment().settings["backends"]["serving"] == {"base": "dynamo-onnx", "opset": 21}


def test_flags_override_the_config(pyproject):
    pyproject.write_text(GOOD)
    planner = Planner(CheckOptions(targets=["ranker"], backend=["inductor"], dtype=["float16"]))
    assert [case.case_id for case in planner.cases] == ["check/ranker/inductor/accuracy/inference/float16/cpu"]


def test_config_reads_the_same_however_it_was_saved(pyproject):
    pyproject.write_text(GOOD)
    clean = config.read()
    messy = GOOD.replace("dynamic_axes", "Dynamic-Axes").replace("float32", "Float32").replace("\n", "\r\n")
    pyproject.write_bytes(messy.encode("utf-8-sig"))
    assert config.read() == clean


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("dtypes", "dtyps", "targets.ranker: unknown key 'dtyps'. Did you mean 'dtypes'?"),
        ("max =", "maximum =", "dynamic_axes.side: unknown key 'maximum'. Did you mean 'max'?"),
        ("opset = 21", "opset = 'new'", "backends.serving.opset: Input should be a valid integer"),
        ("opset = 21", "mode = 'max-autotune'", "mode does not apply"),
        ("opset = 21", "opsett = 21", "Did you mean 'opset'?"),
        ('backend = "serving"', 'backend = "servin"', "Did you mean 'serving'?"),
        (', reason = "no kernel"', "", "needs its reason"),
        ("targets.ranker", "targets.'a:b'", "a target's name"),
        ("opset = 21", "opset = ", "not valid TOML"),
        ("opset = 21", "[tool.torchparity]\nformat = 2", "upgrade"),
    ],
)
def test_a_mistake_is_named(pyproject, old, new, words):
    pyproject.write_text(GOOD.replace(old, new))
    with pytest.raises(UsageError, match=re.escape(words)):
        config.read()
