"""Running the configurations of one job, in this process or on every rank of torchrun."""

import os
import statistics
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

from torchparity.errors import UsageError, describe
from torchparity.experiments.amp import kernels, verdict
from torchparity.experiments.amp.levels import FUSED_ADAM, Config
from torchparity.experiments.amp.plan import Settings
from torchparity.experiments.amp.subject import Subject, fingerprint
from torchparity.experiments.amp.trainer import Trace, train
from torchparity.experiments.amp.verdict import MULTI_TENSOR, PER_TENSOR, Baseline
from torchparity.measure import devices, timing
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Case, Performance, Result, Stage, Status
from torchparity.runner.channel import Channel, Task


class Line(Protocol):
    """The part of a channel that a rank has too."""

    def working_on(self, cases: list[Case]) -> None: ...
    def stage(self, stage: Stage) -> None: ...
    def deliver(self, result: Result) -> None: ...
    def exclusive(self) -> AbstractContextManager[None]: ...


def warm_up() -> None:
    """Set determinism before forking: it imports much of torch, as an optimizer's first step does."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    # An operation with no deterministic kernel may still repeat itself; if not, that is found out.
    torch.use_deterministic_algorithms(True, warn_only=True)
    import torch._dynamo as _  # noqa: F401


def preflight(task: Task) -> dict[str, str | int]:
    facts: dict[str, str | int] = {"cpu_capability": torch.backends.cpu.get_cpu_capability()}
    for card in Settings.model_validate(task.settings).cards or [task.device]:
        facts |= devices.check(card)
    torch.set_num_threads(task.threads)
    try:
        Subject(task.cases[0])
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot use {task.cases[0].model} as an image classifier: {describe(error)}") from None
    return facts


def run(task: Task, channel: Channel) -> None:
    if "nproc" in task.cases[0].variant:
        from torchparity.experiments.amp import ranks

        ranks.supervise(task, channel)
    else:
        run_cases(task, channel)


def run_cases(task: Task, line: Line, rank: int = 0) -> None:
    # The order of a sum depends on the threads, so their number must not follow from --jobs.
    torch.set_num_threads(task.threads)
    devices.use(task.device)
    folder = Settings.model_validate(task.settings).baseline
    baseline = Baseline.load(Path(folder), task.out) if folder else None
    steps, subject = Steps(line.stage), None
    for case in task.cases:
        line.working_on([case])
        if reason := Config.of(case).skip_reason:
            line.deliver(case.result(Status.SKIPPED, Stage.PLAN, reason))
            continue
        try:
            with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
                subject = subject or Subject(case, rank)
            if case.backend == FUSED_ADAM:
                result = _time(case, subject, steps, task, line)
            else:
                result = _compare(case, subject, steps, torch.device(task.device), baseline)
        except CaseFailed as failure:
            line.deliver(failure.result(case))
            if dist.is_initialized():  # The other ranks may be waiting in a collective.
                raise
        else:
            line.deliver(result)


def _from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    return gathered


def _on_any_rank(problem: str | None) -> str | None:
    """The first problem that any rank has, so that all take the same turn."""
    problems = _from_all_ranks(problem)
    where = [f"on rank {rank}, " if len(problems) > 1 else "" for rank in range(len(problems))]
    return next((prefix + text for prefix, text in zip(where, problems, strict=True) if text), None)


def _ranks_mismatch(trace: Trace) -> str | None:
    return verdict.ranks_mismatch(_from_all_ranks(verdict.shared_state(trace))) if dist.is_initialized() else None


def _data(subject: Subject, traces: dict[str, Trace]) -> dict[str, Any]:
    trace = next(iter(traces.values()))
    return {
        "curves": {label: each.losses for label, each in traces.items()},
        "metrics": {
            "final loss": trace.losses[-1],
            "final loss scale": trace.scales[-1],
            "skipped steps": len(trace.skipped),
        },
        "loss_scales": trace.scales,
        "skipped_steps": trace.skipped,
        "dtypes": trace.dtypes,
        "start_digest": subject.fingerprint,
        "weights_digest": fingerprint((trace.parameters | trace.buffers).values()),
    }


def _compare(case: Case, subject: Subject, steps: Steps, device: torch.device, baseline: Baseline | None) -> Result:
    config = Config.of(case)
    with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN):
        plain = train(subject, config, kernels.PerTensor(), device)
    with steps.attempt(Stage.TRAIN, Status.FAIL_TO_RUN):
        fast = train(subject, config, kernels.MultiTensor(), device)
    data = _data(subject, {MULTI_TENSOR: fast, PER_TENSOR: plain})
    status, detail = Status.PASS, ""
    with steps.attempt(Stage.COMPARE, Status.FAIL_TO_RUN):
        if found := _on_any_rank(verdict.wrong_dtypes(config, fast)):
            status, detail = Status.FAIL_TO_RUN, found
        elif found := _on_any_rank(verdict.mismatch(fast, plain)):
            again = train(subject, config, kernels.PerTensor(), device)
            unsteady = _on_any_rank(verdict.mismatch(plain, again, (PER_TENSOR, "the same again")))
            status, detail = (Status.EAGER_TWO_RUNS_DIFFER, unsteady) if unsteady else (Status.FAIL_ACCURACY, found)
        elif found := _ranks_mismatch(fast):
            status, detail = Status.FAIL_ACCURACY, found
        elif found := _on_any_rank(verdict.not_trained(fast)):
            status, detail = Status.INCONCLUSIVE, found
        elif baseline:
            status, detail = baseline.judge(case.case_id, data)
    return case.result(status, Stage.COMPARE, detail, weights=subject.weights, data=data)


def _time(case: Case, subject: Subject, steps: Steps, task: Task, line: Line) -> Result:
    config = Config.of(case)
    with steps.attempt(Stage.TIMING, Status.FAIL_TO_RUN), line.exclusive(), timing.undisturbed():
        contention = timing.Contention()
        trace = train(subject, config, kernels.FusedAdam(), torch.device(task.device))
        waited = contention.share()
    data, timed = _data(subject, {FUSED_ADAM: trace}), None
    status, detail = Status.PASS, ""
    if found := _on_any_rank(verdict.wrong_dtypes(config, trace) or verdict.not_trained(trace)):
        status, detail = Status.FAIL_TO_RUN, found
    elif found := _ranks_mismatch(trace):
        status, detail = Status.FAIL_ACCURACY, found
    else:
        # A skipped step never calls the optimizer, and the first update allocates its state.
        updates = [ms for step, ms in enumerate(trace.milliseconds, 1) if step not in trace.skipped]
        samples = updates[1:] or updates
        median = statistics.median(samples)
        timed = Performance(threads=task.threads, backend_samples_ms=samples, backend_ms=median, contention=waited)
        data["metrics"]["images per second"] = 1000 * subject.batch_size * subject.nproc / median
    return case.result(status, Stage.TIMING, detail, weights=subject.weights, data=data, performance=timed)
