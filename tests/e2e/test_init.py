import os
import subprocess
import sys
import tomllib
import zipfile

import pytest
import yaml

import system_tools


@pytest.mark.nightly
def test_the_generated_session_checks_the_example(cli):
    cli("init", code=0)
    cli("--no-venv", "-s", "parity", "--", "--backend", "serving", program=["-m", "nox"], code=0)
    results = cli.results("reports/check")
    assert [(r["model"], r["backend"], r["status"]) for r in results] == [("example", "serving", "pass")] * 2
    assert {1, 8, 11} < set(results[0]["accuracy"]["dynamic_axes"]["batch"])


def test_a_project_in_src_is_found_and_installed(cli):
    cli.write("pyproject.toml", '[project]\nname = "shop"\nversion = "1"\ndependencies = ["einops"]')
    cli.write("src/shop/model.py", "def build(): ...")
    (cli.folder / ".gitignore").write_bytes(b"*.whl\r\nreports")
    cli("init", "--source", "torchparity", code=0)
    assert "-e ." in (cli.folder / "parity/requirements.txt").read_text().splitlines()
    ignored = (cli.folder / ".gitignore").read_bytes()
    assert ignored.startswith(b"*.whl\r\nreports\r\n.nox/\r\n") and ignored.endswith(b"!parity/*.whl\r\n")
    assert "check/shop.model:build/inductor" in cli("check", "shop.model:build", "--list", code=0).stdout
    assert "Did you mean 'shop.model'" in cli("check", "shop.modle:build", code=2).stderr
    assert "is not installed" in cli("check", "elsewhere.net:build", code=2).stderr


@pytest.mark.parametrize(("file", "built"), [("shop/__init__.py", "shop/__init__.py"), ("shop.py", "shop.py")])
def test_a_project_in_the_root_still_builds(cli, file, built):
    cli.write("pyproject.toml", '[project]\nname = "shop"\nversion = "1"')
    cli.write(file, "")
    cli("init", "--source", "torchparity", code=0)
    cli(program=["-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"], code=0)
    with zipfile.ZipFile(next(cli.folder.glob("dist/*.whl"))) as wheel:
        assert [name for name in wheel.namelist() if name.endswith(".py")] == [built]


def test_a_project_without_a_package_gets_its_dependencies(cli):
    cli.write("pyproject.toml", '[project]\nname = "shop"\ndependencies = ["einops>=0.8"]')
    cli.write("requirements.txt", "tqdm")
    cli("init", "--source", "torchparity", code=0)
    assert (cli.folder / "parity/requirements.txt").read_text().endswith("einops>=0.8\n-r ../requirements.txt\n")


def test_the_wheel_that_it_writes_installs(cli):
    cli("init", code=0)
    requirement = (cli.folder / "parity/requirements.txt").read_text().splitlines()[1]
    cli("install", "--no-deps", "--no-index", "--target", "site", requirement, program=["-m", "pip"], code=0)
    assert (cli.folder / "site/torchparity/models/suites/catalogues/operators.toml").exists()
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


def test_the_base_is_the_first_parent_of_the_merge_commit(cli):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.run(command, cwd=cli.folder, check=True, capture_output=True, text=True).stdout.strip()

    cli("init", "--source", "torchparity", code=0)
    git("init", "--initial-branch", "main")
    git("commit", "--allow-empty", "-m", "where the pull request was opened")
    git("switch", "-c", "change")
    git("commit", "--allow-empty", "-m", "the change")
    git("switch", "main")
    git("commit", "--allow-empty", "-m", "main moves on")
    base = git("rev-parse", "HEAD")
    git("merge", "--no-ff", "change", "-m", "the merge commit")
    workflow = yaml.safe_load((cli.folder / ".github/workflows/parity.yml").read_text())
    head_checkout, finding, base_checkout = workflow["jobs"]["shard"]["steps"][:3]
    git("clone", "--depth", str(head_checkout["with"]["fetch-depth"]), cli.folder.as_uri(), "head")
    subprocess.run(["bash", "-ec", finding["run"]], cwd=cli.folder, env=os.environ | {"GITHUB_OUTPUT": "o"}, check=True)
    assert (cli.folder / "o").read_text() == f"sha={base}\n"
    assert base_checkout["with"]["ref"] == f"${{{{ steps.{finding['id']}.outputs.sha }}}}"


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
