"""The forms of a TARGET, and of a ``module:object`` reference, checked without running any of it."""

import ast
import importlib
import importlib.machinery
import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchparity.common.errors import UsageError, nearest, unknown
from torchparity.common.files import digest
from torchparity.results import provenance

# Each library, with the modules to import before workers are forked.
LIBRARIES = {
    "hf": ["torchparity.models.transformers.huggingface", "transformers.modeling_utils"],
    "timm": ["timm"],
    "torchvision": ["torchvision"],
}
_FORMS = "file.py:function, package.module:function, timm:NAME, torchvision:NAME, hf:NAME or kernelbench:FILE"
KERNELBENCH = ("Model", "get_inputs", "get_init_inputs")  # what such a file defines


@dataclass(frozen=True)
class Name:
    """``library:member``, ``file.py:member`` or ``module:member``."""

    home: str
    member: str
    is_kernelbench: bool = False

    @property
    def library(self) -> str | None:
        return self.home if self.home in LIBRARIES else None

    @property
    def is_file(self) -> bool:
        return self.is_kernelbench or self.home.endswith(".py") or "/" in self.home

    def source(self) -> Path | None:
        """The user's file or folder that this name stands for."""
        if self.library:
            folder = Path(self.member).expanduser()
            return folder if self.library == "hf" and folder.is_dir() else None
        return Path(self.home).expanduser() if self.is_file else _module_file(self.home)


def split(text: str) -> Name:
    library, _, member = text.partition(":")
    if library == "kernelbench":
        return Name(member, KERNELBENCH[0], is_kernelbench=True)
    if library in LIBRARIES:
        return Name(library, member)
    home, _, member = text.rpartition(":")
    return Name(home, member)


def check(text: str, kind: str = "target") -> Name:
    """Refuse a name whose file, module or member is not there."""
    name = split(text)
    if not name.home or not name.member:
        hint = f" Did you mean '{text.rstrip(':')}:build'?" if text.rstrip(":").endswith(".py") else ""
        raise UsageError(f"{text!r} is not a {kind}; the forms are {_FORMS}.{hint}")
    if name.library:
        return name
    source = name.source()
    if name.is_file and not (source and source.is_file()):
        siblings = [str(path) for path in Path(name.home).parent.glob("*.py")]
        raise unknown("file", name.home, siblings if nearest(name.home, siblings) else [])
    if source is None:
        raise _no_module(name.home)
    defined = _defined_names(source)
    missing = [each for each in KERNELBENCH if name.is_kernelbench and defined is not None and each not in defined]
    if missing:
        raise UsageError(f"{name.home} is no KernelBench problem: it does not define {' or '.join(missing)}")
    if defined is not None and name.member.partition(".")[0] not in defined:
        raise unknown("function" if kind == "target" else "object", name.member, defined, name.home)
    return name


def _no_module(dotted: str) -> UsageError:
    files = ((root, path) for root in _roots() for pattern in ("*.py", "*/*.py") for path in root.glob(pattern))
    modules = [".".join(path.relative_to(root).with_suffix("").parts) for root, path in files]
    if nearest(dotted, known := [*LIBRARIES, *modules]):
        return unknown("module or library", dotted, known)
    return UsageError(
        f"unknown module or library {dotted!r}: it is not in this folder or in src/, and is not installed. Run "
        f"torchparity in the root of your project, or install the package. The forms of a name are {_FORMS}"
    )


def sources(texts: list[str]) -> dict[str, str]:
    """Hashes of the user's files behind these names."""
    names = [split(text) for text in texts if ":" in text]
    return {name.member if name.library else name.home: digest(path) for name in names if (path := name.source())}


def _roots() -> list[Path]:
    """Where a repository keeps its packages. They are found there without being installed."""
    return [Path.cwd(), *filter(Path.is_dir, [Path.cwd() / "src"])]


def _module_file(dotted: str) -> Path | None:
    """Where a module lives. Unlike ``importlib.util.find_spec``, this imports no parent package."""
    first, *rest = dotted.split(".")
    if not all(part.isidentifier() for part in (first, *rest)):
        return None
    spec = importlib.machinery.PathFinder.find_spec(first, [*map(str, _roots()), *sys.path])
    spec = spec or importlib.util.find_spec(first)
    for part in rest:
        places = list(spec.submodule_search_locations or []) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(part, places)
    return Path(spec.origin) if spec and spec.origin else None


def _defined_names(path: Path) -> list[str] | None:
    """The names that a file may bind, functions first; None when only running it can tell."""
    try:
        text = path.read_bytes()
        nodes = list(ast.walk(ast.parse(text)))
    except (OSError, SyntaxError, ValueError):
        return None
    if re.search(rb"import \*|globals\(\)|__getattr__|setattr\(|exec\(", text):
        return None
    names = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names += [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return names + [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]


def resolve(name: Name) -> Any:
    """Import a user's object. Its file finds its neighbours, as it would when run as a script."""
    for place in (*reversed(_roots()), *([Path(name.home).expanduser().resolve().parent] if name.is_file else [])):
        if str(place) not in sys.path:
            sys.path.insert(0, str(place))
    with provenance.users_code():
        value = _import_file(Path(name.home).expanduser()) if name.is_file else importlib.import_module(name.home)
    for part in name.member.split("."):
        if not hasattr(value, part):
            raise unknown("object", part, dir(value), name.home)
        value = getattr(value, part)
    return value


def _import_file(path: Path) -> Any:
    path = path.resolve()
    module_name = re.sub(r"\W", "_", path.stem)
    while (taken := sys.modules.get(module_name)) is not None:
        if getattr(taken, "__file__", None) == str(path):
            return taken
        module_name += "_"
    # Compiled from source each time: a cached .pyc can miss an edit made within the same second.
    module = sys.modules[module_name] = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(module_name, None, origin=str(path))
    )
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[module_name]
        raise
    return module
