"""Runs the tests and the quick bench in a new environment that has other releases than the pinned ones.

The first argument is `oldest` for the least that pyproject.toml allows, `newest` for no pins, or a release of torch,
as in `torch==2.15.*`. The others go to pytest. Its Python is the one that runs this script.
"""

import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from wheel_check import ROOT, run


def floors() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    (included,) = (Requirement(line).extras for line in extras["dev"] if line.startswith("torchparity["))
    groups = [project["dependencies"], *(extras[name] for name in ["dev", *sorted(included)])]
    requirements = [Requirement(line) for group in groups for line in group]
    return [f"{each.name}=={end.version}" for each in requirements for end in each.specifier if end.operator == ">="]


def beside_torch() -> list[str]:
    """The pins, less those that depend on the release of torch."""
    pins = (ROOT / "ci" / "requirements.txt").read_text(encoding="utf-8").splitlines()
    return [pin for pin in pins if not pin.startswith(("#", "torch", "triton", "nvidia-", "cuda-"))]


def main() -> None:
    choice = sys.argv[1]
    wanted = {"oldest": floors(), "newest": []}.get(choice, [choice, *beside_torch()])
    with tempfile.TemporaryDirectory() as folder:
        python = str(Path(folder, "bin", "python"))
        run([sys.executable, "-m", "venv", folder], ROOT)
        run([python, "-m", "pip", "install", "--quiet", "--editable", ".[dev]", *wanted], ROOT)
        run([python, "-m", "torchparity", "bench", "--quick", "--out", f"{folder}/quick_bench"], ROOT)
        run([python, "-m", "pytest", "-n", "auto", "--dist", "loadscope", *sys.argv[2:]], ROOT)


if __name__ == "__main__":
    main()
