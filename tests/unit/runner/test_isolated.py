"""A function's crash or hang becomes a failure at its stage, and the next call still runs."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from torchparity.results.failure import CaseFailed
from torchparity.results.record import CauseKind, Stage, Status
from torchparity.runner.forkserver import CopyOfThisProcess
from torchparity.runner.isolated import Isolated


def pid(channel):
    return os.getpid()


def ends(channel, how):
    channel.stage(Stage.COMPILE, "the second input")
    channel.note(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    os.write(2, b"last words\n")
    channel.inherited[how]()


@pytest.fixture
def child(tmp_path):
    ways = {
        "signal": lambda: os.kill(os.getpid(), signal.SIGBUS),
        "exit": lambda: os._exit(7),
        "outside": lambda: os.kill(os.getpid(), signal.SIGTERM),
        "hang": lambda: time.sleep(600),
    }
    with closing(Isolated(CopyOfThisProcess(tmp_path, ways))) as child:
        yield child


def test_calls_share_a_child_until_it_is_ended(child):
    first = child.call(pid)
    assert child.call(pid) == first != os.getpid()
    child.end_child()
    assert child.call(pid) != first


@pytest.mark.parametrize(
    ("how", "status", "kind", "detail"),
    [
        ("signal", Status.CRASH, CauseKind.CRASH, "the worker was killed by SIGBUS during compile, the second input"),
        ("exit", Status.CRASH, CauseKind.CRASH, "exited with code 7 during compile, the second input: last words"),
        ("outside", Status.CRASH, CauseKind.MACHINE, "was killed by SIGTERM"),
        ("hang", Status.TIMEOUT, None, "no result after 2 s, during compile"),
    ],
)
def test_a_death_is_put_down_to_its_stage_and_leaves_no_process(child, how, status, kind, detail):
    compilers = []
    child.on_note, child.timeout = compilers.append, 2 if how == "hang" else 600
    with pytest.raises(CaseFailed) as raised:
        child.call(ends, how)
    death = raised.value
    assert (death.status, death.stage, death.cause.kind if death.cause else None) == (status, Stage.COMPILE, kind)
    assert detail in death.detail
    assert child.call(pid)
    child.close()
    assert not psutil.pid_exists(compilers[0])
