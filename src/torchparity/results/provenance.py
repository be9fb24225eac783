"""What a worker really ran: the user's modules, the files that those read, and the model that they built.

Each result stores the hashes. `--resume` and `merge` compare them, so that no result outlives what it was about.
"""

import functools
import hashlib
import os
import site
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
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
        self.modules, self.preloaded = set(sys.modules), set(sys.modules)
        self.watching = False  # Some code of the user's has run.
        self.opened: set[str] | None = None  # by the user's code that is running now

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
                    self.add_package(_package_of(file))

    def add_package(self, name: str) -> None:
        if name not in self.preloaded and PACKAGE + name not in self.sources:
            self.sources[PACKAGE + name] = _package_digest(name)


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
    _watch_opening()
    outer, opened = recorder.opened, set[str]()
    recorder.watching, recorder.opened = True, opened
    try:
        yield
    finally:
        recorder.opened = outer
        for file in sorted(opened):
            recorder.add_file(file)
        recorder.add_new_modules()


@functools.cache
def _watch_opening() -> None:
    """An audit hook stays for the life of the process, so outside the user's code it must return at once."""
    sys.addaudithook(_note_opening)
    if torch := sys.modules.get("torch"):
        _watch_mapping(torch.UntypedStorage)


def _watch_mapping(storage: Any) -> None:
    """safetensors opens its file in native code, which raises no audit event, and then has torch map it."""
    from_file = storage.from_file

    def noting(filename: str, *args: Any, **kwargs: Any) -> Any:
        _note_opening("open", (filename, "r", 0))
        return from_file(filename, *args, **kwargs)

    storage.from_file = staticmethod(noting)


def _note_opening(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or _recorder is None or _recorder.opened is None:
        return
    file, mode, _ = arguments
    if isinstance(file, int) or mode is None or set(mode) & set("wax+"):  # `os.open`, as of a folder, has no mode.
        return
    path = Path(os.fsdecode(file)).absolute()
    # Compiled modules differ from one checkout to the next. Their source is recorded with the module.
    if path.suffix != ".pyc" and len(_recorder.opened) < _MOST_FILES and is_users(str(path)):
        _recorder.opened.add(str(path))


def _package_of(file: str) -> str:
    """The installed package that holds a file. Its module's name may be an alias, or that of a vendored copy."""
    place = max((place for place in _installed() if file.startswith(place)), key=len)
    return Path(file).relative_to(place).parts[0].partition(".")[0]


def _package_digest(name: str) -> str:
    """Of all its Python files, since which of them are imported differs from case to case."""
    spec = PathFinder.find_spec(name)
    if spec is None:
        return ""
    files = [path for folder in spec.submodule_search_locations or () for path in Path(folder).rglob("*.py")]
    if not files and spec.origin:
        files = [Path(spec.origin)]
    total = hashlib.sha256()
    for path in sorted(files):
        total.update(path.read_bytes())
    return total.hexdigest()[:16]


def current(name: str) -> str | None:
    """The hash that a source has now. None for a model, which only a worker can build."""
    if name.startswith(PACKAGE):
        return _package_digest(name.removeprefix(PACKAGE))
    return None if name.startswith(MODEL) else digest(Path(name))
