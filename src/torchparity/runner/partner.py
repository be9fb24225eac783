"""Another run on this machine, with which this one takes turns at timing.

A shared machine changes pace from second to second. When two versions of a model are timed round by round in turn,
both see the same pace. Each run has one worker and times its cases in the order of their names. So where they wait at
different cases, the earlier one is a case that the other run will not time.
"""

import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Self

from filelock import FileLock

from torchparity.common.errors import UsageError
from torchparity.results.record import Case

PATIENCE = 120  # seconds, for the other run to start
_TURN, _DONE = "turn", "done"


def order(case: Case) -> str:
    """The cases of one job share all axes but the back end, and the variants that only a compiler has."""
    shared = [part for part in case.qualifiers if not part.startswith(("freezing", "compile_mode"))]
    return "\0".join([case.suite or "", case.model, case.mode, case.dtype, *shared, "", case.backend, case.case_id])


class Partner:
    """Once the other run has ended, however it ended, no method waits."""

    def __init__(self, line: socket.socket, is_first: bool) -> None:
        line.setblocking(True)
        self._line, self._is_first = Connection(line.detach()), is_first
        self._waiting_at: str | None = None  # the case at which the other run waits
        self._is_paired = self._has_turns_left = False
        self.check_interrupt: Callable[[], None] = lambda: None
        self.name = secrets.token_hex(8) if is_first else ""  # the same in both runs
        if is_first:
            self._send(self.name)
        else:
            self.name = self._receive() or ""

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """The first run to arrive waits for the second. None if no other comes."""
        folder.mkdir(parents=True, exist_ok=True)
        address = folder / "socket"
        with socket.socket(socket.AF_UNIX) as line:
            with FileLock(folder / "lock"):
                with suppress(OSError):
                    line.connect(str(address))
                    address.unlink()
                    return cls(line, is_first=False)
                try:
                    address.unlink(missing_ok=True) if address.is_socket() else None
                    line.bind(str(address))
                except OSError as error:
                    raise UsageError(f"--take-turns cannot use {folder}: {error}; name a short, empty folder") from None
                line.listen(1)
            line.settimeout(PATIENCE)
            with suppress(TimeoutError):
                return cls(line.accept()[0], is_first=True)
        return None

    def _send(self, message: str) -> None:
        with suppress(OSError):
            self._line.send_bytes(message.encode(errors="backslashreplace"))

    def _receive(self) -> str | None:
        with suppress(EOFError, OSError):
            while not wait([self._line], 0.2):
                self.check_interrupt()
            return self._line.recv_bytes().decode()
        return None

    def begin(self, case: Case) -> bool:
        """Wait until the other run is idle. Returns whether it times the same case, in turns with this run."""
        self._send(ours := order(case).encode(errors="backslashreplace").decode())
        theirs = self._waiting_at or self._receive()
        while theirs is not None and theirs < ours:
            theirs = self._receive()
        self._is_paired = self._has_turns_left = theirs == ours
        self._waiting_at = None if self._is_paired else theirs
        if self._is_paired and not self._is_first:
            self._wait_for_turn()
        return self._is_paired

    def _wait_for_turn(self) -> None:
        self._has_turns_left = self._receive() == _TURN

    def give_way(self) -> None:
        """Let the other run time one round."""
        if self._has_turns_left:
            self._send(_TURN)
            self._wait_for_turn()

    def end(self) -> None:
        """Stay idle until the other run has finished timing the case too."""
        if self._is_paired:
            self._send(_DONE)
            while self._has_turns_left:
                self._wait_for_turn()
        self._is_paired = False

    def close(self) -> None:
        self._line.close()
