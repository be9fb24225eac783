"""The scheduler's view of one running worker."""

import errno
import os
import shutil
import time
from contextlib import suppress
from enum import Enum, auto

import psutil

from torchparity.common.errors import TorchParityError
from torchparity.results import folders
from torchparity.results.record import Activity, Case, Result
from torchparity.runner.channel import Task, run_task
from torchparity.runner.forkserver import ForkServer
from torchparity.runner.jobs import Job
from torchparity.runner.logs import CaseLog

_DISK_FULL = [os.strerror(code).encode() for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_DISK_FULL += [b"File size limit exceeded", b"file write failed"]  # as a compiler and torch.save report it


class State(Enum):
    RUNNING = auto()
    WAITING = auto()  # for permission to go on
    WANTS_MACHINE = auto()  # for permission to time


class Worker:
    def __init__(self, server: ForkServer, job: Job, task: Task) -> None:
        self.job, self.task = job, task
        self.pending = {case.case_id: case for case in job.cases}
        self.active = list(self.pending)
        self.provenance: dict[str, str] = {}
        self.state = State.RUNNING
        self.timing = False
        self.had_company = False
        self._logs: dict[str, CaseLog] = {}
        self._found_disk_full = False
        self._spent = 0.0
        task.scratch.mkdir()
        may_share = job.is_small and not job.is_rerun
        self.child = server.idle.pop() if may_share and server.idle else server.spawn()
        self.child.call(run_task, task, is_last=not task.keeps_process)
        self._since = time.monotonic()

    @property
    def case_seconds(self) -> float:
        """Time since the last result, less waiting for other workers."""
        return self._spent + (time.monotonic() - self._since if self.state is State.RUNNING else 0.0)

    def activity(self) -> Activity:
        return Activity(self.blamed()[0], self.child.stage, self.child.context, self.case_seconds, self.child.inputs)

    def hold(self, state: State) -> None:
        self._spent, self.state = self.case_seconds, state

    def release(self, reply: str = "") -> None:
        self.timing |= self.state is State.WANTS_MACHINE
        self._since, self.state = time.monotonic(), State.RUNNING
        self.child.send(reply)

    def read_output(self) -> None:
        before = self.child.last_output[-40:]
        if printed := self.child.read_output():
            self._found_disk_full |= any(words in before + printed for words in _DISK_FULL)
            for case_id in self.active:
                self._log(case_id).write(printed)

    def _log(self, case_id: str) -> CaseLog:
        if case_id not in self._logs:
            self._logs[case_id] = CaseLog(self.task.out / folders.log_name(case_id))
        return self._logs[case_id]

    def accept(self, result: Result) -> Result:
        """Mark a case as done, and complete its result with what only the scheduler knows."""
        if self._found_disk_full and result.status.is_failure:  # Stored, it would count against the back end.
            raise TorchParityError(
                f"a disk ran full, or a file reached its size limit, during {result.case_id}; "
                f"see {self.task.out / folders.log_name(result.case_id)}. "
                f"Exports and compiled code go to {self.task.scratch.parents[1]}, or wherever TMPDIR says. "
                "Results so far are kept: make room, then run again with --resume"
            )
        del self.pending[result.case_id]
        self.active = [case_id for case_id in self.active if case_id != result.case_id]
        self._log(result.case_id).close(f"{result.case_id}: {result.status} at {result.stage}. {result.detail}")
        more = {
            "seconds": round(self.case_seconds, 3),
            "log": folders.log_name(result.case_id),
            "card": self.task.accelerator,
            "sources": self.provenance | result.sources,
        }
        self._spent, self._since = 0.0, time.monotonic()
        self._found_disk_full = False
        return result.model_copy(update=more)

    def memory(self) -> int:
        with suppress(psutil.Error):
            leader = psutil.Process(self.child.pid)
            return sum(member.memory_info().rss for member in [leader, *leader.children(recursive=True)])
        return 0

    def blamed(self) -> list[Case]:
        """The cases that its death ends. There is always one, so that a run cannot loop."""
        return [self.pending[case_id] for case_id in self.active] or list(self.pending.values())[:1]

    @property
    def is_in_used_process(self) -> bool:
        return self.child.calls > 1

    def set_aside(self, result: Result) -> None:
        """Leave a case to be run again, whatever this process made of it."""
        self.active = [case_id for case_id in self.active if case_id != result.case_id]
        self._spent, self._since = 0.0, time.monotonic()

    def remove_files(self) -> None:
        shutil.rmtree(self.task.scratch, ignore_errors=True)
