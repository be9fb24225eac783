"""Runs the tests in a new environment that has the oldest release of each package that pyproject.toml allows.

Its Python is the one that runs this script. Arguments go to pytest.
"""

import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from wheel_check import ROOT, run


def floors() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    requirements = [Requirement(line) for group in groups for line in group]
    return [f"{each.name}=={end.version}" for each in requirements for end in each.specifier if end.operator == ">="]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        python = str(Path(folder, "bin", "python"))
        run([sys.executable, "-m", "venv", folder], ROOT)
        run([python, "-m", "pip", "install", "--quiet", "--editable", ".[dev]", *floors()], ROOT)
        run([python, "-m", "pytest", "-n", "auto", "--dist", "loadscope", *sys.argv[1:]], ROOT)


if __name__ == "__main__":
    main()
