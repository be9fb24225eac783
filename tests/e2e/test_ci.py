"""This repository's own CI: the table, the noxfile and the pytest plugins."""

import json
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import job_table
from pytest_shards import pytest_xdist_auto_num_workers, split
from torchparity.runner import machine

NOX = {"program": ["-m", "nox"]}


@pytest.fixture
def checkout(cli, repository):
    shutil.copytree(repository / "ci", cli.folder / "ci", ignore=shutil.ignore_patterns("expected", "__pycache__"))
    for name in ("noxfile.py", "pyproject.toml"):
        shutil.copy(repository / name, cli.folder)
    cli.env = {key: value for key, value in cli.env.items() if not key.startswith("PYTEST_")}
    return cli


def test_sessions_and_matrix_follow_one_edit(checkout):
    table = checkout.folder / "ci/jobs.toml"
    table.write_text(table.read_text().replace("shards = 2", "shards = 3", 1))
    matrix = json.loads(checkout("pull-request", program=["ci/job_table.py"], code=0).stdout)
    listed = json.loads(checkout("-l", "--json", "-t", "pull-request", code=0, **NOX).stdout)
    assert matrix == [session["session"] for session in listed]
    assert matrix[2:] == ["onnx_shard-1", "onnx_shard-2", "onnx_shard-3", *(f"inductor_shard-{n}" for n in range(1, 5))]


def test_a_failing_step_hides_no_later_one(checkout):
    checkout.write(
        "ci/jobs.toml",
        """
        [jobs]
        later = { description = "", run = "-c 'print(6 * 7)'" }
        part = { description = "", shards = 2, run = "-c 'import sys; exit(sys.argv[1:])' {shard}", also = ["later"] }
        """,
    )
    finished = checkout("--no-venv", "-s", "part-2", "--", "-k", "x y", code=1, **NOX)
    assert finished.stdout.splitlines() == ["['2/2', '-k', 'x y']", "42"]


def test_arguments_replace_a_jobs_defaults():
    (command,) = job_table.jobs()["inductor_bench"].commands("inductor_bench", ["--suite", "torchbench"])
    assert command[-3:] == ["--backend=inductor", "--suite", "torchbench"]


def test_selections_are_joined_and_replace_defaults_too():
    run = {"run": "bench --out {out}", "defaults": {"--samples": ["2"]}, "steps": ["-m pytest"]}
    job = job_table.Job("both", "", selections={"few": "--quick", "many": "--samples 9"}, **run)
    few, many = "reports/both/selections/few", "reports/both/selections/many"
    assert job.commands("both", ["-j1"]) == [
        ["bench", "--out", few, "--samples=2", "--quick", "-j1"],
        ["bench", "--out", many, "--samples", "9", "-j1"],
        ["-m", "torchparity", "merge", "--join", few, many, "--out", "reports/both"],
        ["-m", "pytest"],
    ]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(seconds=st.lists(st.none() | st.floats(0.1, 5), max_size=60), shards=st.integers(1, 4), reserve=st.floats(0, 9))
def test_every_test_is_in_one_shard_and_the_last_has_room(seconds, shards, reserve):
    items = [SimpleNamespace(nodeid=f"test{number}") for number in range(len(seconds))]
    durations = {item.nodeid: value for item, value in zip(items, seconds, strict=True) if value}
    groups = split(items, durations, shards, reserve)
    assert sorted(item.nodeid for group in groups for item in group) == sorted(item.nodeid for item in items)
    if len(durations) == len(items):
        loads = [sum(durations[item.nodeid] for item in group) for group in groups]
        loads[-1] += reserve
        assert max(loads) - min(loads) <= max(5, reserve) + 1e-6


@pytest.mark.nightly
def test_a_crash_takes_one_test_and_a_broken_translation_fails(checkout):
    checkout.write(
        "tests/onnx/test_it.py",
        """
        import ctypes, os, torch

        def test_crash(parity):
            ctypes.string_at(0)

        def test_abs(parity):
            if os.environ.get("BREAK"):
                torch.onnx.register_custom_op_symbolic("aten::abs", lambda g, x: g.op("Relu", x), 9)
            parity(torch.abs, torch.randn(9), backend="torchscript-onnx")
        """,
    )
    worker = checkout.folder / "ci/parity_worker.py"
    worker.write_text(worker.read_text() + "\nwarm_up_onnx = dict  # These tests need none of those imports.\n")
    pytest_ = {"program": ["-m", "pytest", "tests/onnx", "--out", "out"]}
    assert "1 passed, 1 xfailed" in checkout("--update-expected", code=0, **pytest_).stdout
    assert "test_crash,crash,load" in (checkout.folder / "ci/expected/onnx.csv").read_text()
    assert "1 failed, 1 xfailed" in checkout(env={"BREAK": "1"}, code=1, **pytest_).stdout
    assert [result["status"] for result in checkout.results("out")] == ["crash", "fail_accuracy"]


def test_running_no_example_is_a_failure(checkout):
    checkout.write("bare.py", "def function():\n    'No example.'")
    assert "no example ran" in checkout(checkout.folder / "bare.py", program=["ci/doctests.py"], code=1).stdout


def test_a_missing_tool_is_a_skip_with_advice_but_never_in_ci(checkout):
    checkout.write("tests/unit/test_it.py", "import pytest\n@pytest.mark.needs('browser')\ndef test_page(): ...")
    pytest_ = {"program": ["-m", "pytest", "tests/unit"]}
    assert "apt-get install chromium" in checkout(env={"PATH": "", "CI": ""}, code=0, **pytest_).stdout
    assert "browser is missing" in checkout(env={"PATH": "", "CI": "true"}, code=1, **pytest_).stdout


@pytest.mark.parametrize(("gigabytes", "workers"), [(2, 1), (6, 2), (16, 4), (64, 4)])
def test_no_more_workers_start_than_fit_in_memory(monkeypatch, gigabytes, workers):
    monkeypatch.delenv("PYTEST_XDIST_AUTO_NUM_WORKERS", raising=False)
    monkeypatch.setattr(machine, "cores", lambda: 4)
    monkeypatch.setattr(machine, "free_memory", lambda: gigabytes * 10**9)
    next(hook := pytest_xdist_auto_num_workers())
    with pytest.raises(StopIteration) as done:
        hook.send(32)
    assert done.value.value == workers
