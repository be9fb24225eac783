"""The steps of every experiment: plan, shard, preflight, workers, ``results.jsonl``."""

import json
import os
import shlex
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol

from torchparity.errors import Interrupted, TorchParityError, UsageError
from torchparity.files import digest
from torchparity.results import store
from torchparity.results.plan import Environment, Plan
from torchparity.results.record import Case, Result, Stage
from torchparity.results.store import Run
from torchparity.runner import jobs, machine, process
from torchparity.runner.channel import Task
from torchparity.runner.forkserver import ForkServer
from torchparity.runner.jobs import Experiment, RunOptions
from torchparity.runner.scheduler import Scheduler

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PREFLIGHT_SECONDS = 600


class Observer(Protocol):
    def note(self, message: str) -> None: ...
    def started(self, run: Run, remaining: int) -> None: ...
    def activity(self, current: list[tuple[Case, Stage]]) -> None: ...
    def result(self, result: Result) -> None: ...


def make_plan(experiment: Experiment, shard: tuple[int, int] | None) -> Plan:
    if not experiment.jobs:
        raise UsageError("the selection is empty: there is no case to run")
    selected = [case.case_id for job in jobs.select(experiment.jobs, shard) for case in job.cases]
    return Plan(
        experiment=experiment.name,
        cases=experiment.cases,
        settings=json.loads(json.dumps(experiment.settings)),
        sources=experiment.sources,
        shard=shard,
        selected=selected if shard else None,
    )


