"""The runner under stress. Its workers here do without torch, so that each run starts at once."""

import contextlib
import json
import os
import random
import resource
import signal
import time

import psutil
import pytest

# What a case does is its name, up to the first dash. A job is a comma-separated list of cases.
PROGRAM = """
import ctypes, os, signal, subprocess, sys, time
from dataclasses import replace
from pathlib import Path
from torchparity.results.record import Case, Stage, Status

def note(name, text):
    with open(name, "a") as file:
        file.write(f"{text}\\n")

def hang():
    for own_session in (False, True):
        note("pids", subprocess.Popen(["sleep", "600"], start_new_session=own_session).pid)
    while Path("hold").exists():
        time.sleep(0.02)

def flood():
    while True:
        print("x" * 10000)

def eat():
    Path("memory.current").write_text(Path("memory.max").read_text())
    hang()

def work(task, channel):
    note("pids", os.getpid())
    note("pids", os.getppid())
    for case in task.cases:
        channel.working_on([case])
        channel.stage(Stage.RUN)
        action = case.model.partition("-")[0]
        if action == "time":
            with channel.exclusive():
                note("order", "begin")
                time.sleep(0.2)
                note("order", "end")
        for _ in range(40 if action == "busy" else 0):
            channel.stage(Stage.EXPORT)
            time.sleep(0.01)
            note("order", "busy")
        {
            "segfault": lambda: ctypes.string_at(0),
            "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "exit": lambda: os._exit(0),
            "stdin": input,
            "hang": hang,
            "flood": flood,
            "eat": eat,
            "export": lambda: Path("/dev/full" if Path("hold").exists() else os.devnull).write_text("weights"),
            "slow": lambda: time.sleep(0.05),
        }.get(action, lambda: None)()
        channel.deliver(case.result(Status.PASS, Stage.RUN))

def main():
    from torchparity.cli import running
    from torchparity.cli.command import RunFlags
    from torchparity.runner.jobs import Experiment, Job
    if Path("memory.max").exists():  # The folder stands for a container's control group.
        from torchparity.runner import machine
        machine.CGROUP_ROOT, machine.OWN_CGROUPS = Path(), Path("cgroup")
    names = [word for word in sys.argv[1:] if word != "--resume"]
    jobs = [Job(tuple(Case(experiment="stress", model=m, backend="b") for m in job.split(","))) for job in names]
    experiment = Experiment("stress", jobs, "stress:work", lambda case: [case.model])
    timeout = float(os.environ.get("TIMEOUT", 300))
    flags = RunFlags(out=Path("out dir é"), jobs=2, threads=1, timeout=timeout, resume="--resume" in sys.argv)
    flags = replace(flags, expected=Path(os.environ["EXPECTED"])) if "EXPECTED" in os.environ else flags
    sys.exit(running.run(experiment, flags))

if __name__ == "__main__":
    from torchparity.cli.main import guarded
    guarded(main)
"""
OUT = "out dir é"
STRESS = {"program": ["stress.py"]}


@pytest.fixture
def cli(cli):
    cli.write("stress.py", PROGRAM)
    cli.write("hold", "")
    cli.write("pids", "")
    cli.env["PYTHONPATH"] = os.pathsep.join([str(cli.folder), cli.env.get("PYTHONPATH", "")])
    return cli


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pids(cli):
    return [int(word) for word in (cli.folder / "pids").read_text().split()]


def survivors(cli):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in pids(cli) if alive(pid)]


def statuses(cli):
    results = cli.results(OUT)
    assert len({result["case_id"] for result in results}) == len(results)
    return {result["model"]: result["status"] for result in results}


def test_a_death_is_one_cases_result_and_the_run_goes_on(cli):
    finished = cli("ok-1,segfault,ok-2,killed,ok-3", "exit,stdin,ok-4", code=1, **STRESS)
    assert statuses(cli) == {f"ok-{n}": "pass" for n in range(1, 5)} | dict.fromkeys(
        ["segfault", "killed", "exit", "stdin"], "crash"
    )
    assert "killed by SIGSEGV during run" in finished.stdout and "EOFError" in finished.stdout
    assert not survivors(cli)


def test_a_hang_times_out_and_its_log_says_where(cli):
    cli("hang,ok", "flood", env={"TIMEOUT": "3"}, code=1, **STRESS)
    assert statuses(cli) == {"hang": "timeout", "ok": "pass", "flood": "timeout"}
    logs = {result["model"]: (cli.folder / OUT / result["log"]).read_text() for result in cli.results(OUT)}
    assert "in hang" in logs["hang"] and len(logs["flood"]) < 2**20
    assert not survivors(cli)


def test_a_worker_that_fills_its_container_is_out_of_memory(cli):
    for name, text in {"cgroup": "0::/", "memory.max": str(2**31), "memory.current": "0"}.items():
        cli.write(name, text)
    assert "memory ran out" in cli("ok,eat", code=1, **STRESS).stdout
    assert statuses(cli) == {"ok": "pass", "eat": "OOM"}
    assert not survivors(cli)


