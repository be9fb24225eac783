"""Adding the gate's files to a repository, without overwriting any."""

import codecs
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from torchparity.errors import UsageError
from torchparity.files import read_text
from torchparity.runner import machine
from torchparity.starter import source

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
    config = _config_addition(root / "pyproject.toml")  # This may refuse, so it comes before any writing.
    files: dict[str, bytes] = {}
    if not (root / "parity" / "requirements.txt").exists() and not (
        requirement := requirement or source.git_requirement()
    ):
        files[f"parity/{source.WHEEL_NAME}"] = source.wheel()
        requirement = f"./parity/{source.WHEEL_NAME}"
    workflow = _template("workflow.yml").replace("@NOXFILE@", noxfile_name(root))
    workflow = workflow.replace("@SHARDS@", str(list(range(1, shards + 1))))
    texts = {
        "parity/requirements.txt": _requirements(requirement or ""),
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
        with (root / "pyproject.toml").open("ab") as file:
            file.write(config)
    yield "added [tool.torchparity] to pyproject.toml" if config else "kept [tool.torchparity] in pyproject.toml"


def _requirements(torchparity: str) -> str:
    installed = machine.environment(threads=1).packages
    pins = [f"{name}=={installed[name].partition('+')[0]}" for name in _PINNED if name in installed]
    comment = "# What the gate runs with. Add what your models import. A pull request that changes a pin is gated too."
    return "\n".join([comment, torchparity, *pins, ""])


def _config_addition(path: Path) -> bytes:
    """What to append to ``pyproject.toml``, in its line endings; nothing if it has our table."""
    raw, text = (path.read_bytes(), read_text(path)) if path.exists() else (b"", "")
    addition = ("\n" if text.endswith("\n") else "\n\n" if text else "") + _template("config.toml")
    try:
        if "torchparity" in map(str.casefold, tomllib.loads(text).get("tool", {})):
            return b""
        tomllib.loads(text + addition)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"cannot add to {path}, so nothing was written: {error}") from None
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"cannot add to {path}, so nothing was written: save it as UTF-8 first")
    return addition.replace("\n", "\r\n" if b"\r\n" in raw else "\n").encode()
