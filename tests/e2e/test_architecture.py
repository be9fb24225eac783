"""The recipes of docs/architecture.md, followed word for word in a copy of the package."""

import json
import re
import shutil

import pytest


@pytest.fixture(scope="module")
def extended(module_cli, repository):
    package = shutil.copytree(repository / "src/torchparity", module_cli.folder / "copy/torchparity")
    page = (repository / "docs/architecture.md").read_text()
    files = re.findall(r"^Write `(\S+)`.*?```python\n(.*?)```", page, re.M | re.S)
    lines = re.findall(r"^Add this line to `(\w+)` in `(\S+)`:\s+```python\n(.*?)```", page, re.M | re.S)
    assert len(files) == len(lines) == 4
    for name, source in files:
        (package / name).write_text(source)
    for table, name, line in lines:
        path = package / name
        path.write_text(path.read_text().replace(f"\n{table} = {{\n", f"\n{table} = {{\n{line}"))
    module_cli.env["PYTHONPATH"] = str(package.parent)
    module_cli.env.pop("COVERAGE_PROCESS_CONFIG", None)  # The copy is not the code under measurement.
    return module_cli


@pytest.mark.parametrize("command", ["check", "bench"])
def test_the_new_suite_passes_on_the_new_back_end(extended, command):
    extended(command, "--suite", "activations", "--backend", "fx", "--out", command, code=0)
    found = [(result["model"], result["backend"], result["status"]) for result in extended.results(command)]
    assert sorted(found) == [("GELU", "fx", "pass"), ("SiLU", "fx", "pass")]


def test_explain_takes_the_new_suite(extended):
    finished = extended("explain", "--suite", "activations", "--model", "GELU", "--backend", "fx", code=0)
    assert "activations/GELU/fx" in finished.stdout


def test_explain_locates_a_fault_of_the_new_back_end(extended, repository):
    target = f"{repository}/tests/faults/len_bakes_batch_size.py:build"
    extended("explain", target, "--backend", "fx", "--dynamic-batch", "--out", "explained", code=1)
    found = json.loads((extended.folder / "explained/explain.json").read_text())
    assert (found["status"], found["stage"]) == ("fail_accuracy", "backend")


USER_CODE = """
import torch

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))

def build():
    return torch.nn.Tanh(), (X,)

class WrongInReverse:
    def prepare(self, request):
        return lambda x: x.tanh() + torch.equal(x, X.flip(-1))

class Transposed:
    def prepare(self, request):
        return lambda x: x.tanh().T.contiguous().T
"""


@pytest.mark.parametrize(
    ("backend", "words"), [("WrongInReverse", "on input 'reversed rows'"), ("Transposed", "out is not contiguous")]
)
def test_the_new_probe_and_the_new_comparison_each_find_a_fault(extended, backend, words):
    (extended.folder / "mine.py").write_text(USER_CODE)
    extended("check", "mine.py:build", "--backend", f"mine.py:{backend}", "--out", backend, code=1)
    (result,) = extended.results(backend)
    assert result["status"] == "fail_accuracy" and words in result["detail"]
