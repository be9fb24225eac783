"""Which files of an output folder are torchparity's. No other file there is ever overwritten, moved or deleted."""

import json
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from torchparity.common.errors import UsageError
from torchparity.common.files import safe_name, write_text

RESULTS = "results.jsonl"
PLAN = "plan.json"
ENVIRONMENT = "environment.json"
PROBLEMS = "problems.json"
OUTDATED = "outdated.json"
EXPECTED = "expected-statuses.csv"
REPORTS = PAGE, SUMMARY, JUNIT = "report.html", "summary.md", "junit.xml"
# Results come before the plan: a move that is cut short must not leave results without theirs.
RUN_FILES = (RESULTS, PROBLEMS, OUTDATED, EXPECTED, ENVIRONMENT, PLAN)
EXPORTS, INPUTS, LOGS, PREVIOUS = "exports", "inputs", "logs", "previous"
FINDINGS, REPRODUCERS, WORKAROUNDS = "findings", "reproducers", "workarounds"
_LIST, _LOCK = ".derived", ".lock"
# How the files begin that show a folder to be ours where its list is gone. Artifact stores drop hidden files.
_BEGINNINGS = {
    PLAN: rb'{\s*"schema":\s*\d+,\s*"experiment":',
    ENVIRONMENT: rb'{\s*"schema":\s*\d+,\s*"packages":',
    RESULTS: rb'{\s*"case_id":.*"experiment":',
}
_OUR_TABLE = re.compile(rb"dev,name,batch_size,|model,mode,(batch_size,status|largest_swept_batch),")


def log_name(case_id: str) -> str:
    return f"{LOGS}/{safe_name(case_id)}.log"


def exports_name(case_id: str) -> str:
    return f"{EXPORTS}/{safe_name(case_id)}"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Own ``folder``. The system frees the lock when the process ends, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use {folder} as the output folder: {error.strerror}") from None
    if _beginning(folder / _LOCK):  # Taking the lock would empty it.
        raise _collision(folder, [_LOCK])
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"another run is writing to {folder}; wait for it, or choose another --out") from None
    try:
        yield
    finally:
        lock.release()


def _beginning(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4096).removeprefix(b"\xef\xbb\xbf")
    return b""


def _listed(folder: Path) -> list[str]:
    path = folder / _LIST
    names = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
    # Release 0.1.0 listed the whole folder of exports, in which the user may have files too.
    inside = (name for name in names if (folder / name).resolve().is_relative_to(folder.resolve()))
    return [name for name in inside if name not in ("", ".", EXPORTS)]


def has_run(folder: Path) -> bool:
    return any(name in (RESULTS, PLAN) and (folder / name).exists() for name in owned(folder))


def owned(folder: Path) -> list[str]:
    """The files that torchparity has written here, apart from those that are named after a case."""
    listed = _listed(folder)
    if RESULTS in listed or not any(re.match(start, _beginning(folder / n)) for n, start in _BEGINNINGS.items()):
        return listed
    reports = [name for name in REPORTS if b"torchparity" in _beginning(folder / name)]
    tables = [path.name for path in folder.glob("*.csv") if not listed and _OUR_TABLE.match(_beginning(path))]
    return list(dict.fromkeys([*listed, *reports, *tables, *RUN_FILES]))


def _collision(folder: Path, names: list[str]) -> UsageError:
    return UsageError(
        f"{folder} has {', '.join(names)}, which torchparity did not write and would have to replace. "
        "Nothing was changed; choose another --out, or rename what is in the way"
    )


def refuse_collisions(folder: Path, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
    """Before any work: ``names`` are about to be written, and ``inputs`` must stay where they are."""
    ours = owned(folder)
    taken = [name for name in names if name not in ours and ((folder / name).exists() or (folder / name).is_symlink())]
    taken += [name for name in (EXPORTS, INPUTS, LOGS, PREVIOUS) if (folder / name).is_file()]
    if taken:
        raise _collision(folder, list(dict.fromkeys(taken)))
    home = folder.resolve()
    for path in (path for path in inputs if path.resolve().is_relative_to(home)):
        moving = [*ours, *RUN_FILES, *_case_files(folder)]
        if any(path.resolve().is_relative_to(home / name) for name in moving):
            raise UsageError(f"this run would replace {path}, which it also reads; copy it elsewhere, or change --out")


def claim(folder: Path, names: Iterable[str]) -> None:
    """Note that these files are torchparity's, before writing them. They then move aside with their run."""
    refuse_collisions(folder, names := list(names))
    write_text(folder / _LIST, "".join(f"{name}\n" for name in dict.fromkeys([*owned(folder), *names])))


def _case_files(folder: Path) -> list[str]:
    """The logs and exports of the run that is here, as far as its plan and results can still be read."""
    ids: dict[str, None] = {}
    if has_run(folder):
        for name in (PLAN, RESULTS):
            with suppress(OSError):
                found = re.findall(rb'"case_id": *("(?:[^"\\\n]|\\.)*")', (folder / name).read_bytes())
                ids |= dict.fromkeys(json.loads(text.decode(errors="replace"), strict=False) for text in found)
    return [name(case_id) for case_id in ids for name in (log_name, exports_name)]


def move_aside(folder: Path) -> Path | None:
    """Move an earlier run to ``previous/<time>``. Saved inputs stay, since its repeat commands name them."""
    if not has_run(folder):
        return None
    stamp = time.strftime("%Y%m%d-%H%M%S")
    candidates = (folder / PREVIOUS / (f"{stamp}-{n}" if n else stamp) for n in range(10_000))
    aside, ours = next(path for path in candidates if not path.exists()), owned(folder)
    last = [name for name in RUN_FILES if name in ours]
    for name in [*_case_files(folder), *(name for name in ours if name not in last), *last, _LIST]:
        if (folder / name).exists():
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(folder / name, aside / name)
    return aside
