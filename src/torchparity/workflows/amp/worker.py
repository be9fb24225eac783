"""Running the configurations of one job, in this process or on several ranks."""

import os
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torchparity.check.checklist import Checklist
from torchparity.common.errors import UsageError, describe
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.hardware import devices
from torchparity.measure import timing
from torchparity.results import store
from torchparity.results.comparing import baseline
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.payloads import AmpData
from torchparity.results.record import Case, Performance, Result, Stage, Status
from torchparity.runner import ranks
from torchparity.runner.channel import Channel, Task
from torchparity.workflows.amp import kernels, verdict
from torchparity.workflows.amp.levels import FUSED_ADAM, Config
from torchparity.workflows.amp.plan import Settings
from torchparity.workflows.amp.trainer import Trace, train
from torchparity.workflows.amp.verdict import MULTI_TENSOR, PER_TENSOR
from torchparity.workflows.amp.workload import Workload, fingerprint

_RUN = "the training run"


def warm_up() -> None:
    """Set determinism before forking: it imports much of torch, as an optimizer's first step does."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    # An operation with no deterministic kernel may still repeat itself; if not, that is found out.
    torch.use_deterministic_algorithms(True, warn_only=True)
    import torch._dynamo as _  # noqa: F401


def preflight(task: Task) -> dict[str, str | int]:
    facts: dict[str, str | int] = {"cpu_capability": torch.backends.cpu.get_cpu_capability()}
    for gpu in Settings.model_validate(task.settings).cards or [task.device]:
        facts |= devices.check(gpu)
    torch.set_num_threads(task.threads)
    try:
        Workload(task.cases[0])
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot use {task.cases[0].model} as an image classifier: {describe(error)}") from None
    return facts


def run(task: Task, channel: Channel) -> None:
    settings = Settings.model_validate(task.settings)
    if (
        (nproc := int(task.cases[0].variant.get("nproc", 1))) > 1
        and not task.rank
        and not Config.of(task.cases[0]).skip_reason
    ):
        ranks.fork_others(task, nproc, settings.cards)
    # The order of a sum depends on the threads, so their number must not follow from --jobs.
    torch.set_num_threads(task.threads)
    devices.use(task.device)
    steps, workload = Steps(channel.stage), None
    for case in task.cases:
        channel.working_on([case])
        if reason := Config.of(case).skip_reason:
            channel.deliver(case.result(Status.SKIPPED, Stage.PLAN, reason))
            continue
        try:
            with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
                workload = workload or Workload(case, task.rank)
            if case.backend == FUSED_ADAM:
                result = _time(case, workload, steps, task, channel)
            else:
                result = _compare(case, workload, steps, torch.device(task.device))
        except CaseFailed as failure:
            result = failure.result(case)
        if settings.baseline and result.status == Status.PASS and case.backend != FUSED_ADAM and not task.rank:
            result = baseline.checked_against(
                store.load(Path(settings.baseline)), result, store.load(task.out).environment
            )
        channel.deliver(result)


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


def _data(workload: Workload, traces: dict[str, Trace], **metrics: float) -> AmpData:
    trace = next(iter(traces.values()))
    final = {"final loss": trace.losses[-1], "final loss scale": trace.scales[-1], "skipped steps": len(trace.skipped)}
    return AmpData(
        curves={label: each.losses for label, each in traces.items()},
        metrics=final | metrics,
        loss_scales=trace.scales,
        skipped_steps=trace.skipped,
        dtypes=trace.dtypes,
        start_digest=workload.fingerprint,
        weights_digest=fingerprint((trace.parameters | trace.buffers).values()),
    )


def _compare(case: Case, workload: Workload, steps: Steps, device: torch.device) -> Result:
    config = Config.of(case)
    with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN):
        plain = train(workload, config, kernels.PerTensor(), device)
    with steps.attempt(Stage.TRAIN, Status.FAIL_TO_RUN):
        fast = train(workload, config, kernels.MultiTensor(), device)
    data = _data(workload, {MULTI_TENSOR: fast, PER_TENSOR: plain})
    checklist = Checklist([_RUN])
    with steps.attempt(Stage.COMPARE, Status.FAIL_TO_RUN):
        if found := _on_any_rank(verdict.wrong_dtypes(config, fast)):
            conclusion = Conclusion.of(CaseFailed(Status.FAIL_TO_RUN, Stage.COMPARE, found))
        elif found := _on_any_rank(verdict.mismatch(fast, plain)):
            conclusion = Conclusion(_RUN, Finding.DIFFERS, found)
            again = train(workload, config, kernels.PerTensor(), device)
            if unsteady := _on_any_rank(verdict.mismatch(plain, again, (PER_TENSOR, "the same again"))):
                conclusion = Conclusion.of(CaseFailed(Status.EAGER_TWO_RUNS_DIFFER, Stage.COMPARE, unsteady))
        elif found := _ranks_mismatch(fast):
            conclusion = Conclusion(_RUN, Finding.DIFFERS, found)
        elif found := _on_any_rank(verdict.not_trained(fast)):
            conclusion = Conclusion(_RUN, Finding.NOT_CHECKED, found)
        else:
            conclusion = Conclusion(_RUN, Finding.HELD)
    checklist.add([conclusion])
    return checklist.decide().result(case, weights=workload.weights, data=data)


def _time(case: Case, workload: Workload, steps: Steps, task: Task, channel: Channel) -> Result:
    config = Config.of(case)
    with steps.attempt(Stage.TIMING, Status.FAIL_TO_RUN), channel.exclusive(), timing.undisturbed():
        contention = timing.Contention()
        trace = train(workload, config, kernels.FusedAdam(), torch.device(task.device))
        waited = contention.share()
    speed, timed = {}, None
    checklist = Checklist([_RUN])
    if found := _on_any_rank(verdict.wrong_dtypes(config, trace) or verdict.not_trained(trace)):
        checklist.add([Conclusion.of(CaseFailed(Status.FAIL_TO_RUN, Stage.TIMING, found))])
    elif found := _ranks_mismatch(trace):
        checklist.add([Conclusion(_RUN, Finding.DIFFERS, found)])
    else:
        checklist.add([Conclusion(_RUN, Finding.HELD)])
        # A skipped step never calls the optimizer, and the first update allocates its state.
        updates = [ms for step, ms in enumerate(trace.milliseconds, 1) if step not in trace.skipped]
        samples = updates[1:] or updates
        median = statistics.median(samples)
        timed = Performance(threads=task.threads, backend_samples_ms=samples, backend_ms=median, contention=waited)
        speed["images per second"] = 1000 * workload.batch_size * workload.nproc / median
    data = _data(workload, {FUSED_ADAM: trace}, **speed)
    return checklist.decide(Stage.TIMING).result(case, weights=workload.weights, data=data, performance=timed)
