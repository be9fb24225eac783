"""Calling a function in a child process that may crash or hang, and waiting for it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from torchparity.results.record import Stage
from torchparity.runner import process
from torchparity.runner.child import Child
from torchparity.runner.forkserver import ForkServer

_MOST_CALLS = 400  # Compilers keep what they have built, so a process grows.
_TICK_SECONDS = 0.2


@dataclass
class Isolated:
    """Calls share one child, until it dies or is ended."""

    server: ForkServer
    timeout: float = float("inf")  # for each call
    on_stage: Callable[[Stage, str], None] = lambda stage, context: None
    on_note: Callable[..., None] = lambda *values: None  # gets what the child gives to `Channel.note`
    on_output: Callable[[bytes], object] = lambda printed: None
    last_output: bytes = b""  # of the last child that died
    _child: Child | None = None

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """What ``function(channel, *arguments)`` returns. Raises ``CaseFailed`` if the child dies or takes too long."""
        if self._child and self._child.calls >= _MOST_CALLS:
            self.end_child()
        child = self._child = self._child or self.server.spawn()
        child.call(function, *arguments)
        deadline = time.monotonic() + self.timeout
        while child.pid not in self.server.exits:
            if time.monotonic() > deadline and not child.killed_for:
                child.time_out(self.timeout)
            if self.server.connection in wait([self.server.connection, *child.sources], _TICK_SECONDS):
                self.server.receive()
            message = child.read_message()
            self.on_output(child.read_output())
            if "returned" in message and not child.killed_for:
                return message["returned"]
            if "stage" in message:
                self.on_stage(child.stage, child.context)
            if "note" in message:
                self.on_note(*message["note"])
            if message:
                child.send("")
        self._child, self.last_output = None, child.last_output
        child.close()
        raise child.death(self.server.exits.pop(child.pid))

    def end_child(self) -> None:
        """The next call gets a new process."""
        if self._child:
            process.kill_tree(self._child.pid)
            self.server.dismiss(self._child)
            self._child = None

    def close(self) -> None:
        self.end_child()
        self.server.close()
