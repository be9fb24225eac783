"""Running jobs in isolated workers, so that every case ends with exactly one result."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from multiprocessing.connection import wait
from typing import Any

from torchparity.results.record import Activity, Result, Status
from torchparity.runner import machine, process
from torchparity.runner.channel import Task
from torchparity.runner.child import Child
from torchparity.runner.forkserver import ForkServer
from torchparity.runner.jobs import Job
from torchparity.runner.partner import Partner, order
from torchparity.runner.worker import State, Worker

_TIMING_TICKS = 25
_TICK_SECONDS = 0.2
_MEMORY_RESERVE = 200 * 2**20
_ALL_MEMORY = 2**62


@dataclass
class Scheduler:
    server: ForkServer
    template: Task  # each worker gets a copy with its own cases, folder and accelerator
    _: KW_ONLY
    timeout: float
    on_result: Callable[[Result], None]
    is_known: Callable[[Result], bool] = lambda result: False  # The expectations have this very failure.
    slots: int = 1
    partner: Partner | None = None  # There is then one slot.
    accelerators: Sequence[str] = ()
    on_activity: Callable[[list[Activity]], None] = lambda current: None
    check_interrupt: Callable[[], None] = lambda: None

    def run(self, jobs: Sequence[Job]) -> None:
        if self.partner:
            self.partner.check_interrupt = self.check_interrupt
            ordered = [replace(job, cases=tuple(sorted(job.cases, key=order))) for job in jobs]
            self._queue = sorted(ordered, key=lambda job: order(job.cases[0]))
        else:
            self._queue = sorted(jobs, key=lambda job: -job.cost)
        self._workers: list[Worker] = []
        self._numbers, self._memory_checked, self._activity_shown = itertools.count(), 0.0, 0.0
        try:
            while self._queue or self._workers:
                self.check_interrupt()
                self._start_what_fits()
                self._listen()
                self._enforce_limits()
                self._show_activity()
                self._grant()
            self.check_interrupt()
        finally:
            for worker in self._workers:
                process.kill_tree(worker.child.pid)
                worker.child.close()
                worker.remove_files()

    def _start_what_fits(self) -> None:
        while len(self._workers) < self.slots and not self._machine_wanted():
            room = self.template.memory - sum(worker.job.memory for worker in self._workers)
            job = next((job for job in self._queue if not self._workers or job.memory <= room), None)
            if job is None:
                return
            self._queue.remove(job)
            taken = {worker.task.accelerator for worker in self._workers}
            own = {
                "cases": list(job.cases),
                "keeps_process": job.is_small and not job.after_crash,
                "after_crash": job.after_crash,
                "scratch": self.server.scratch / f"worker-{next(self._numbers)}",
                "accelerator": next((each for each in self.accelerators if each not in taken), None),
            }
            self._workers.append(Worker(self.server, job, self.template.model_copy(update=own)))
            for worker in self._workers:
                worker.had_company |= len(self._workers) > 1

    def _show_activity(self) -> None:
        """At most once a tick. While a case is timed, once in many, since drawing takes a core from it."""
        pause = _TIMING_TICKS * _TICK_SECONDS if any(worker.timing for worker in self._workers) else _TICK_SECONDS
        if time.monotonic() - self._activity_shown >= pause:
            self._activity_shown = time.monotonic()
            busy = (worker for worker in self._workers if worker.pending)
            self.on_activity([worker.activity() for worker in busy])

    def _machine_wanted(self) -> bool:
        return any(worker.timing or worker.state is State.WANTS_MACHINE for worker in self._workers)

    def _listen(self) -> None:
        sources: list[Any] = [source for worker in self._workers for source in worker.child.sources]
        ended = any(worker.child.pid in self.server.exits for worker in self._workers)
        ready = wait([self.server.connection, *sources], 0 if ended else _TICK_SECONDS)
        if self.server.connection in ready:
            self.server.receive()
        for worker in list(self._workers):
            gone = worker.child.pid in self.server.exits
            if gone or any(source in ready for source in worker.child.sources):
                worker.read_output()
                self._read_message(worker)
            if gone and worker in self._workers:
                self._handle_exit(worker, self.server.exits.pop(worker.child.pid))

    def _read_message(self, worker: Worker) -> None:
        message = worker.child.read_message()
        if not message:
            return
        worker.read_output()  # What it printed before this message belongs to the cases before it.
        worker.hold(State.WANTS_MACHINE if message.get("exclusive") else State.WAITING)
        worker.provenance = message.get("sources", worker.provenance)
        if "returned" in message:
            self._handle_finish(worker)
        if "result" in message:
            result = Result.model_validate_json(message["result"])
            # What an earlier job left in the process may be the cause of a failure, unless it is one of these.
            is_certain = not result.status.is_failure or result.is_unsupported or self.is_known(result)
            if is_certain or not worker.is_in_used_process:
                self.on_result(worker.accept(result))
            else:
                worker.set_aside(result)
        if "working_on" in message:
            worker.active = [case_id for case_id in message["working_on"] if case_id in worker.pending]
        if message.get("exclusive") is False:
            worker.timing = False
            if self.partner:
                self.partner.end()
        if message.get("give_way") and self.partner:
            self.partner.give_way()

    def _grant(self) -> None:
        """Let waiting workers go on, unless one of them is to have the machine alone."""
        chosen = [worker for worker in self._workers if worker.timing]
        if not chosen:
            chosen = [worker for worker in self._workers if worker.state is State.WANTS_MACHINE][:1]
            if chosen and any(worker.state is State.RUNNING for worker in self._workers):
                return
        for worker in chosen or self._workers:
            if worker.state is State.WANTS_MACHINE and self.partner:
                worker.release(self.partner.name if self.partner.begin(worker.blamed()[0]) else "")
            elif worker.state is not State.RUNNING:
                worker.release()

    def _enforce_limits(self) -> None:
        alive = [worker for worker in self._workers if not worker.child.killed_for]
        for worker in alive:
            if worker.case_seconds > self.timeout:
                worker.child.time_out(self.timeout)
        if time.monotonic() - self._memory_checked < _TICK_SECONDS / 2:
            return
        self._memory_checked = time.monotonic()
        if alive and len(alive) == len(self._workers) and machine.free_memory() < _MEMORY_RESERVE:
            largest = max(alive, key=Worker.memory)
            largest.child.kill(Status.OOM, f"memory ran out with the worker at {largest.memory() / 2**30:.1f} GiB")

    def _handle_finish(self, worker: Worker) -> None:
        """A small job has ended, and its process lives on."""
        if worker.pending:
            self._handle_exit(worker, 0, self.server.dismiss)
            return
        self._workers.remove(worker)
        worker.remove_files()
        (self.server.dismiss if worker.child.killed_for else self.server.keep)(worker.child)

    def _handle_exit(self, worker: Worker, code: int, close: Callable[[Child], None] = Child.close) -> None:
        self._workers.remove(worker)
        try:
            if self.partner:
                self.partner.end()
            if not worker.pending:
                return
            if worker.is_in_used_process:
                self._queue.insert(0, replace(worker.job, cases=tuple(worker.pending.values()), is_rerun=True))
                return
            death = worker.child.death(code)
            # Others may have taken the memory, so only a job that ran alone is out of memory.
            again_alone = death.status == Status.OOM and worker.had_company
            if death.status == Status.CRASH and worker.job.may_retry:
                cases = tuple(worker.pending.values())
                self._queue.insert(
                    0, replace(worker.job, cases=cases, is_rerun=True, may_retry=False, after_crash=True)
                )
                return
            for case in [] if again_alone else worker.blamed():
                self.on_result(worker.accept(death.result(case)))
            if worker.pending:
                memory = _ALL_MEMORY if again_alone else worker.job.memory
                self._queue.insert(0, replace(worker.job, cases=tuple(worker.pending.values()), memory=memory))
        finally:
            close(worker.child)
            worker.remove_files()
