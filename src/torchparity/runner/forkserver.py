"""A process that pays for the imports once, then forks a worker on each request.

``multiprocessing`` has one too, but its workers outlive a parent that is killed outright. This one
watches its line to the parent, and when that closes it kills every descendant and clears their files.
"""

import gc
import json
import os
import pkgutil
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from torchparity.common.errors import TorchParityError, UsageError, describe
from torchparity.runner import channel, process
from torchparity.runner.child import Child

_START = "import sys; sys.path.append(sys.argv[1]); from torchparity.runner.forkserver import serve; serve()"
_MOST_TASKS = 100  # of one process, which bounds what its caches can grow to


class ForkServer:
    """The parent's handle on the server."""

    def __init__(self, preload: Sequence[str], within: Path | None = None) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="torchparity-", dir=within))
        self.exits: dict[int, int] = {}  # exit codes by process id
        self.idle: list[Child] = []  # They have finished a task, and wait for another.
        self._leaving: set[int] = set()
        self.connection, theirs = Pipe()
        self._ready = False
        self._log = self.scratch / "server.log"
        with theirs, self._log.open("wb") as log:
            self._process = self._start(theirs, log.fileno(), preload)

    def _start(self, theirs: Connection, log: int, preload: Sequence[str]) -> psutil.Process:
        package_home = str(Path(__file__).parents[2])
        return psutil.Popen(
            [sys.executable, "-P", "-c", _START, package_home, str(theirs.fileno()), self.scratch, *preload],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            # With the second, asking whether CUDA is there does not start it, which would spoil it for workers.
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
        )

    def wait_until_ready(self) -> None:
        while not self._ready:
            self.receive()

    def spawn(self) -> Child:
        self.wait_until_ready()
        ours, theirs = Pipe()
        read_end, write_end = os.pipe()
        with suppress(OSError), _as_socket(self.connection) as line:  # A dead server is reported by `receive`.
            socket.send_fds(line, [b"!"], [theirs.fileno(), write_end])
        theirs.close()
        os.close(write_end)
        while "started" not in (message := self.receive()):
            pass
        self.exits.pop(message["started"], None)  # An earlier process may have had this id.
        os.set_blocking(read_end, False)
        return Child(message["started"], ours, read_end)

    def keep(self, child: Child) -> None:
        """Hold on to a process that has finished its task."""
        if child.calls < _MOST_TASKS:
            self.idle.append(child)
        else:
            self.dismiss(child)

    def dismiss(self, child: Child) -> None:
        """Let a process that has finished its task end by itself, so that it can save its coverage."""
        child.close()
        if self.exits.pop(child.pid, None) is None:
            self._leaving.add(child.pid)

    def receive(self) -> dict[str, Any]:
        try:
            message: dict[str, Any] = json.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            last_words = "\n".join(self._log.read_text(errors="replace").splitlines()[-5:])
            how = process.describe_exit(self._process.wait() or 0)
            raise TorchParityError(f"the process that starts workers {how}\n{last_words}".strip()) from None
        if "refusal" in message:
            raise UsageError(message["refusal"])
        if message.get("exited") in self._leaving:
            self._leaving.remove(message["exited"])
        elif "exited" in message:
            self.exits[message["exited"]] = message["code"]
        self._ready = True
        return message

    def close(self) -> None:
        while self.idle:
            self.dismiss(self.idle.pop())
        with suppress(TorchParityError):
            while self._leaving and self.connection.poll(10):
                self.receive()
        self.connection.close()
        try:
            self._process.wait(timeout=10 if self._ready else 0)
        except psutil.TimeoutExpired:
            process.kill_tree(self._process.pid)
            self._process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)


class CopyOfThisProcess(ForkServer):
    """A server whose children start from this process as it is now. ``Channel.inherited`` is what cannot be sent.

    Once a process has run a backward pass, or has a pool of threads, torch may refuse to run or hang in any process
    that it forks. So a worker makes this copy first.
    """

    def __init__(self, within: Path, inherited: object = None) -> None:
        self._inherited = inherited
        super().__init__((), within)

    def _start(self, theirs: Connection, log: int, preload: Sequence[str]) -> psutil.Process:
        def body() -> None:
            self.connection.close()
            _serve(theirs, self.scratch, preload, self._inherited)

        return psutil.Process(process.fork(body, log))


def _as_socket(connection: Connection) -> socket.socket:
    """For passing descriptors. From Python 3.14 ``send_handle`` waits for a reply, and would take a report for it."""
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def serve() -> None:
    _, _, descriptor, scratch, *preload = sys.argv
    del sys.argv[1:]  # A user's model file may parse arguments when it is imported.
    _serve(Connection(int(descriptor)), Path(scratch), preload)


def _serve(parent: Connection, scratch: Path, preload: Sequence[str], inherited: object = None) -> None:
    os.set_inheritable(parent.fileno(), False)
    process.adopt_orphans()
    for number in process.INTERRUPTS:  # A batch system signals every process at once. The parent decides what follows.
        signal.signal(number, lambda *_: None)
    alarm, bell = socket.socketpair()  # They stay open to the end: a signal that finds them closed can hang Python.
    try:
        if refusal := _preload(preload):
            parent.send_bytes(json.dumps({"refusal": refusal}).encode())
        else:
            _fork_on_request(parent, alarm, bell, inherited)
    except (EOFError, ConnectionError):
        pass
    finally:
        while children := psutil.Process().children():
            for child in children:
                process.kill_tree(child.pid)
                with suppress(ChildProcessError):
                    os.waitpid(child.pid, 0)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # Unloading torch in the usual way takes a second.


def _preload(names: Sequence[str]) -> str | None:
    gc.disable()  # Collecting during imports finds nothing, at a fifth of their time.
    for name in names:
        try:
            loaded = pkgutil.resolve_name(name if ":" in name else f"{name}:")
            if ":" in name:
                _keep_torch_to_one_thread()
                loaded()
        except Exception as error:
            return f"cannot import {name.partition(':')[0]} in {sys.executable}: {describe(error)}"
    gc.freeze()  # Workers then never copy these pages just to mark them.
    gc.enable()
    return None


def _keep_torch_to_one_thread() -> None:
    """A pool of threads does not survive a fork, and a worker would wait for it for ever."""
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


def _fork_on_request(parent: Connection, alarm: socket.socket, bell: socket.socket, inherited: object) -> None:
    bell.setblocking(False)
    signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    workers = set()

    def send(**message: int) -> None:
        parent.send_bytes(json.dumps(message).encode())

    def work(line: int) -> None:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, *process.INTERRUPTS):
            signal.signal(number, signal.SIG_DFL)
        for the_servers in (parent, alarm, bell):
            the_servers.close()
        channel.serve(Connection(line), inherited)

    send(ready=1)
    while True:
        ready = wait([parent, alarm])
        if parent in ready:
            with _as_socket(parent) as requests:
                if not (descriptors := socket.recv_fds(requests, 1, 2)[1]):
                    return  # The parent has gone.
            line, output = descriptors
            pid = process.fork(lambda: work(line), output)  # noqa: B023 (called at once)
            os.close(line)
            os.close(output)
            workers.add(pid)
            send(started=pid)
        if alarm in ready:
            alarm.recv(4096)
            with suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] in workers:
                        workers.remove(ended[0])
                        with suppress(ProcessLookupError, PermissionError):
                            os.killpg(ended[0], signal.SIGKILL)  # compilers that it left running
                        send(exited=ended[0], code=os.waitstatus_to_exitcode(ended[1]))
