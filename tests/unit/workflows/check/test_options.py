"""The command that repeats a case."""

import shlex
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from torchparity.cli.commands.explain import one_case
from torchparity.cli.main import app
from torchparity.common.axes import DTYPES, SCENARIOS, SHAPES
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner

CONFIG = """
[tool.torchparity.targets.wide]
target = "timm:resnet18"
backends = ["serving", "inductor"]
dtypes = ["float32", "bfloat16"]
modes = ["inference", "training"]
performance = true

[tool.torchparity.targets.unusual]
target = "torchvision:alexnet"
dtypes = ["amp_bf16"]
modes = ["train"]
dynamic_batch = true

[tool.torchparity.backends.serving]
base = "dynamo-onnx"
tolerance = { relative = 0.01, reason = "int8" }
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text(CONFIG)
    for name in ("-dash.py", "it's here.py"):
        Path(name).write_text("def build(): ...")
    Path("-m.onnx").touch()
    Path("a=b.onnx").touch()
    zipfile.ZipFile("m.pt2", "w").close()


def some(values):
    return st.lists(st.sampled_from(values), max_size=2)


sizes = {"seq_len": st.none() | st.just(9), "batch_size": st.sampled_from([None, 1, 2]), "reduced": st.booleans()}
shapes = {"shapes": some(SHAPES), "dynamic_batch": st.booleans()}
files = {"onnx": some([Path("-m.onnx"), Path("a=b.onnx")]), "pt2": some([Path("m.pt2")])}
models = st.one_of(
    st.fixed_dictionaries({"targets": some(["wide", "unusual", "hf:BertModel"])} | sizes | shapes),
    st.fixed_dictionaries({"targets": st.sampled_from([["-dash.py:build"], ["it's here.py:build"], ["wide"]])} | files),
    st.fixed_dictionaries(
        {"suite": st.just(["torchbench", "timm_models"]), "filter": st.just(["^alex|lcnet"])} | sizes
    ),
    st.fixed_dictionaries({"suite": st.just(["operators"]), "model": st.just(["abs"]), "tier": st.just("nightly")}),
)
axes = st.fixed_dictionaries(
    {
        "backend": some(["serving", "inductor", "export", "-dash.py:build"]),
        "dtype": some(DTYPES),
        "mode": some(["eval", "training"]),
        "scenario": some(SCENARIOS),
        "device": st.sampled_from([[], ["cuda"], ["cuda:1", "cuda:2"]]),
        "seed": st.integers(0, 1),
        "repeat": st.none() | st.just(3),
        "precision": st.none() | st.just("float16"),
        **{name: st.booleans() for name in ("training", "performance", "channels_last", "keep_exports")},
    }
)


@settings(derandomize=True, deadline=None, max_examples=80, database=None, suppress_health_check=list(HealthCheck))
@given(models, axes, st.data())
def test_any_cases_repeat_command_plans_exactly_that_case(models, axes, data):
    planner = Planner(CheckOptions(**models, **axes))
    case = data.draw(st.sampled_from(planner.cases))
    command = shlex.split(shlex.join(planner.experiment().repeat(case)))
    listed = CliRunner().invoke(app, [*command, "--list"], catch_exceptions=False)
    assert listed.stdout == f"{case.case_id}\n", (command, listed.output)
    assert Planner(planner.narrowed(case)).backends == {case.backend: planner.backends[case.backend]}
    if case.scenario == "accuracy" and not planner.cannot_explain(case):
        assert one_case(planner.narrowed(case), "explain")[1] == case


def test_only_the_cases_that_freeze_repeat_with_freezing():
    planner = Planner(CheckOptions(targets=["wide"], freezing=True, dtype=["float32"], scenario=["accuracy"]))
    frozen = [(case.backend, case.mode) for case in planner.cases if "--freezing" in planner.narrowed(case).flags()]
    assert frozen == [("inductor", "inference")]


def test_an_existing_file_changes_no_other_back_ends_inputs(tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"")
    options = CheckOptions(targets=["hf:BertModel"], backend=["dynamo-onnx"], onnx=[tmp_path / "m.onnx"])
    assert [len(job.cases) for job in Planner(options).experiment().jobs] == [1, 1]
