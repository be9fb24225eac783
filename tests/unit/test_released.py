"""What each release promised: its names still exist, and the files that it stored open whole."""

import json
import runpy
import shlex
import shutil

import pytest
from typer.testing import CliRunner

from record_release import BRANCHING, POOLING, RELEASED, interface
from torchparity import Target, __version__
from torchparity.backends import registry
from torchparity.cli.main import app
from torchparity.common.errors import UsageError
from torchparity.results import expectations_file, folders, gate, store
from torchparity.results.comparing import baseline, compare
from torchparity.workflows.check import config

each_release = pytest.mark.parametrize("release", sorted(RELEASED.iterdir()), ids=lambda path: path.name)
each_run = pytest.mark.parametrize(
    "folder", sorted(path.parent for path in RELEASED.glob("*/*/plan.json")), ids=lambda p: f"{p.parent.name}-{p.name}"
)


def holds(now, stored):
    """Fields may have been added."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


def test_this_version_is_recorded():
    assert (RELEASED / __version__).is_dir(), "run ci/record_release.py"


@each_release
def test_no_name_is_gone(release):
    assert set((release / "interface.txt").read_text().splitlines()) - set(interface()) == set()


@each_run
def test_a_run_opens_whole(folder, tmp_path):
    run = store.load(folder)
    assert run.results and not run.warnings
    run.folder = tmp_path
    store.save(run)
    for stored in folder.glob("*.json*"):
        texts = [path.read_text() for path in (tmp_path / stored.name, stored)]
        now, before = ([*map(json.loads, text.splitlines() if stored.suffix == ".jsonl" else [text])] for text in texts)
        assert holds(now, before), stored.name


@each_run
def test_a_run_keeps_its_verdict_and_can_be_merged_and_compared(folder, tmp_path):
    code = json.loads((folder.parent / "exit-codes.json").read_text())[folder.name]
    copy = shutil.copytree(folder, tmp_path / "run")
    assert CliRunner().invoke(app, ["report", str(copy)], catch_exceptions=False).exit_code == code
    CliRunner().invoke(app, ["merge", str(copy), "--out", str(tmp_path / "merged")], catch_exceptions=False)
    found = compare.compare(store.load(folder), store.load(tmp_path / "merged"))
    assert found.compared == len(store.load(folder).results) and not found.changes


@each_run
def test_the_same_flags_still_name_the_same_case(folder):
    run = store.load(folder)
    found = {case.case_id for case in run.plan.found}  # A finding of `fuzz` is repeated by checking its file.
    for result in (result for result in run.results if result.case_id not in found):
        listed = CliRunner().invoke(app, [*shlex.split(result.repeat)[1:], "--list"], catch_exceptions=False)
        assert result.case_id in listed.stdout.splitlines()


@each_release
def test_expectations_a_baseline_and_config_still_apply(release):
    assert (
        len(gate.judge(store.load(release / "bench"), expectations_file.read(release / "known.csv")).known_failures)
        == 2
    )
    trained = next(result for result in store.load(release / "amp").results if result.backend == "sgd")
    earlier = store.load(release / "amp")
    assert baseline.drift(trained, trained).how is None
    assert baseline.checked_against(earlier, trained, earlier.environment) == trained
    assert config.read(release / "config.toml").backends["serving"].opset == 20


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*/input.safetensors")), ids=lambda path: path.parent.name)
def test_a_saved_input_still_shows_its_fault(check, file):
    target = Target(*runpy.run_path(str(BRANCHING))["build"]())
    outcome = check(target, backend="torchscript-onnx", saved_input=str(file))
    assert outcome.status == "fail_accuracy" and "negated" in outcome.accuracy.failed_input


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*/workaround.py")), ids=lambda path: path.parent.name)
def test_a_workaround_still_works(check, file):
    target = Target(*runpy.run_path(str(POOLING))["build"]())
    outcome = check(target, backend=registry.create("dynamo-onnx", workaround=str(file)))
    assert outcome.status == "pass", outcome.detail


@pytest.mark.parametrize("name", [folders.RESULTS, folders.PLAN, folders.ENVIRONMENT, folders.PROBLEMS])
def test_a_file_of_a_later_release_is_refused(name, tmp_path):
    copy = shutil.copytree(RELEASED / __version__ / "merge", tmp_path / "run")
    (copy / name).write_text((copy / name).read_text().replace('"schema": 1', '"schema":1').replace('ma":1', 'ma":99'))
    with pytest.raises(UsageError, match=r"schema 99.*upgrade"):
        store.load(copy)