def test_no_other_worker_runs_while_one_is_timing(cli):
    cli("busy-1", "time-1,time-2", "time-3", "busy-2", code=0, **STRESS)
    order = (cli.folder / "order").read_text().split()
    assert order.count("begin") == 3
    assert all(order[place + 1] == "end" for place, word in enumerate(order) if word == "begin")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_ends_every_child_and_resume_finishes(cli, number, code):
    process = cli.start("ok-1,hang,ok-2", **STRESS)
    wait_until(lambda: len(pids(cli)) == 4)
    assert "another run is writing" in cli("ok", code=2, **STRESS).stderr
    process.send_signal(number)
    assert process.wait() == code
    wait_until(lambda: number != signal.SIGKILL or not survivors(cli))
    assert not survivors(cli)
    (first,) = cli.results(OUT)
    (cli.folder / "hold").unlink()
    cli("ok-1,hang,ok-2", "--resume", code=0, **STRESS)
    assert statuses(cli) == dict.fromkeys(["ok-1", "hang", "ok-2"], "pass")
    assert cli.results(OUT)[0] == first


@pytest.mark.nightly
def test_twenty_kills_lose_and_double_nothing(cli):
    jobs, draw, path = (
        [f"slow-{n}a,slow-{n}b,slow-{n}c" for n in range(40)],
        random.Random(0),
        cli.folder / OUT / "results.jsonl",
    )
    kept = b""
    for _ in range(20):
        process = cli.start(*jobs, "--resume", **STRESS)
        started = len(pids(cli))
        wait_until(lambda: len(pids(cli)) > started or process.poll() is not None)  # noqa: B023
        time.sleep(draw.uniform(0, 0.12))
        process.kill()
        process.communicate()
        assert path.read_bytes().startswith(kept)
        kept = path.read_bytes().rpartition(b"\n")[0]
    cli(*jobs, "--resume", code=0, **STRESS)
    assert len(statuses(cli)) == 120
    wait_until(lambda: not survivors(cli))


def test_a_full_disk_is_a_clear_message_and_resume_finishes(cli):
    jobs = [",".join(f"ok-{n}" for n in range(40))]
    cli(*jobs, code=0, **STRESS)
    limit = (cli.folder / OUT / "results.jsonl").stat().st_size - 1000

    def shrink():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    cli.env = {key: value for key, value in cli.env.items() if not key.startswith("COVERAGE")}
    assert "make room" in cli(*jobs, code=1, preexec_fn=shrink, **STRESS).stderr
    cli(*jobs, "--resume", code=0, **STRESS)
    assert len(statuses(cli)) == 40


def test_a_disk_that_runs_full_in_a_worker_is_no_result_of_its_case(cli):
    assert "reached its size limit, during stress/export/" in cli("ok-1,export,ok-2", code=1, **STRESS).stderr
    assert statuses(cli) == {"ok-1": "pass"} and not survivors(cli)
    (cli.folder / "hold").unlink()
    cli("ok-1,export,ok-2", "--resume", code=0, **STRESS)
    assert len(statuses(cli)) == 3


def test_old_results_are_moved_aside_or_refused_but_never_reused(cli):
    cli("ok-1", code=0, **STRESS)
    assert "1 case(s) new" in cli("ok-2", "--resume", code=2, **STRESS).stderr
    path = cli.folder / OUT / "environment.json"
    environment = json.loads(path.read_text())
    path.write_text(json.dumps(environment | {"packages": environment["packages"] | {"torch": "0.4"}}))
    assert "another environment (torch 0.4 ->" in cli("ok-1", "--resume", code=2, **STRESS).stderr
    assert "moved the earlier results" in cli("ok-2", code=0, **STRESS).stderr
    assert statuses(cli) == {"ok-2": "pass"}
    assert len(list((cli.folder / OUT).glob("previous/*/results.jsonl"))) == 1


def test_resume_runs_again_what_the_machine_ended(cli):
    jobs = ["ok,killed", "segfault", "hang"]
    cli(*jobs, env={"TIMEOUT": "2"}, code=1, **STRESS)
    (cli.folder / "hold").unlink()
    assert "running 2 case(s) again" in cli(*jobs, "--resume", code=1, **STRESS).stderr
    assert statuses(cli) == {"ok": "pass", "killed": "crash", "segfault": "crash", "hang": "pass"}


def test_a_signal_to_every_process_is_an_interruption(cli):
    process = cli.start("hang", start_new_session=True, **STRESS)
    wait_until(lambda: len(pids(cli)) == 4)
    for pid in (*pids(cli), process.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    assert process.wait() == 143


def test_an_interrupted_run_has_its_expectations(cli):
    cli.write("known.csv", "case_id,status\nstress/segfault/b/accuracy/inference/float32/cpu,crash\n")
    process = cli.start("segfault,hang", env={"EXPECTED": "known.csv"}, **STRESS)
    wait_until(lambda: len(pids(cli)) == 6)
    process.kill()
    process.wait()
    assert "1 crash; 1 known to fail" in cli("report", OUT, code=1).stdout


@pytest.mark.parametrize("name", ["summary.md", "junit.xml", "report.html", "expected-statuses.csv", "results.jsonl"])
def test_a_file_of_the_users_is_never_replaced(cli, name):
    mine = cli.write(f"{OUT}/{name}", "mine")
    assert f"has {name}, which torchparity did not write" in cli("ok", code=2, **STRESS).stderr
    assert mine.read_text() == "mine" and [path.name for path in mine.parent.iterdir()] == [name]


def test_a_second_run_moves_only_its_own_files_aside(cli):
    mine = [cli.write(f"{OUT}/{name}", "mine") for name in ("logs/train.log", "exports/model.onnx", "table.csv")]
    for _ in range(2):
        cli("ok", code=0, **STRESS)
    assert [path.read_text() for path in mine] == ["mine"] * 3
