"""A process that the fork server has started, as its supervisor sees it."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from torchparity.results.failure import CaseFailed
from torchparity.results.record import Cause, CauseKind, Stage, Status
from torchparity.runner import machine, process

_FROM_OUTSIDE = [getattr(signal, f"SIG{name}", None) for name in ("KILL", "TERM", "INT", "HUP", "XCPU", "XFSZ")]


class Child:
    def __init__(self, pid: int, connection: Connection, output: int) -> None:
        self.pid, self._connection, self._output = pid, connection, output
        self.sources: list[Any] = [connection, output]  # those still open
        self.calls = 0
        self.killed_for: tuple[Status, str] | None = None

    def call(self, function: Callable[..., object], *arguments: object, is_last: bool = False) -> None:
        """Start ``function(channel, *arguments)``. After its last call the process exits, and returns nothing."""
        self.calls += 1
        self.stage, self.context, self.last_output = Stage.LOAD, "", b""
        self.inputs = (0, 0)
        self._oom_kills = machine.oom_kills()
        self.send((function, arguments, is_last))

    def send(self, message: object) -> None:
        with suppress(OSError):  # A dead child is reported by the server.
            self._connection.send(message)

    def read_message(self) -> dict[str, Any]:
        """Empty if there is none. After any other but ``returned``, the child waits for a reply."""
        try:
            message: dict[str, Any] = self._connection.recv() if self._connection.poll() else {}
        except (EOFError, OSError):
            self._stop_watching(self._connection)
            return {}
        if "stage" in message:
            self.stage, self.context, self.inputs = message["stage"], message["context"], message["inputs"]
        return message

    def read_output(self) -> bytes:
        """What it has printed since this was last asked."""
        printed = b""
        with suppress(BlockingIOError):
            for _ in range(16):  # A child that prints without end must not keep its supervisor here.
                data = os.read(self._output, 2**16)
                if not data:
                    self._stop_watching(self._output)
                    break
                printed += data
        self.last_output = (self.last_output + printed)[-3000:]
        return printed

    def _stop_watching(self, source: object) -> None:
        self.sources = [other for other in self.sources if other is not source]

    def kill(self, status: Status, why: str) -> None:
        self.killed_for = (status, why)
        process.kill_tree(self.pid)

    def time_out(self, seconds: float) -> None:
        with suppress(ProcessLookupError):  # The log then shows where it hung.
            os.kill(self.pid, process.DUMP_STACK)
            time.sleep(0.1)
        self.kill(Status.TIMEOUT, f"no result after {seconds:g} s, during {self.stage}")

    def death(self, code: int) -> CaseFailed:
        """What its end, with this exit code, means for the work that it was doing."""
        if self.killed_for:
            status, why = self.killed_for
            return CaseFailed(status, self.stage, why)
        if code == -signal.SIGKILL and machine.oom_kills() > self._oom_kills:
            return CaseFailed(Status.OOM, self.stage, "the system killed the worker for lack of memory")
        last_lines = self.last_output.decode(errors="replace").strip().splitlines()
        last_words = f": {last_lines[-1][:300]}" if code > 0 and last_lines else ""
        how, context = process.describe_exit(code), f", {self.context}" if self.context else ""
        cause = Cause(kind=CauseKind.MACHINE if -code in _FROM_OUTSIDE else CauseKind.CRASH, message=how)
        return CaseFailed(Status.CRASH, self.stage, f"the worker {how} during {self.stage}{context}{last_words}", cause)

    def close(self) -> None:
        self._connection.close()
        os.close(self._output)
