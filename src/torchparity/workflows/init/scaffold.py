"""Adding the gate's files to a repository, without overwriting any."""

import codecs
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchparity.common.errors import UsageError
from torchparity.common.files import read_text
from torchparity.runner import machine
from torchparity.workflows.init import project, source

_PINNED = ("torch", "torchvision", "onnx", "onnxruntime", "onnxscript", "transformers", "timm")
_NOXFILE, _SPARE_NOXFILE = "noxfile.py", "noxfile_parity.py"


def _template(name: str) -> str:
    return (Path(__file__).with_name("templates") / f"{name}.in").read_text(encoding="utf-8")


def noxfile_name(root: Path) -> str:
    """The sessions get a file of their own where the repository has a noxfile without them."""
    taken = (root / _NOXFILE).exists() and "def parity(" not in read_text(root / _NOXFILE)
    return _SPARE_NOXFILE if taken else _NOXFILE


def write(root: Path, requirement: str | None, shards: int) -> Iterator[str]:
    """Yields a line for each file, saying what became of it."""
    pyproject, config = _config_addition(root / "pyproject.toml")  # This may refuse, so it comes before any writing.
    own, ignored = project.requirements(root, pyproject), project.ignore_lines(root, pyproject)
    package_list = project.package_list(root, pyproject) if config else ""
    files: dict[str, bytes] = {}
    if not (root / "parity" / "requirements.txt").exists() and not (
        requirement := requirement or source.git_requirement()
    ):
        files[f"parity/{source.WHEEL_NAME}"] = source.wheel()
        requirement = f"./parity/{source.WHEEL_NAME}"
    workflow = _template("workflow.yml").replace("@NOXFILE@", noxfile_name(root))
    workflow = workflow.replace("@SHARDS@", str(list(range(1, shards + 1))))
    texts = {
        "parity/requirements.txt": _requirements(requirement or "", own),
        noxfile_name(root): _template("noxfile.py"),
        ".github/workflows/parity.yml": workflow.replace("@PYTHON@", "{}.{}".format(*sys.version_info)),
    }
    if config:
        texts["parity/example.py"] = _template("example.py")
    for name, data in (files | {name: text.encode() for name, text in texts.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            with (root / name).open("xb") as file:
                file.write(data)
            yield f"wrote {name}"
        except FileExistsError:
            yield f"kept {name}, which exists already"
    if config:
        _append(root / "pyproject.toml", config + package_list)
    if package_list:
        yield "named your package under [tool.setuptools] in pyproject.toml, so that parity/ is not taken for one"
    if ignored:
        _append(root / ".gitignore", "".join(f"{line}\n" for line in ignored), gap="")
        yield f"added {', '.join(ignored)} to .gitignore"
    yield "added [tool.torchparity] to pyproject.toml" if config else "kept [tool.torchparity] in pyproject.toml"


def _requirements(torchparity: str, own: list[str]) -> str:
    installed = machine.environment(threads=1).packages
    pins = [f"{name}=={installed[name].partition('+')[0]}" for name in _PINNED if name in installed]
    comment = (
        "# What the gate runs with. A pull request that changes a pin is gated too. Add what else your models import."
    )
    return "\n".join([comment, torchparity, *pins, *own, ""])


def _config_addition(path: Path) -> tuple[dict[str, Any], str]:
    """``pyproject.toml``, and what to append to it: nothing if it has our table."""
    text = read_text(path) if path.exists() else ""
    try:
        if "torchparity" in map(str.casefold, (pyproject := tomllib.loads(text)).get("tool", {})):
            return pyproject, ""
        tomllib.loads(f"{text}\n{_template('config.toml')}")
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"cannot add to {path}, so nothing was written: {error}") from None
    for each in filter(Path.exists, (path, path.with_name(".gitignore"))):
        if each.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UsageError(f"cannot add to {each}, so nothing was written: save it as UTF-8 first")
    return pyproject, _template("config.toml")


def _append(path: Path, text: str, gap: str = "\n") -> None:
    """In the file's own line endings."""
    old = path.read_bytes() if path.exists() else b""
    text = ("" if not old else gap if old.endswith(b"\n") else f"\n{gap}") + text
    with path.open("ab") as file:
        file.write(text.replace("\n", "\r\n" if b"\r\n" in old else "\n").encode())
