"""Choosing the points of a sweep, and the flags that are refused before anything runs."""

import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from torchparity.cli.main import app
from torchparity.common.errors import UsageError
from torchparity.workflows.check.config import Config
from torchparity.workflows.sweep import grid, plan
from torchparity.workflows.sweep.grid import Point
from torchparity.workflows.sweep.options import SweepOptions

TWO_POINTS = [Point("alexnet", "inference", 1), Point("opt-1.3b", "training", 32)]


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, encoding="utf-8"):
    Path("grid.csv").write_bytes(text.encode(encoding))
    return Path("grid.csv")


def listed(*arguments):
    return CliRunner().invoke(app, ["sweep", "--list", *arguments], catch_exceptions=False).stdout.splitlines()


def test_the_default_grid_has_440_points():
    points = grid.select(None, [], [], [])
    assert len(set(points)) == len(points) == 440
    assert {point.mode for point in points if point.model.startswith("opt-")} == {"training"}
    assert sorted({point.batch_size for point in points}) == [1, *(2**n for n in range(5, 14))]


def test_flags_replace_axes_of_the_default_grid():
    assert len(grid.select(None, [], ["eval"], [])) == 180
    assert grid.select(None, ["opt-125m"], [], [3, 3]) == [Point("opt-125m", "training", 3)]
    assert grid.select(None, ["OPT-125m"], ["Eval"], [3]) == [Point("opt-125m", "inference", 3)]
    assert len(grid.select(None, ["swin", "timm:lcnet_050"], [], [1])) == 4


@pytest.mark.parametrize(
    "text",
    [
        "alexnet,eval,1\nopt-1.3b,train,32",
        '# a "comment\nmodel,mode,batch_size\n"alexnet,eval,1"\n\n"opt-1.3b","train","32"\n',
        '"model,mode,batch_size"\n"alexnet,eval,1"  # small, quick\n"opt-1.3b,train,32" # big\n',
        "alexnet, eval, 1  # small, quick\n'opt-1.3b,train,32'\n",
        "\ufeffModel;Mode;Batch size\r\nAlexNet;EVAL;1,0;;\r\n;;\r\nopt-1.3b;training;32\r\n",
        "Sweep for March, all models\n\nmodel;mode;batch_size\nalexnet;eval;1\nopt-1.3b;train;32\n",
        "batch,note,model,mode\n1,,alexnet,inference\n32.0,big,opt-1.3b,train\n1,again,alexnet,eval\n",
    ],
)
def test_a_grid_reads_as_people_write_it(text):
    assert grid.read(saved(text)) == TWO_POINTS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("alexnet,eval", "expected model,mode,batch_size"),
        ("alexnet,eval,1,000", "expected model,mode,batch_size"),
        ("alexnet,,1", "expected model,mode,batch_size"),
        ("alexnt,eval,1", "Did you mean 'alexnet'"),
        ("alexnet,evil,1", "unknown mode 'evil'"),
        ("missing.py:build,eval,1", "unknown file"),
        *((f"alexnet,eval,{size}", "whole number") for size in ("0", "-1", "1.5", "1.000", "x", "9" * 5000)),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_line_is_refused_with_its_number(line, message):
    with pytest.raises(UsageError, match=rf"grid\.csv, line 4: .*{message}"):
        grid.read(saved(f"# comment\nalexnet,eval,1\n\n{line}\nalexnet,eval,2\n"))


def test_an_empty_or_huge_grid_is_refused():
    with pytest.raises(UsageError, match="has no points"):
        grid.read(saved("model,mode,batch_size\n# nothing\n"))
    with pytest.raises(UsageError, match="the limit is 10,000"):
        grid.read(saved("alexnet,eval,1\n" * 10_002))
    with pytest.raises(UsageError, match="2 MiB"):
        grid.read(saved("alexnet,eval,1\n" * 200_000))


def test_flags_filter_a_file():
    file = saved("alexnet,eval,1\nopt-1.3b,train,32\nalexnet,train,32\n")
    assert grid.select(file, ["alexnet"], ["eval"], []) == TWO_POINTS[:1]
    assert len(grid.select(file, [], [], [32])) == 2
    with pytest.raises(UsageError, match="--batch-size 7 matches no selected point"):
        grid.select(file, [], [], [32, 7])


@pytest.mark.parametrize(
    "arguments",
    [
        *(["--memory-budget", size] for size in ("8", "0GB", "-1GB", "lots", "nan", "1e99GB", "8GB or so")),
        *(["--time-budget", seconds] for seconds in ("0", "nan", "inf")),
        ["--optimizer", "lion"],
        ["--backend", "missing.py:Mine"],
    ],
)
def test_bad_flags_are_refused(arguments):
    with pytest.raises(UsageError):
        listed(*arguments)


def test_sizes_have_units():
    assert [plan.parse_size(text) for text in ("2 kB", "2KiB", "2g", "5B", "4096", "1Gi", "1e9")] == [
        2000,
        2048,
        2**31,
        5,
        4096,
        2**30,
        10**9,
    ]


def test_ids_cover_only_the_axes_that_apply():
    ids = listed("--model", "alexnet", "--model", "bert", "-b", "2", "--seq-len", "16", "--optimizer", "Adam")
    assert [case_id.partition("batch=2")[2] for case_id in ids] == [
        "",
        "/optimizer=adam",
        "/seq_len=16",
        "/optimizer=adam/seq_len=16",
    ]


def test_shards_divide_the_grid():
    shards = [listed("--shard", f"{index}/3") for index in (1, 2, 3)]
    assert sorted(case_id for shard in shards for case_id in shard) == sorted(listed())
    assert min(map(len, shards)) > 100


def test_the_repeat_command_selects_its_case_alone():
    axes = {"backend": ["inductor"], "dtype": ["bfloat16"], "optimizer": "adam", "seq_len": 8, "seed": 3}
    options = SweepOptions(memory_budget="100B", time_budget=2, predict_only=True, **axes)
    experiment = plan.experiment(TWO_POINTS, options, Config())
    for case in experiment.cases:
        assert listed(*experiment.repeat(case)[1:]) == [case.case_id], shlex.join(experiment.repeat(case))


def test_a_name_from_the_config_is_a_model():
    Path("pyproject.toml").write_text('[tool.torchparity.targets.mine]\ntarget = "timm:lcnet_050"\n')
    assert listed("--model", "mine", "--mode", "eval", "-b", "1")[0].startswith("sweep/mine/eager/")


def test_the_repositorys_grid_is_sound(repository):
    assert len(grid.read(repository / "ci" / "sweep-grid.csv")) >= 20
