"""A release of a package in a folder of its own, which a process sees in front of the environment.

pip runs as the user has set it up, so their index, proxy and certificates apply.
"""

import hashlib
import importlib.util
import json
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchparity.common.errors import UsageError, unknown
from torchparity.runner import process

PACKAGES = ("onnxruntime", "onnxscript", "onnx", "transformers", "timm", "torch")
# These are built against one release of the key, so pip has to choose them anew with it.
_COMPANIONS = {"torch": ("torchvision",)}
_WHEELS_ONLY = ("--only-binary", ":all:")  # Building a source release would run its code, perhaps for hours.
_SECONDS = 3600


class Unusable(Exception):
    """A release will not install or import; the message says why."""


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchparity" / "overlays"


def _installed() -> dict[str, str]:
    found = reversed(list(metadata.distributions()))  # The first on the path is the one that is imported.
    return {canonicalize_name(each.name): each.version for each in found if each.name}


def check_package(name: str) -> str:
    """A slip of the finger must not install a stranger's package."""
    valid = [*PACKAGES, *_installed()]
    if canonicalize_name(name) not in valid:
        raise unknown("package", name, valid)
    if importlib.util.find_spec("pip") is None:
        raise UsageError(f"bisect installs releases with pip, which {sys.executable} lacks: `python -m ensurepip`")
    return canonicalize_name(name)


def _run(arguments: Sequence[str], env: dict[str, str] | None = None) -> str:
    """Run this Python, and return what it printed."""
    try:
        done = process.run_python(arguments, env, _SECONDS)
    except TimeoutError as error:
        raise Unusable(str(error)) from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit code {done.returncode}"]
        errors = [line for line in lines if line.startswith("ERROR") and "from versions" not in line]
        raise Unusable((errors or lines)[-1].removeprefix("ERROR: ")[:300])
    return done.stdout


def _pip(*arguments: str) -> str:
    return _run(["-m", "pip", "--disable-pip-version-check", "--no-input", *arguments])


def releases(package: str) -> list[Version]:
    """Those that have a wheel for this Python and platform, oldest first."""
    try:
        listed = re.search(r"^Available versions: (.*)", _pip("index", "versions", *_WHEELS_ONLY, package), re.M)
    except Unusable as error:
        raise UsageError(f"pip cannot list the releases of {package}: {error}") from None
    found = set()
    for text in listed[1].split(",") if listed else ():
        try:
            found.add(Version(text))
        except InvalidVersion:
            continue
    return sorted(found)


@dataclass(frozen=True)
class Overlay:
    folder: Path

    def environment(self) -> dict[str, str]:
        path = [str(self.folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        return os.environ | {"PYTHONPATH": os.pathsep.join(path)}

    def contents(self) -> dict[str, str]:
        found = metadata.distributions(path=[str(self.folder)])
        return {canonicalize_name(each.name): each.version for each in found}

    def check_import(self, package: str) -> None:
        for each in metadata.distributions(name=package, path=[str(self.folder)]):
            tops = {file.parts[0].removesuffix(".py") for file in each.files or () if file.suffix == ".py"}
            tops = {top for top in tops if top.isidentifier()}
            own = tops & {package.replace("-", "_"), package.partition("-")[0]}
            try:
                _run(["-c", "\n".join(f"import {top}" for top in sorted(own or tops))], self.environment())
            except Unusable as error:
                raise Unusable(f"does not import: {error}") from None


def provide(package: str, version: Version, cache: Path) -> Overlay:
    """The release, with whatever it needs in another version than the environment has."""
    installed = _installed()
    # What an overlay must bring depends on what lies beneath it.
    beneath = json.dumps([sys.version, sysconfig.get_platform(), sorted(installed.items())])
    folder = cache.absolute() / f"{package}-{version}-{hashlib.sha256(beneath.encode()).hexdigest()[:10]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            companions = [name for name in _COMPANIONS.get(package, ()) if name in installed]
            try:
                partial.mkdir()
                _install([f"{package}=={version}", *companions], partial)
                partial.rename(folder)
            except Unusable as error:
                raise Unusable(f"does not install: {error}") from None
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    overlay = Overlay(folder)
    overlay.check_import(package)
    return overlay


def _install(requirements: list[str], folder: Path) -> None:
    """With ``--target`` alone pip would fetch every dependency again, torch included. A dry run says which differ."""
    report = folder / "pip-report.json"
    _pip("install", "--dry-run", "--report", str(report), *_WHEELS_ONLY, *requirements)
    wheels = [item["metadata"] for item in json.loads(report.read_bytes())["install"]]
    report.unlink()  # Its addresses may hold an index's password.
    if pins := [f"{wheel['name']}=={wheel['version']}" for wheel in wheels]:
        _pip("install", "--no-deps", "--no-user", "--no-compile", "--target", str(folder), *_WHEELS_ONLY, *pins)
