"""What a worker really ran: the user's modules, the files that those read, and the model that they built.

Each result stores the hashes. `--resume` and `merge` compare them, so that no result outlives what it was about.
"""

import builtins
import functools
import hashlib
import importlib.util
import io
import os
import site
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchparity.common.files import digest, near

# A source is the path of a file, or a name after one of these.
MODEL, PACKAGE = "the model of ", "the package "
# Beyond these, files count only through the model that is built from them.
_MOST_FILES, _LARGEST_FILE = 200, 2**30
_EDITED = "edited during the run"


@functools.cache
def _installed() -> tuple[str, ...]:
    places = [*site.getsitepackages(), site.getusersitepackages(), *map(sysconfig.get_path, ("purelib", "platlib"))]
    return tuple(f"{Path(place).absolute()}/" for place in places)


@functools.cache
def _not_the_users() -> tuple[str, ...]:
    caches = [os.environ.get(name) for name in ("HF_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")]
    places = [sysconfig.get_path("stdlib"), Path(__file__).parents[1], Path("~/.cache"), Path("~/.triton"), *caches]
    system = ["/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", f"{tempfile.gettempdir()}/torchinductor_"]
    return (*(f"{Path(place).expanduser().absolute()}/" for place in places if place), *system, *_installed())


def is_users(file: str) -> bool:
    return not str(Path(file).absolute()).startswith(_not_the_users())


class _Recorder:
    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        self.started = time.time()
        self.modules = set(sys.modules)
        self.watching = False  # Some code of the user's has run.

    def add_file(self, file: str) -> None:
        path = Path(file).absolute()
        if not is_users(file) or near(path) in self.sources or not path.is_file():
            return
        if (facts := path.stat()).st_mtime < self.started or facts.st_mtime > time.time():
            if facts.st_size <= _LARGEST_FILE:
                self.sources[near(path)] = digest(path)  # Relative, since shards may run in other checkouts.
        elif path.suffix == ".py" and not path.is_relative_to(tempfile.gettempdir()):  # Others were made by the run.
            self.sources[near(path)] = _EDITED

    def add_new_modules(self) -> None:
        for name in sorted(sys.modules.keys() - self.modules):
            self.modules.add(name)
            if isinstance(file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"), str):
                self.add_file(file)
                if "." not in name and file.startswith(_installed()):
                    self.sources[PACKAGE + name] = _package_digest(Path(file))


_recorder: _Recorder | None = None


def start() -> None:
    """At the start of a worker. In any other process, this module records nothing."""
    global _recorder
    _recorder = _Recorder()


def is_recording() -> bool:
    return _recorder is not None


def note(name: str, value: str) -> None:
    if _recorder:
        _recorder.sources[name] = value


def recorded() -> dict[str, str]:
    if _recorder and _recorder.watching:
        _recorder.add_new_modules()
    return dict(_recorder.sources) if _recorder else {}


@contextmanager
def users_code() -> Iterator[None]:
    """Record the files that are opened for reading meanwhile, and the modules that are imported at any time."""
    if (recorder := _recorder) is None:
        yield
        return
    # An audit hook would see more, but it cannot be removed, and would slow down whatever is timed later.
    real, opened = io.open, dict[str, None]()

    @functools.wraps(real)
    def watched(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and not set(mode) & set("wax+") and len(opened) < _MOST_FILES:
            path = str(Path(os.fsdecode(file)).absolute())
            opened.update({path: None} if is_users(path) else {})
        return real(file, mode, *args, **kwargs)

    recorder.watching, builtins.open, io.open = True, watched, watched
    try:
        yield
    finally:
        builtins.open = io.open = real
        for file in opened:
            recorder.add_file(file)
        recorder.add_new_modules()


def _package_digest(file: Path) -> str:
    """Of all its Python files, since which of them are imported differs from case to case."""
    total = hashlib.sha256()
    for path in sorted(file.parent.rglob("*.py")) if file.name == "__init__.py" else [file]:
        total.update(path.read_bytes())
    return total.hexdigest()[:16]


def current(name: str) -> str | None:
    """The hash that a source has now. None for a model, which only a worker can build."""
    if name.startswith(PACKAGE):
        spec = importlib.util.find_spec(name.removeprefix(PACKAGE))
        return _package_digest(Path(spec.origin)) if spec and spec.origin else ""
    return None if name.startswith(MODEL) else digest(Path(name))
