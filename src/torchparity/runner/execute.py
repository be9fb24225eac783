"""The steps of every experiment: plan, shard, preflight, workers, ``results.jsonl``."""

import json
import shlex
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

from torchparity.common.errors import Interrupted, TorchParityError, UsageError
from torchparity.results import gate, store
from torchparity.results.failure import CaseFailed
from torchparity.results.plan import Plan
from torchparity.results.record import Activity, CauseKind, Result
from torchparity.results.store import Run
from torchparity.runner import channel, jobs, machine, process, resume
from torchparity.runner.channel import Task
from torchparity.runner.forkserver import ForkServer
from torchparity.runner.isolated import Isolated
from torchparity.runner.jobs import Experiment, RunOptions
from torchparity.runner.partner import PATIENCE, Partner
from torchparity.runner.scheduler import Scheduler

_FINGERPRINT = "torchparity.workflows.check.worker:fingerprint"
_PREFLIGHT_SECONDS = 600


class Observer(Protocol):
    def note(self, message: str) -> None: ...
    def started(self, run: Run, remaining: int) -> None: ...
    def activity(self, current: list[Activity]) -> None: ...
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
    machine.refuse_unsupported()
    experiment.precheck()
    plan = make_plan(experiment, options.shard)
    chosen = jobs.select(experiment.jobs, options.shard)
    cores = machine.cores()
    slots = len(experiment.accelerators) or options.jobs or cores
    slots = max(
        1,
        min(slots, options.jobs or slots, 1 if options.take_turns else slots if experiment.follow_up else len(chosen)),
    )
    threads = options.threads or cores
    # The other run that takes turns with this one works on the same cores between the turns.
    workers = slots * (2 if options.take_turns else 1)
    preload = [*experiment.preload, *(experiment.warm_up if len(chosen) > slots else ())]
    with _partner(options, observer) as partner, closing(ForkServer(list(dict.fromkeys(preload)))) as server:
        template = Task(
            entry=experiment.worker,
            cases=plan.cases,
            settings=plan.settings,
            out=options.out.absolute(),
            scratch=server.scratch,
            threads=threads,
            memory=machine.free_memory(),
            shared_threads=min(threads, max(1, cores // workers)),
        )

        def fingerprint(source: str) -> str:
            own = {"entry": _FINGERPRINT, "settings": {"source": source, "seed": experiment.seed}}
            return str(_ask(server, template.model_copy(update=own), max(options.timeout, _PREFLIGHT_SECONDS)))

        with interruptible(_raise_interrupted):
            environment = machine.environment(threads, experiment.seed, **_preflight(server, experiment, template))
            run = resume.open_run(Run(options.out, plan, environment, []), options, observer.note, fingerprint)
            gate.store_expectations(run, experiment.expectations)
        # From here a signal is acted on between two results, never in the middle of writing one.
        caught: list[int] = []
        with interruptible(caught.append), _started(caught):
            done = {result.case_id for result in run.results}
            left = [replace(job, cases=tuple(c for c in job.cases if c.case_id not in done)) for job in chosen]
            observer.started(run, sum(len(job.cases) for job in left))

            def record(result: Result) -> None:
                if result.cause and result.cause.kind == CauseKind.MACHINE:
                    check_interrupt()  # The signal that killed the worker may have been meant for the whole run.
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

            scheduler = Scheduler(
                server,
                template,
                timeout=options.timeout,
                on_result=record,
                is_known=lambda result: not gate.surprise(result, experiment.expectations.find(result, environment)),
                slots=slots,
                partner=partner,
                accelerators=experiment.accelerators,
                on_activity=observer.activity,
                check_interrupt=check_interrupt,
            )
            scheduler.run([job for job in left if job.cases])
            if experiment.follow_up and (
                more := experiment.follow_up(so_far := store.load(options.out), experiment.expectations)
            ):
                so_far.plan = plan.model_copy(update={"found": [case for job in more for case in job.cases]})
                store.save(so_far)
                observer.started(so_far, len(so_far.plan.found))
                scheduler.run(more)
    finished = store.load(options.out)
    finished.sort()
    return finished


def _partner(options: RunOptions, observer: Observer) -> AbstractContextManager[Partner | None]:
    if options.take_turns and (partner := Partner.find(options.take_turns)):
        return closing(partner)
    if options.take_turns:
        observer.note(f"no other run came to {options.take_turns} within {PATIENCE} s, so this one is timed alone")
    return nullcontext()


@contextmanager
def _started(caught: list[int]) -> Iterator[None]:
    try:
        yield
    except TorchParityError as error:
        error.run_started = True
        error.exit_code = 128 + caught[0] if caught else error.exit_code
        raise


def _command(arguments: list[str] | None) -> str:
    return shlex.join(["torchparity", *arguments]) if arguments else ""


def _raise_interrupted(signal_number: int) -> None:
    raise Interrupted(signal_number)


@contextmanager
def interruptible(handler: Callable[[int], None] = _raise_interrupted) -> Iterator[None]:
    """Pass Ctrl-C, SIGTERM and SIGHUP to ``handler``. SIGHUP stays ignored under ``nohup``."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in process.INTERRUPTS:
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                before[number] = signal.signal(number, lambda caught, _: handler(caught))
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _preflight(server: ForkServer, experiment: Experiment, template: Task) -> dict[str, Any]:
    """Check, in a worker of its own, what only torch can tell: devices, back ends and model names."""
    facts: dict[str, Any] = {}
    for accelerator in (experiment.accelerators or (None,)) if experiment.preflight else ():
        facts |= _ask(server, template.model_copy(update={"entry": experiment.preflight, "accelerator": accelerator}))
    return facts


def _ask(server: ForkServer, task: Task, seconds: float = _PREFLIGHT_SECONDS) -> Any:
    """What a task's entry returns in a worker."""
    child = Isolated(server, seconds)
    try:
        reply = json.loads(child.call(channel.answer, task))
    except CaseFailed as death:
        raise TorchParityError(f"the checks before the run failed: {death.detail}") from None
    finally:
        child.end_child()
    if "refusal" in reply:
        raise UsageError(reply["refusal"], model=reply["model"])
    return reply["facts"]
