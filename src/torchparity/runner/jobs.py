"""What an experiment hands to the runner, and how its jobs are split into shards."""

import heapq
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchparity.common.errors import UsageError
from torchparity.results.expectations import Expectations
from torchparity.results.record import Case, Result
from torchparity.results.store import Run

MAX_SHARDS = 10_000


@dataclass(frozen=True)
class Job:
    """Cases that share a worker because they share work, such as a model and its reference."""

    cases: tuple[Case, ...]
    cost: float = 1.0  # recorded seconds; must be the same on every machine
    memory: int = 0  # estimated peak bytes of host memory; 0 when unknown
    # A new process would take a large share of its time, so it may run in one that other small jobs have used.
    is_small: bool = False
    is_rerun: bool = False  # It failed in a used process, so it gets a new one.
    # After a crash its cases run once more, with `Task.after_crash`, since the worker can then save more of them.
    may_retry: bool = False
    after_crash: bool = False


@dataclass(frozen=True)
class Experiment:
    """Functions are named as ``module:function``, since only workers may import them."""

    name: str
    jobs: Sequence[Job]
    worker: str  # (Task, Channel) -> None; delivers one result for each of the task's cases
    repeat: Callable[[Case], list[str]]  # the arguments of `torchparity` that run one case
    settings: dict[str, Any] = field(default_factory=dict)  # JSON; the same on every shard
    precheck: Callable[[], None] = lambda: None  # raises UsageError before torch is imported; --list skips it
    preflight: str | None = None  # (Task) -> facts about the machine; raises UsageError before any work
    preload: Sequence[str] = ()  # modules to import, or `module:function` to call, once before forking
    warm_up: Sequence[str] = ()  # the same, for what pays off only if there are more jobs than run at once
    sources: dict[str, str] = field(default_factory=dict)  # hashes of the user's files
    explain: Callable[[Result], list[str] | None] = lambda result: None
    # When all jobs have run, further ones that their results call for.
    follow_up: Callable[[Run, Expectations], list[Job]] | None = None
    expectations: Expectations = field(default_factory=Expectations)
    accelerators: Sequence[str] = ()  # such as cuda:0; each gets one worker at a time
    seed: int = 0

    @property
    def cases(self) -> list[Case]:
        return [case for job in self.jobs for case in job.cases]


@dataclass(frozen=True)
class RunOptions:
    out: Path
    jobs: int | None = None
    threads: int | None = None
    timeout: float = 1800.0
    resume: bool = False
    shard: tuple[int, int] | None = None
    # Keep the folder's results and add the new cases to its plan.
    append: bool = False
    take_turns: Path | None = None  # where to meet another run, with which this one takes turns at timing


def parse_shard(text: str) -> tuple[int, int]:
    """``I/N`` as two numbers.

    Example:
        >>> parse_shard("2/8")
        (2, 8)
    """
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise UsageError(f"--shard takes I/N with 1 <= I <= N <= {MAX_SHARDS}, such as 2/8, not {text!r}")
    return int(match[1]), int(match[2])


def balance(costs: Sequence[float], total: int) -> list[int]:
    """The shard, from 0, of each item: the costliest goes first, each to the lightest shard so far.

    Example:
        >>> balance([5, 4, 3], 2)
        [0, 1, 1]
    """
    loads = [(0.0, 0, shard) for shard in range(total)]
    shards = [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, count, shards[item] = loads[0]
        heapq.heapreplace(loads, (load + costs[item], count + 1, shards[item]))
    return shards


def select(jobs: Sequence[Job], shard: tuple[int, int] | None) -> list[Job]:
    """The jobs of one shard, in plan order. The split does not depend on that order."""
    if shard is None:
        return list(jobs)
    by_name = sorted(jobs, key=lambda job: min(case.case_id for case in job.cases))
    owners = balance([job.cost for job in by_name], shard[1])
    ours = {id(job) for job, owner in zip(by_name, owners, strict=True) if owner == shard[0] - 1}
    return [job for job in jobs if id(job) in ours]
