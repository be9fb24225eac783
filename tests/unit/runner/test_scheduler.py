"""Small jobs share a process, and nothing that one leaves there decides another's status."""

import os
from contextlib import closing

import pytest

from torchparity.results.record import Case, Status
from torchparity.runner.channel import Task
from torchparity.runner.forkserver import ForkServer
from torchparity.runner.jobs import Job
from torchparity.runner.scheduler import Scheduler

WORKER = """
import os, signal

spoilt = False

def run(task, channel):
    global spoilt
    for case in task.cases:
        if case.model == "crashes" or (spoilt and case.model == "crashes_if_spoilt"):
            os.kill(os.getpid(), signal.SIGSEGV)
        fails = case.model == "fails" or (spoilt and case.model == "fails_if_spoilt")
        spoilt |= case.model.startswith("spoils")
        channel.deliver(case.result("fail_accuracy" if fails else "pass", "run", str(os.getpid())))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "sharing.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def run(*models, is_small=True, **options):
        cases, results = [Case(experiment="check", model=model, backend="b") for model in models], []
        with closing(ForkServer([])) as server:
            facts = {"out": tmp_path, "scratch": server.scratch, "threads": 1, "shared_threads": 1, "memory": 2**30}
            task = Task(entry="sharing:run", cases=cases, settings={}, **facts)
            jobs = [Job((case,), is_small=is_small) for case in cases]
            Scheduler(server, task, timeout=60, on_result=results.append, **options).run(jobs)
        assert [result.model for result in results] == list(models)
        return results

    return run


@pytest.mark.parametrize(("is_small", "processes"), [(True, 1), (False, 3)])
def test_only_small_jobs_share_a_process(run, is_small, processes):
    assert len({result.detail for result in run("a", "b", "c", is_small=is_small)}) == processes


def test_a_failure_or_a_crash_counts_only_in_a_new_process(run):
    results = run("spoils", "fails_if_spoilt", "spoils_too", "crashes_if_spoilt", "fails", "crashes", "last")
    failures = {result.model: result.status for result in results if result.status != Status.PASS}
    assert failures == {"fails": Status.FAIL_ACCURACY, "crashes": Status.CRASH}


def test_a_known_failure_is_not_run_again(run):
    first, second = run("a", "fails", is_known=lambda result: True)
    assert second.status == Status.FAIL_ACCURACY and first.detail == second.detail
