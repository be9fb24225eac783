"""``torchparity fuzz`` on back ends with planted faults."""

import json

import pytest

from torchparity.workflows.fuzz.programs import generator

# Seed 0 has these combinations among its first programs.
BACKENDS = """
import os
import torch
from torch.overrides import TorchFunctionMode


class Watching(TorchFunctionMode):
    def __init__(self, react):
        super().__init__()
        self.react, self.made_by = react, {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        before = self.made_by.get(id(args[0]), ("",))[0] if args else ""
        result = self.react(before, name, result)
        self.made_by[id(result)] = name, result
        return result


class Backend:
    def __init__(self, react):
        self.react = react

    def prepare(self, request):
        def call(*inputs):
            with Watching(self.react):
                return request.module(*inputs)

        return call


def _faulty(before, name, result):
    if (before, name) == ("masked_fill", "sigmoid"):
        return result * 1.01
    if (before, name) == ("gelu", "index_select"):
        os.abort()
    if name == "cat":
        raise NotImplementedError("no <b>cat</b> here")
    return result


def _refusing(before, name, result):
    raise RuntimeError("out of order")


faulty, right, refusing = Backend(_faulty), Backend(lambda before, name, result: result), Backend(_refusing)
"""
FAULTY = ["fuzz", "--backend", "backends.py:faulty", "--first", "32", "--programs", "32", "--no-explain"]
WRONG, CRASH = "masked_fill-sigmoid", "gelu-index_select-crash"


@pytest.fixture(scope="module")
def found(module_cli):
    module_cli.write("backends.py", BACKENDS)
    finished = module_cli(*FAULTY, "--out", "out", code=1)
    return finished, {result["model"]: result for result in module_cli.results("out")}


def test_each_cause_is_one_shrunk_finding(found):
    _, results = found
    failures = {name: result["status"] for name, result in results.items() if result["status"] != "pass"}
    assert failures == {WRONG: "fail_accuracy", CRASH: "crash"}
    assert [len(results[name]["data"]["lines"]) for name in (WRONG, CRASH)] == [3, 3]
    assert all(results[name]["data"]["is_reproduced"] for name in (WRONG, CRASH))


def test_a_finding_is_a_small_target_that_check_fails(module_cli, found):
    _, results = found
    assert len((module_cli.folder / "out/findings" / f"{WRONG}.py").read_text().splitlines()) < 40
    module_cli(*results[WRONG]["repeat"].split()[1:], "--out", "again", code=1)
    assert [result["status"] for result in module_cli.results("again")] == ["fail_accuracy"]
    assert (
        "This script fails when it is run by itself" in (module_cli.folder / "out/findings" / f"{WRONG}.md").read_text()
    )


def test_a_refused_operator_is_reported_and_avoided(module_cli, found):
    finished, results = found
    parts = [result["data"] for result in results.values() if "generated" in result["data"]]
    assert {name for part in parts for refusal in part["refusals"] for name in refusal["operators"]} == {"cat"}
    assert not any("cat" in part["operators"] for part in parts)
    assert "Refused in some form: cat." in finished.stdout
    assert "<b>cat" not in (module_cli.folder / "out/report.html").read_text()


@pytest.mark.nightly
def test_known_findings_pass_and_shards_merge(module_cli, found):
    module_cli(*FAULTY, "--out", "recorded", "--expected", "known.csv", "--update-expected", code=0)
    for shard in (1, 2):
        module_cli(*FAULTY, "--shard", f"{shard}/2", "--out", f"shard{shard}", "--expected", "known.csv", code=0)
    module_cli("merge", "shard1", "shard2", "--out", "merged", code=0)
    assert sorted(path.stem for path in (module_cli.folder / "merged/findings").glob("*.py")) == sorted([WRONG, CRASH])
    module_cli(*FAULTY, "--shard", "1/2", "--out", "shard1", "--expected", "known.csv", "--resume", code=0)


@pytest.mark.nightly
def test_a_right_back_end_passes_and_one_that_runs_nothing_does_not(module_cli, found):
    module_cli("fuzz", "--backend", "backends.py:right", "--seconds", "1", "--out", "right", code=0)
    assert all(result["data"]["checked"] >= 16 for result in module_cli.results("right"))
    assert not json.loads((module_cli.folder / "right/plan.json").read_text()).get("found")
    finished = module_cli("fuzz", "--backend", "backends.py:refusing", "--programs", "2", "--out", "none", code=1)
    assert "no program could be checked" in finished.output


@pytest.mark.needs("g++")
def test_gradients_are_checked_after_the_generator_has_run_autograd(cli):
    cli("fuzz", "--backend", "inductor", "--first", "176", "--programs", "1", "--out", "out", code=0)
    assert [result["data"]["checked"] for result in cli.results("out")] == [1]


@pytest.mark.nightly
def test_an_exporter_of_ones_own_may_keep_a_python_number(cli):
    cli.write(
        "flat.py",
        "class Backend:\n    def prepare(self, request):\n        return (flat := request.flatten()).restore(flat)\n",
    )
    assert "number" in generator.generate(0, 30).traits
    cli("fuzz", "--backend", "flat.py:Backend", "--first", "30", "--programs", "1", code=0)


@pytest.mark.nightly
def test_a_hang_is_a_finding(cli):
    cli.write("backends.py", BACKENDS.replace("os.abort()", "__import__('time').sleep(60)"))
    cli(
        "fuzz",
        "--backend",
        "backends.py:faulty",
        "--first",
        "38",
        "--no-explain",
        "--programs",
        "1",
        "--timeout",
        "3",
        "--out",
        "out",
        code=1,
    )
    (hang,) = (result for result in cli.results("out") if result["model"] == "gelu-index_select-hang")
    assert hang["status"] == "timeout" and "--timeout 3" in hang["repeat"]


@pytest.mark.nightly
@pytest.mark.needs("g++")
def test_a_finding_on_inductor_names_its_optimization_and_has_a_workaround(cli):
    finished = cli("fuzz", "--backend", "inductor", "--seed", "1", "--first", "7", "--programs", "1", "--out", "out")
    data = {result["model"]: result["data"] for result in cli.results("out")}["alias"]
    assert data["is_reproduced"] and data["optimization"] == "constant_fold_uniform_value"
    assert "Reached in the compiler" in finished.stdout
    assert "**Workaround:**" in (cli.folder / "out/findings/alias.md").read_text()
    workaround = f"out/{data['files']['workaround.py']}"
    cli("check", "out/findings/alias.py:build", "--backend", "inductor", "--workaround", workaround, code=0)


def test_bad_usage(cli):
    assert "not both" in cli("fuzz", "--seconds", "1", "--programs", "1", code=2).stderr
    assert "--seconds" in cli("fuzz", "--seconds", "nan", code=2).stderr
