"""A run's folder: written as results arrive, read back whole."""

import functools
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from torchparity.common import collector
from torchparity.common.errors import UsageError
from torchparity.common.files import write_text
from torchparity.results import folders
from torchparity.results.folders import ENVIRONMENT, OUTDATED, PLAN, PROBLEMS, RESULTS
from torchparity.results.plan import Environment, Plan
from torchparity.results.record import SCHEMA, Case, Record, Result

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
    outdated: str = ""  # why a later run into the folder did not start

    def sort(self) -> None:
        """Put the results in the order of the plan."""
        cases = [*self.plan.cases, *self.plan.found] if self.plan else []
        order = {case.case_id: index for index, case in enumerate(cases)}
        self.results.sort(key=lambda result: order.get(result.case_id, len(order)))


@collector.paused()  # While many records are made, it would only walk them over and over.
def load(folder: Path) -> Run:
    """Read a run. A damaged line costs that line alone."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder of results")
    if not (folder / RESULTS).exists() and not (folder / PLAN).exists():
        raise UsageError(f"{folder} holds no run: it has neither {RESULTS} nor {PLAN}")
    run = Run(folder, _load_plan(folder / PLAN), _load_json(folder / ENVIRONMENT, Environment), [])
    if stored := _load_json(folder / PROBLEMS, _Problems):
        run.problems += stored.problems
    if stored := _load_json(folder / OUTDATED, _Problems):
        why = "; ".join(stored.problems)
        run.outdated = f"{folder} is out of date, because a later run into it did not start ({why})"
    if (path := folder / RESULTS).exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.isspace():
                    continue
                try:
                    run.results.append(_parse(line, Result, f"{path}, line {number}"))
                except ValueError as error:
                    what = f"is damaged ({error})" if line.endswith(b"\n") else "is cut short"
                    note = f"{path}, line {number} {what} and was left out"
                    # With a plan, the lost case is reported as missing. Without one, nothing else would.
                    (run.warnings if run.plan else run.problems).append(note)
    return run


class _Problems(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    problems: list[str]


def _load_plan(path: Path) -> Plan | None:
    """Every shard lists all cases of the plan, so that list is parsed only once."""
    with suppress(OSError, ValueError):  # The usual way then says what is wrong.
        data = path.read_bytes()
        start, end = data.index(b'"cases":[') + len(b'"cases":'), data.index(b'],"settings":') + 1
        plan = _parse(data[:start] + b"[]" + data[end:], Plan, str(path))
        return plan.model_copy(update={"cases": _parse_cases(data[start:end])})
    return _load_json(path, Plan)


@functools.lru_cache(maxsize=1)
def _parse_cases(data: bytes) -> list[Case]:
    return TypeAdapter(list[Case]).validate_json(data)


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


def mark_outdated(folder: Path, why: str) -> None:
    """A later run into this folder did not start, so its results no longer speak for the code."""
    folders.claim(folder, [OUTDATED])
    write_text(folder / OUTDATED, _Problems(problems=[why]).model_dump_json() + "\n")


def save(run: Run) -> None:
    """Write a run whole. For one that is starting or resuming, this also drops any damaged line."""
    folders.claim(run.folder, [RESULTS, ENVIRONMENT, PLAN, *([PROBLEMS] if run.problems else [])])
    if run.environment:
        write_text(run.folder / ENVIRONMENT, run.environment.model_dump_json(indent=2) + "\n")
    if run.plan:
        write_text(run.folder / PLAN, run.plan.model_dump_json() + "\n")
    if run.problems:
        write_text(run.folder / PROBLEMS, _Problems(problems=run.problems).model_dump_json() + "\n")
    write_text(run.folder / RESULTS, (result.model_dump_json() + "\n" for result in run.results))
    if OUTDATED in folders.owned(run.folder):
        (run.folder / OUTDATED).unlink(missing_ok=True)


def append(folder: Path, result: Result) -> None:
    with (folder / RESULTS).open("a", encoding="utf-8") as file:
        file.write(result.model_dump_json() + "\n")
        file.flush()
        os.fsync(file.fileno())
