"""What a worker records of its sources. Each step has a new process, as a run and its resumption have."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

START = """
import json, site, sys
site.getsitepackages = lambda: [sys.argv[1]]
sys.path += [sys.argv[1]]
from torchparity.results import provenance
"""
RECORD = """
provenance.start()
with provenance.users_code():
    import model
open("later.txt").close()
print(json.dumps(provenance.recorded()))
"""
COMPARE = "print(json.dumps([name for name, known in {}.items() if provenance.current(name) != known]))"
OUTER = """
import os, sys
from outer import _inner
sys.modules["_alias"] = _inner
sys.path.append(os.path.join(os.path.dirname(__file__), "_vendor"))
import vendored
"""


@pytest.fixture
def run(tmp_path):
    files = {
        "site/outer/__init__.py": OUTER,
        "site/outer/_inner.py": "",
        "site/outer/_vendor/vendored.py": "",
        "site/single.py": "",
        "model.py": "import outer, single\nopen('read.txt').close()\nopen('written.txt', 'a').close()",
        **dict.fromkeys(["read.txt", "written.txt", "later.txt"], ""),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    subprocess.run([sys.executable, "-m", "compileall", "-q", "model.py"], cwd=tmp_path, check=True)

    def run(code):
        command = [sys.executable, "-c", START + code, tmp_path / "site"]
        return json.loads(subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout)

    return run


def test_it_records_what_the_users_code_reads_and_imports(run):
    assert set(run(RECORD)) == {"model.py", "read.txt", "the package outer", "the package single"}


def test_a_module_under_another_name_counts_as_the_package_that_holds_it(run, tmp_path):
    compare = COMPARE.format(run(RECORD))
    assert run(compare) == []
    (tmp_path / "site/outer/_vendor/vendored.py").write_text("EDITED = True")
    assert run(compare) == ["the package outer"]


def test_it_records_the_weights_that_safetensors_reads(run, tmp_path):
    save_file({"weight": torch.ones(3)}, tmp_path / "weights.safetensors")
    (tmp_path / "model.py").write_text("import safetensors.torch\nsafetensors.torch.load_file('weights.safetensors')")
    assert "weights.safetensors" in run("import torch" + RECORD)