def execute(
    experiment: Experiment,
    options: RunOptions,
    observer: Observer,
    on_result: Callable[[Result], None] = lambda result: None,
) -> Run:
    """Run an experiment into ``options.out``, which the caller has locked, and read the run back."""
    plan = make_plan(experiment, options.shard)
    chosen = jobs.select(experiment.jobs, options.shard)
    cores = machine.cores()
    slots = len(experiment.accelerators) or options.jobs or cores
    slots = max(1, min(slots, options.jobs or slots, len(chosen)))
    threads = options.threads or cores
    with closing(ForkServer(list(dict.fromkeys(experiment.preload)))) as server:
        template = Task(
            entry=experiment.worker,
            cases=plan.cases,
            settings=plan.settings,
            out=options.out.absolute(),
            scratch=server.scratch,
            threads=threads,
            memory=machine.free_memory(),
            shared_threads=min(threads, max(1, cores // slots)),
        )
        with interruptible(_raise_interrupted):
            facts = _preflight(server, experiment, template)
        environment = machine.environment(threads, experiment.seed, **facts)
        # From here a signal is acted on between two results, never in the middle of writing one.
        caught: list[int] = []
        with interruptible(caught.append):
            run = _open(Run(options.out, plan, environment, []), options, observer)
            done = {result.case_id for result in run.results}
            left = [replace(job, cases=tuple(c for c in job.cases if c.case_id not in done)) for job in chosen]
            observer.started(run, sum(len(job.cases) for job in left))

            def record(result: Result) -> None:
                explain = experiment.explain(result)
                commands = {"repeat": _command(experiment.repeat(result)), "explain": _command(explain)}
                result = result.model_copy(update=commands)
                store.append(options.out, result)
                on_result(result)
                observer.result(result)

            def check_interrupt() -> None:
                if caught:
                    hint = f"interrupted; the results so far are in {options.out}, and --resume runs the rest"
                    raise Interrupted(caught[0], hint)

            Scheduler(
                server,
                template,
                timeout=options.timeout,
                on_result=record,
                slots=slots,
                accelerators=experiment.accelerators,
                on_activity=observer.activity,
                check_interrupt=check_interrupt,
            ).run([job for job in left if job.cases])
    finished = store.load(options.out)
    finished.sort()
    return finished


def _command(arguments: list[str] | None) -> str:
    return shlex.join(["torchparity", *arguments]) if arguments else ""


def _raise_interrupted(signal_number: int) -> None:
    raise Interrupted(signal_number)


@contextmanager
def interruptible(handler: Callable[[int], None] = _raise_interrupted) -> Iterator[None]:
    """Pass Ctrl-C, SIGTERM and SIGHUP to ``handler``. SIGHUP stays ignored under ``nohup``."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                before[number] = signal.signal(number, lambda caught, _: handler(caught))
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _preflight(server: ForkServer, experiment: Experiment, template: Task) -> dict[str, Any]:
    """Check, in a worker of its own, what only torch can tell: devices, back ends and model names."""
    if experiment.preflight is None:
        return {}
    facts: dict[str, Any] = {}
    for accelerator in experiment.accelerators or (None,):
        task = template.model_copy(
            update={"entry": experiment.preflight, "is_preflight": True, "accelerator": accelerator}
        )
        pid, connection, output = server.spawn(task)
        printed = b""
        try:
            while (ready := wait([connection, output], _PREFLIGHT_SECONDS)) == [output]:
                printed = (printed + os.read(output, 2**16))[-2000:]
            if not ready:
                raise TorchParityError(f"the checks before the run took more than {_PREFLIGHT_SECONDS} s")
            reply = json.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            with suppress(BlockingIOError):
                printed += os.read(output, 2**16)
            last_line = "".join(printed.decode(errors="replace").strip().splitlines()[-1:])
            raise TorchParityError(f"the checks before the run crashed: {last_line}") from None
        finally:
            process.kill_tree(pid)
            connection.close()
            os.close(output)
        if "refusal" in reply:
            raise UsageError(reply["refusal"], model=reply["model"])
        facts |= reply["facts"]
    return facts


def _open(new: Run, options: RunOptions, observer: Observer) -> Run:
    """Start the folder afresh, or take up the run that it holds."""
    assert new.plan and new.environment
    if (options.resume or options.append) and store.has_run(new.folder):
        old = store.load(new.folder)
        plan = _joined(old.plan, new.plan) if options.append and old.plan else new.plan
        _refuse_mismatch(old, plan, new.environment, options)
        for warning in old.warnings:
            observer.note(warning)
        observer.note(f"keeping {len(old.results)} result(s) already in {new.folder}")
        new = Run(new.folder, plan, old.environment, old.results)
    elif aside := store.move_aside(new.folder):
        observer.note(f"moved the earlier results in {new.folder} to {aside}")
    store.save(new)
    return new


def _joined(old: Plan, new: Plan) -> Plan:
    cases = {case.case_id: case for case in [*old.cases, *new.cases]}
    sharded = old.selected is not None or new.selected is not None
    selected = list(dict.fromkeys([*old.own_ids, *new.own_ids])) if sharded else None
    joined = {"cases": list(cases.values()), "selected": selected, "sources": old.sources | new.sources}
    return new.model_copy(update=joined)


def _refuse_mismatch(old: Run, plan: Plan, environment: Environment, options: RunOptions) -> None:
    if old.plan is None or old.environment is None:
        reasons = [f"it lacks {store.PLAN} or {store.ENVIRONMENT}"]
    else:
        before = old.plan
        if options.append:
            before = before.model_copy(update={"cases": plan.cases, "sources": plan.sources | before.sources})
        reasons = [f"another environment ({change})" for change in old.environment.differences(environment)]
        reasons += before.differences(plan)
        if before.experiment != plan.experiment:
            reasons.append(f"it holds a run of `{before.experiment}`")
        if before.shard != plan.shard and not options.append:
            reasons.append("it holds another shard")
        imported = {pair for result in old.results for pair in result.sources.items()}
        reasons += [f"{name} has changed" for name, known in sorted(imported) if digest(Path(name)) != known]
    if reasons:
        verb = "add to" if options.append else "resume"
        raise UsageError(
            f"cannot {verb} {old.folder}: {'; '.join(dict.fromkeys(reasons))}. "
            "Start a new run instead; the old results are then moved aside"
        )
