"""The worker's side: its task, and its line to the process that supervises it."""

import gc
import json
import os
import pkgutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from torchparity.common.collector import YOUNG_OBJECTS
from torchparity.common.errors import UsageError
from torchparity.hardware import health
from torchparity.results import provenance
from torchparity.results.record import Case, Record, Result, Stage
from torchparity.runner.process import flush_output


class Task(Record):
    entry: str
    cases: list[Case]
    settings: dict[str, Any]
    out: Path
    scratch: Path  # removed when the worker ends
    threads: int  # for timed work, which has the machine to itself
    shared_threads: int  # for work beside other workers
    memory: int  # bytes that were free when the run began
    accelerator: str | None = None
    rank: int = 0  # among the processes that run the task together
    keeps_process: bool = False  # The worker then waits for another task.
    after_crash: bool = False  # These cases have killed a worker.

    @property
    def device(self) -> str:
        return self.accelerator or self.cases[0].device


class Channel:
    """What a worker tells the scheduler, so that its death can be put down to a case and a stage."""

    def __init__(self, connection: Connection | None, inherited: Any = None) -> None:
        """Without a connection it says nothing and never waits, as on every rank but the first."""
        self._connection, self.inherited = connection, inherited
        self._waited, self._cpu_used = 0.0, _cpu_seconds()
        self._sources: dict[str, str] = {}
        self._inputs = (0, 0)

    def working_on(self, cases: Iterable[Case]) -> None:
        """These cases get what is printed from now on, and share the result if the worker dies."""
        self._inputs = (0, 0)
        self._ask(working_on=[case.case_id for case in cases])

    def stage(self, stage: Stage, context: str = "") -> None:
        """Enter a stage. This waits while another worker is timing, or wants to."""
        self._ask(stage=stage, context=context, inputs=self._inputs)

    def count_inputs(self, number: int, known: int) -> None:
        """Which input the next stages are about, and how many there are before the search adds its own."""
        self._inputs = (number, known)

    def note(self, *values: object) -> None:
        """Leave something with the supervisor, which still has it if this process dies."""
        self._ask(note=values)

    def deliver(self, result: Result) -> None:
        used = _cpu_seconds()
        result = result.model_copy(update={"cpu_seconds": round(used - self._cpu_used, 3)})
        self._cpu_used, self._inputs = used, (0, 0)
        self._ask(result=result.model_dump_json())

    @contextmanager
    def exclusive(self) -> Iterator[str]:
        """Have the machine alone: every other worker waits between two of its stages.

        Where another run times the same case in turns with this one, it gives the name that the two share.
        """
        turns = self._ask(exclusive=True)
        try:
            yield turns
        finally:
            self._ask(exclusive=False)

    def give_way(self) -> None:
        """Between two rounds of timing, let that other run have its turn."""
        self._ask(give_way=True)

    def clock(self) -> float:
        """Seconds on a clock that stands still while this worker waits for others."""
        return time.perf_counter() - self._waited

    def _ask(self, **message: Any) -> str:
        if self._connection is None:
            return ""
        if lost := health.why_lost():  # As after any crash, the other cases then go to a new worker.
            print(lost, flush=True)
            os._exit(1)
        if (sources := provenance.recorded()) != self._sources:  # Sent early, so that a crash has them too.
            message["sources"] = self._sources = sources
        flush_output()
        start = time.perf_counter()
        self._connection.send(message)
        reply: str = self._connection.recv()
        self._waited += time.perf_counter() - start
        return reply


def _cpu_seconds() -> float:
    """Of this process and its compilers."""
    return sum(os.times()[:4])


def serve(connection: Connection, inherited: object) -> None:
    """The whole life of a child."""
    while True:
        try:
            function, arguments, is_last = connection.recv()
        except EOFError:
            return
        returned = function(Channel(connection, inherited), *arguments)
        if is_last:
            return
        flush_output()
        connection.send({"returned": returned})


def run_task(channel: Channel, task: Task) -> None:
    entry = pkgutil.resolve_name(task.entry)
    provenance.start()
    if task.keeps_process:
        gc.set_threshold(YOUNG_OBJECTS)
    entry(task, channel)


def answer(channel: Channel, task: Task) -> str:
    """What a task's entry returns, or why it refuses. It is JSON, so that the main process need not import torch."""
    entry = pkgutil.resolve_name(task.entry)
    provenance.start()
    try:
        return json.dumps({"facts": entry(task)})
    except UsageError as error:
        return json.dumps({"refusal": str(error), "model": error.model})
