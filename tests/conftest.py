"""Fixtures for every test folder."""

import gc
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from torchparity.cli.main import main
from torchparity.common import collector


@dataclass
class Finished:
    code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


class Cli:
    """The real command, in a process of its own, in an empty folder."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {key: value for key, value in os.environ.items() if not key.startswith("GITHUB_")}
        self.env["OMP_WAIT_POLICY"] = "PASSIVE"  # Threads that spin would take the cores from the tests beside this.

    def start(self, *arguments, program=("-m", "torchparity"), env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [sys.executable, *map(str, (*program, *arguments))]
        return subprocess.Popen(command, cwd=self.folder, env=self.env | (env or {}), text=True, **options)

    def __call__(self, *arguments, code=None, **options):
        process = self.start(*arguments, **options)
        try:
            stdout, stderr = process.communicate(timeout=900)
        finally:
            process.kill()
        finished = Finished(process.returncode, stdout, stderr)
        assert "Traceback" not in finished.output, finished.output
        assert code is None or finished.code == code, finished.output
        return finished

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def results(self, out):
        return [json.loads(line) for line in (self.folder / out / "results.jsonl").read_text().splitlines()]


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports as a leak whatever is not collected at the end.


@pytest.fixture(scope="module", autouse=True)
def _quick_garbage_collection():
    """A full collection takes half a second once torch's compilers are imported, unless it leaves them out."""
    gc.collect()
    gc.freeze()
    with collector.seldom():
        yield


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def cli_here(tmp_path, monkeypatch, capsys):
    """The command in this process, for many short runs that end before the first case."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("GITHUB_")]:
        monkeypatch.delenv(name)

    def run(*arguments, code):
        monkeypatch.setattr(sys, "argv", ["torchparity", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        finished = Finished(ended.value.code or 0, *capsys.readouterr())
        assert "Traceback" not in finished.output and finished.code == code, finished.output
        return finished

    return run


@pytest.fixture(scope="module")
def module_cli(tmp_path_factory):
    """For a run that several tests look at: each start of torch costs seconds."""
    return Cli(tmp_path_factory.mktemp("cli"))


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]
