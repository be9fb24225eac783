"""Reads ``jobs.toml``. Run as a script, it prints a tier's sessions as JSON, for a workflow's matrix.

The noxfile loads this file, so it uses the standard library alone.
"""

import difflib
import json
import shlex
import sys
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path

TABLE = Path(__file__).with_name("jobs.toml")
TIERS = ("pull-request", "nightly")
MAX_MATRIX_JOBS = 256
PARTS = "selections"  # the folder, in a session's own, with a run for each of its selections


@dataclass(frozen=True)
class Job:
    name: str
    description: str
    tier: str | None = None
    shards: int | None = None
    run: str = ""
    selections: dict[str, str] = field(default_factory=dict)
    steps: list[str] = field(default_factory=list)
    defaults: dict[str, list[str]] = field(default_factory=dict)
    covered: bool = False
    also: list[str] = field(default_factory=list)
    completes: list[str] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    constraints: str = ""
    seconds: float = 0

    @property
    def sessions(self) -> list[str]:
        return [f"{self.name}-{index}" for index in range(1, self.shards + 1)] if self.shards else [self.name]

    def commands(self, session: str, arguments: list[str], reserve: float = 0) -> list[list[str]]:
        steps = [shlex.split(step) for step in self.steps]
        if not self.run:
            return steps
        shard = f"{self.sessions.index(session) + 1}/{len(self.sessions)}"
        out = f"reports/{session}"

        def command(folder: str, selection: str = "") -> list[str]:
            own = [*shlex.split(selection), *arguments]
            given = {word.partition("=")[0] for word in own}
            defaults = [
                f"{flag}={value}" for flag, values in self.defaults.items() if flag not in given for value in values
            ]
            return [*shlex.split(self.run.format(out=folder, shard=shard, reserve=reserve)), *defaults, *own]

        if not self.selections:
            return [command(out), *steps]
        parts = {f"{out}/{PARTS}/{name}": selection for name, selection in self.selections.items()}
        runs = [command(folder, selection) for folder, selection in parts.items()]
        if "--list" in arguments:
            return runs
        return [*runs, ["-m", "torchparity", "merge", "--join", *parts, "--out", out], *steps]


def _refuse(kind: str, name: str, valid: list[str], where: str) -> SystemExit:
    (nearest,) = difflib.get_close_matches(name, valid, n=1, cutoff=0)
    return SystemExit(f"{TABLE.name}, {where}: unknown {kind} {name!r}. Did you mean {nearest!r}?")


def _table() -> dict[str, dict[str, object]]:
    try:
        return tomllib.loads(TABLE.read_text(encoding="utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        raise SystemExit(f"{TABLE.name}: {error}") from None


def jobs() -> dict[str, Job]:
    keys = [key.name for key in fields(Job)]
    found = {}
    for name, row in _table()["jobs"].items():
        assert isinstance(row, dict)
        for key in row.keys() - keys:
            raise _refuse("key", key, keys, name)
        found[name] = Job(name, **row)
    for job in found.values():
        if job.tier and job.tier not in TIERS:
            raise _refuse("tier", job.tier, list(TIERS), job.name)
        if job.shards is not None and (type(job.shards) is not int or not 1 <= job.shards <= MAX_MATRIX_JOBS):
            raise SystemExit(f"{TABLE.name}, {job.name}: shards is a whole number from 1 to {MAX_MATRIX_JOBS}")
        if job.selections and (job.shards or "{out}" not in job.run):
            raise SystemExit(f"{TABLE.name}, {job.name}: selections need a run with {{out}}, and no shards")
        for other in {*job.also, *job.completes} - found.keys():
            raise _refuse("job", other, list(found), job.name)
    return found


def coverage_floors() -> dict[str, float]:
    return {name: float(str(floor)) for name, floor in _table()["coverage_floors"].items()}


def matrix(tier: str) -> list[str]:
    if tier not in TIERS:
        raise _refuse("tier", tier, list(TIERS), "the command line")
    sessions = [session for job in jobs().values() if job.tier == tier for session in job.sessions]
    if len(sessions) > MAX_MATRIX_JOBS:
        raise SystemExit(f"{len(sessions)} sessions, but a matrix holds at most {MAX_MATRIX_JOBS}")
    return sessions


if __name__ == "__main__":
    print(json.dumps(matrix(sys.argv[1])))
