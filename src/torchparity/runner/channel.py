"""The worker's side: its task, and its line to the scheduler."""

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

from torchparity.common.errors import UsageError
from torchparity.results import provenance
from torchparity.results.record import Case, Record, Result, Stage
from torchparity.runner.process import flush_output

_YOUNG_OBJECTS = 50_000  # At Python's usual 700, collecting takes a tenth of a small export.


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
    is_preflight: bool = False
    keeps_process: bool = False  # The worker then waits for another task.

    @property
    def device(self) -> str:
        return self.accelerator or self.cases[0].device


class Channel:
    """What a worker tells the scheduler, so that its death can be put down to a case and a stage."""

    def __init__(self, connection: Connection | None) -> None:
        """Without a connection it says nothing and never waits, as on every rank but the first."""
        self._connection = connection
        self._waited, self._cpu_used = 0.0, _cpu_seconds()
        self._sources: dict[str, str] = {}

    def working_on(self, cases: Iterable[Case]) -> None:
        """These cases get what is printed from now on, and share the result if the worker dies."""
        self._ask(working_on=[case.case_id for case in cases])

    def stage(self, stage: Stage, context: str = "") -> None:
        """Enter a stage. This waits while another worker is timing, or wants to."""
        self._ask(stage=stage, context=context)

    def deliver(self, result: Result) -> None:
        used = _cpu_seconds()
        result = result.model_copy(update={"cpu_seconds": round(used - self._cpu_used, 3)})
        self._cpu_used = used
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
        if (sources := provenance.recorded()) != self._sources:  # Sent early, so that a crash has them too.
            message["sources"] = self._sources = sources
        flush_output()
        start = time.perf_counter()
        self._connection.send_bytes(json.dumps(message).encode())
        reply = self._connection.recv_bytes().decode()
        self._waited += time.perf_counter() - start
        return reply


def _cpu_seconds() -> float:
    """Of this process and its compilers."""
    return sum(os.times()[:4])


def serve(connection: Connection) -> None:
    """The whole life of a worker."""
    while True:
        try:
            task = Task.model_validate_json(connection.recv_bytes())
        except EOFError:
            return
        entry = pkgutil.resolve_name(task.entry)
        provenance.start()
        if task.keeps_process:
            gc.set_threshold(_YOUNG_OBJECTS)
        if task.is_preflight:
            try:
                reply = {"facts": entry(task)}
            except UsageError as error:
                reply = {"refusal": str(error), "model": error.model}
        else:
            entry(task, Channel(connection))
            reply = {"finished": True}
        if task.is_preflight or task.keeps_process:
            flush_output()
            connection.send_bytes(json.dumps(reply).encode())
        if not task.keeps_process:
            return
