import subprocess
import sys
import tomllib

import pytest

import system_tools


def test_the_generated_session_checks_the_example(cli):
    cli("init", code=0)
    cli("--no-venv", "-s", "parity", "--", "--backend", "serving", program=["-m", "nox"], code=0)
    results = cli.results("reports/check")
    assert [(r["model"], r["backend"], r["status"]) for r in results] == [("example", "serving", "pass")] * 2
    assert {1, 8, 11} < set(results[0]["accuracy"]["dynamic_axes"]["batch"])


def test_the_wheel_that_it_writes_installs(cli):
    cli("init", code=0)
    requirement = (cli.folder / "parity/requirements.txt").read_text().splitlines()[1]
    cli("install", "--no-deps", "--no-index", "--target", "site", requirement, program=["-m", "pip"], code=0)
    assert (cli.folder / "site/torchparity/models/catalogues/operators.toml").exists()
    assert (cli.folder / "site/bin/torchparity").exists()


def test_it_overwrites_nothing(cli):
    cli.write("noxfile.py", "# ours")
    (cli.folder / "pyproject.toml").write_bytes(b'[project]\r\nname = "ours"')
    cli("init", "--source", "torchparity @ file:///somewhere", code=0)
    before = {path: path.read_bytes() for path in cli.folder.rglob("*") if path.is_file()}
    assert before[cli.folder / "noxfile.py"] == b"# ours"
    assert b"NOXFILE: noxfile_parity.py" in before[cli.folder / ".github/workflows/parity.yml"]
    assert tomllib.loads(before[cli.folder / "pyproject.toml"].decode()).keys() == {"project", "tool"}
    assert "wrote" not in cli("init", code=0).stdout
    assert {path: path.read_bytes() for path in cli.folder.rglob("*") if path.is_file()} == before


@pytest.mark.needs("actionlint")
def test_the_workflows_pass_actionlint_and_zizmor(cli, repository):
    cli("init", code=0)
    workflows = [*repository.glob(".github/workflows/*.yml"), cli.folder / ".github/workflows/parity.yml"]
    for command in (
        [system_tools.find("actionlint")],
        [sys.executable, repository / "ci/tool.py", "zizmor", "--offline"],
    ):
        finished = subprocess.run([*command, *workflows], capture_output=True, text=True, check=False)
        assert finished.returncode == 0, finished.stdout + finished.stderr
