"""What a repository's own code needs: how the gate installs it, and what git should ignore."""

import json
from pathlib import Path
from typing import Any

from torchparity.common.files import read_text

# Setuptools does not take these for a project's package.
_NOT_PACKAGES = {"parity", "test", "tests", "docs", "examples", "scripts", "tools", "benchmarks", "setup", "conftest"}
_NOT_PACKAGES |= {"noxfile", "noxfile_parity"}


def requirements(root: Path, pyproject: dict[str, Any]) -> list[str]:
    """Lines for ``parity/requirements.txt``. pip reads them from the root of the repository."""
    own = ["-r ../requirements.txt"] if (root / "requirements.txt").is_file() else []
    if _is_package(root, pyproject):
        return ["# This project, with its dependencies", "-e .", *own]
    if dependencies := pyproject.get("project", {}).get("dependencies", []):
        return ["# The dependencies in pyproject.toml, which builds no package", *dependencies, *own]
    return ["# This project's dependencies", *own] if own else []


def _is_package(root: Path, pyproject: dict[str, Any]) -> bool:
    tools = pyproject.get("tool", {})
    if tools.get("uv", {}).get("package") is False or tools.get("poetry", {}).get("package-mode") is False:
        return False
    if _is_discovered(root, pyproject):
        return bool(package_list(root, pyproject))
    return "project" in pyproject or "poetry" in tools or (root / "setup.py").is_file() or "build-system" in pyproject


def _is_discovered(root: Path, pyproject: dict[str, Any]) -> bool:
    """Whether setuptools would guess the package from the folders in the root."""
    is_setuptools = pyproject.get("build-system", {}).get("build-backend", "setuptools").startswith("setuptools")
    is_listed = pyproject.get("tool", {}).get("setuptools", {}).keys() & {"packages", "py-modules", "package-dir"}
    has_own_layout = any((root / name).exists() for name in ("src", "setup.py", "setup.cfg"))
    return "project" in pyproject and is_setuptools and not is_listed and not has_own_layout


def package_list(root: Path, pyproject: dict[str, Any]) -> str:
    """A table that names the project's package. Setuptools would otherwise take ``parity/`` for a second, and fail."""
    if not _is_discovered(root, pyproject):
        return ""
    comment = "# Named here, since setuptools would otherwise take parity/ and reports/ for packages too.\n"
    packages = sorted({path.parent.name for path in root.glob("*/__init__.py")} - _NOT_PACKAGES)
    modules = sorted({path.stem for path in root.glob("*.py")} - _NOT_PACKAGES)
    if len(packages) == 1:
        return (
            f"\n{comment}[tool.setuptools.packages.find]\ninclude = {json.dumps([packages[0], packages[0] + '.*'])}\n"
        )
    if not packages and len(modules) == 1 and "setuptools" not in pyproject.get("tool", {}):
        return f"\n{comment}[tool.setuptools]\npy-modules = {json.dumps(modules)}\n"
    return ""


def ignore_lines(root: Path, pyproject: dict[str, Any]) -> list[str]:
    """What ``.gitignore`` lacks."""
    path = root / ".gitignore"
    present = {line.strip().strip("/") for line in read_text(path).splitlines()} if path.exists() else set()
    wanted = ["/reports/", ".nox/", "__pycache__/", *["*.egg-info/"] * _is_package(root, pyproject)]
    wanted += ["!parity/*.whl"] * any(line.endswith(".whl") for line in present)
    return [line for line in wanted if line.strip("/") not in present]
