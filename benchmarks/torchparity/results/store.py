"""A run's folder: written as results arrive, read back whole."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from pydantic import Field, ValidationError

from torchparity import collector
from torchparity.errors import UsageError
from torchparity.files import safe_name, write_text
from torchparity.results.plan import Environment, Plan
from torchparity.results.record import SCHEMA, Record, Result

RESULTS = "results.jsonl"
PLAN = "plan.json"
ENVIRONMENT = "environment.json"
PROBLEMS = "problems.json"
EXPECTED = "expected-statuses.csv"
EXPORTS = "exports"
PREVIOUS = "previous"
_DERIVED_LIST = ".derived"

R = TypeVar("R", bound=Record)


@dataclass
class Run:
    """Everything that a folder holds."""

    folder: Path
    plan: Plan | None
    environment: Environment | None
    results: list[Result]
    problems: list[str] = field(default_factory=list)  # each fails the run
    warnings: list[str] = field(default_factory=list)

    def sort(self) -> None:
        """Put the results in the order of the plan."""
        order = {case.case_id: index for index, case in enumerate(self.plan.cases if self.plan else [])}
        self.results.sort(key=lambda result: order.get(result.case_id, len(order)))


def log_name(case_id: str) -> str:
    return f"logs/{safe_name(case_id)}.log"


@collector.paused()  # While many records are made, it would only walk them over and over.
def load(folder: Path) -> Run:
    """Read a run. A damaged line costs that line alone."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder of results")
    if not (folder / RESULTS).exists() and not (folder / PLAN).exists():
        raise UsageError(f"{folder} holds no run: it has neither {RESULTS} nor {PLAN}")
    run = Run(folder, _load_json(folder / PLAN, Plan), _load_json(folder / ENVIRONMENT, Environment), [])
    if stored := _load_json(folder / PROBLEMS, _Problems):
        run.problems += stored.problems
    if (folder / RESULTS).exists():
        with (folder / RESULTS).open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    run.results.append(_parse(line, Result, f"{folder / RESULTS}, line {number}"))
                except ValueError as error:
                    what = f"is damaged ({error})" if line.endswith(b"\n") else "is cut short"
                    note = f"{folder / RESULTS}, line {number} {what} and was left out"
                    # With a plan, the lost case is reported as missing. Without one, nothing else would.
                    (run.warnings if run.plan else run.problems).append(note)
    return run


class _Problems(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    problems: list[str]


def _load_json(path: Path, kind: type[R]) -> R | None:
    if not path.exists():
        return None
    try:
        return _parse(path.read_bytes(), kind, str(path))
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def _parse(data: bytes, kind: type[R], where: str) -> R:
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        record = kind.model_validate_json(data)
    except ValidationError as error:
        with suppress(ValueError, AttributeError):
            _refuse_newer(json.loads(data).get("schema"), where)
        first = error.errors()[0]
        raise ValueError(" ".join([*map(str, first["loc"]), first["msg"]])) from None
    _refuse_newer(getattr(record, "schema_version", None), where)
    return record


def _refuse_newer(schema: object, where: str) -> None:
    if isinstance(schema, int) and schema > SCHEMA:
        raise UsageError(f"{where} has schema {schema}, but this torchparity reads up to {SCHEMA}: upgrade it")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Own ``folder``. The system frees the lock when the process ends, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use {folder} as the output folder: {error.strerror}") from None
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"another run is writing to {folder}; wait for it, or choose another --out") from None
    try:
        yield
    finally:
        lock.release()


def has_run(folder: Path) -> bool:
    return (folder / RESULTS).exists() or (folder / PLAN).exists()


def move_aside(folder: Path) -> Path | None:
    """Move an earlier run, and nothing else that lies in ``folder``, to ``previous/<time>``."""
    if not has_run(folder):
        return None
    stamp = time.strftime("%Y%m%d-%H%M%S")
    candidates = (folder / PREVIOUS / (f"{stamp}-{n}" if n else stamp) for n in range(10_000))
    aside = next(path for path in candidates if not path.exists())
    logs = [str(path.relative_to(folder)) for path in folder.glob("logs/*-????????.log")]
    # Results go before the plan: a move that is cut short must not leave results without theirs.
    for name in [*_derived(folder), *logs, _DERIVED_LIST, RESULTS, PROBLEMS, EXPECTED, ENVIRONMENT, PLAN]:
        if (folder / name).exists():
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(folder / name, aside / name)
    return aside


def _derived(folder: Path) -> list[str]:
    path = folder / _DERIVED_LIST
    names = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [name for name in names if name and (folder / name).resolve().is_relative_to(folder.resolve())]


def claim(folder: Path, paths: Iterable[Path]) -> None:
    """Note files or folders made from a run (reports, tables), so that they move aside with it."""
    names = [*_derived(folder), *(str(path.relative_to(folder)) for path in paths)]
    write_text(folder / _DERIVED_LIST, "".join(f"{name}\n" for name in dict.fromkeys(names)))


def save(run: Run) -> None:
    """Write a run whole. For one that is starting or resuming, this also drops any damaged line."""
    if run.environment:
        write_text(run.folder / ENVIRONMENT, run.environment.model_dump_json(indent=2) + "\n")
    if run.plan:
        write_text(run.folder / PLAN, run.plan.model_dump_json() + "\n")
    if run.problems:
        write_text(run.folder / PROBLEMS, _Problems(problems=run.problems).model_dump_json() + "\n")
    write_text(run.folder / RESULTS, (result.model_dump_json() + "\n" for result in run.results))


def append(folder: Path, result: Result) -> None:
    with (folder / RESULTS).open("a", encoding="utf-8") as file:
        file.write(result.model_dump_json() + "\n")
        file.flush()
        os.fsync(file.fileno())
