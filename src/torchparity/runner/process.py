"""Forking a child that cannot outlive its parent, running Python, and ending a whole tree of processes."""

import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Windows lacks two of these, and must get as far as the message that says what to use there.
DUMP_STACK = getattr(signal, "SIGUSR1", signal.SIGTERM)
INTERRUPTS = (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def fork(body: Callable[[], object], output: int | None = None) -> int:
    """Run ``body`` in a new process group, with no standard input, printing to ``output``."""
    flush_output()
    if pid := os.fork():
        return pid
    code = 1
    try:
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with suppress(OSError):  # When memory runs out, the kernel should take a worker and not the run.
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if output is not None:
            os.dup2(output, 1)
            os.dup2(output, 2)
        faulthandler.enable(file=2)
        faulthandler.register(DUMP_STACK, file=2)
        body()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(code)


def run_python(
    arguments: Sequence[str], env: Mapping[str, str] | None = None, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    """Run this Python anew, as for pip, and keep what it prints. Raises ``TimeoutError``."""
    command = [sys.executable, "-P", *arguments]
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=env, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"no end after {timeout} s") from None


def kill_tree(pid: int) -> None:
    """Kill a process that leads a group, that group, and descendants that have left it."""
    family = []
    with suppress(psutil.Error):
        leader = psutil.Process(pid)
        family = [leader, *leader.children(recursive=True)]
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for member in family:
        with suppress(psutil.Error):
            member.kill()


def describe_exit(code: int) -> str:
    """An exit code, negative for a signal, in words.

    Example:
        >>> describe_exit(-8)
        'was killed by SIGFPE'
    """
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {signal.Signals(-code).name if -code in set(signal.Signals) else f'signal {-code}'}"
