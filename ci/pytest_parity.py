"""A pytest plugin: a test that takes ``parity`` runs in a worker of torchparity's runner.

A crash or a hang is then that test's result, and the result is compared with ``ci/expected``. The worker
imports the test's file and calls the function, so its other arguments are parameters that JSON can hold.
"""

import fcntl
import functools
import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import pytest

from pytest_shards import RESULT_PROPERTY, case_of, expected_file
from torchparity.results import expectations_file, gate
from torchparity.results.expectations import Expectations
from torchparity.results.plan import Environment
from torchparity.results.record import Result, Status
from torchparity.runner import machine
from torchparity.runner.channel import Task
from torchparity.runner.forkserver import ForkServer
from torchparity.runner.jobs import Job
from torchparity.runner.scheduler import Scheduler

TIMEOUT = 600.0


@pytest.fixture(scope="session")
def parity(request: pytest.FixtureRequest) -> Iterator[ForkServer]:
    """In the worker this argument is a ``parity_worker.Parity``. Here it is the server that forks it."""
    folders = {item.path.parent.name for item in request.session.items} & {"onnx", "inductor"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Each core has a test of its own already.
        server = ForkServer(["parity_worker", *(f"parity_worker:warm_up_{folder}" for folder in sorted(folders))])
    with closing(server):
        server.wait_until_ready()
        yield server


@functools.cache
def _environment() -> Environment:
    return machine.environment(threads=1)


@functools.cache
def _expectations(path: Path | None) -> Expectations:
    return expectations_file.read(path) if path and path.exists() else Expectations()


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Among all processes of pytest in this checkout."""
    with Path(__file__).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    server = pyfuncitem.funcargs.get("parity")
    if not isinstance(server, ForkServer):
        return None
    case, out = case_of(pyfuncitem), pyfuncitem.config.option.out or server.scratch
    parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    task = Task(
        entry="parity_worker:run",
        cases=[case],
        settings={
            "test": f"{pyfuncitem.path}:{pyfuncitem.originalname}",
            "parameters": json.loads(json.dumps(parameters)),
        },
        out=out.absolute(),
        scratch=server.scratch,
        threads=1,
        shared_threads=1,
        memory=machine.free_memory(),
    )
    results: list[Result] = []
    expected = _expectations(expected_file(case)).find(case, _environment())
    is_large = pyfuncitem.get_closest_marker("large") is not None
    may_share = not is_large and (not expected or expected.status != Status.CRASH)  # A crash loses its coverage.
    scheduler = Scheduler(
        server,
        task,
        timeout=TIMEOUT,
        on_result=results.append,
        is_known=lambda result: not gate.surprise(result, expected),
    )
    with _one_at_a_time() if is_large else nullcontext():
        scheduler.run([Job((case,), is_small=may_share)])
    (result,) = results
    pyfuncitem.user_properties.append((RESULT_PROPERTY, result.model_dump_json()))
    recorded = pyfuncitem.config.option.update_expected and result.status != Status.MODEL_FAIL_TO_LOAD
    if (message := gate.surprise(result, expected)) and not recorded:
        print((out / str(result.log)).read_text(errors="replace")[-5000:])
        pytest.fail(f"{message}\nIf that is right, record it with --update-expected.", pytrace=False)
    if result.status.is_failure:
        pytest.xfail(expected.reason if expected else result.detail)
    return True
