"""One model in one mode: predict every point, then run those that fit."""

from contextlib import suppress

import torch

from torchparity.backends import registry
from torchparity.check.pipeline import skip_reason
from torchparity.common.errors import UsageError
from torchparity.hardware import devices
from torchparity.measure import fake
from torchparity.models.suites import catalogue, sweep_models
from torchparity.report.sections.sweep import size_text
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.payloads import SweepData
from torchparity.results.record import Case, Result, Stage, Status
from torchparity.runner.channel import Channel, Task
from torchparity.workflows.sweep import budget, runs
from torchparity.workflows.sweep.forecast import Forecast, Forecaster
from torchparity.workflows.sweep.plan import Settings
from torchparity.workflows.sweep.workload import Source


def warm_up() -> None:
    """The first optimizer and the first fake operator import much of torch's compiler. Pay for that once."""
    faker = fake.Faker(torch.device("cpu"))
    weight = torch.nn.Parameter(faker.tensor(torch.empty(2, 2)))
    torch.optim.SGD([weight])
    with faker.active():
        (weight @ weight).relu()


def preflight(task: Task) -> dict[str, str | int]:
    settings = Settings.model_validate(task.settings)
    facts = devices.check(task.device)
    for backend in filter(None, map(settings.backend, dict.fromkeys(case.backend for case in task.cases))):
        registry.preflight(backend, torch.device(task.device), list(settings.backends))
    for model in dict.fromkeys(case.model for case in task.cases):
        try:
            sweep_models.check_name(settings.target(model).target)
        except UsageError as error:
            raise UsageError(f"{model}: {error}", model=model) from None
    return facts


def run(task: Task, channel: Channel) -> None:
    settings, steps = Settings.model_validate(task.settings), Steps(channel.stage)
    torch.set_num_threads(task.shared_threads)
    devices.use(task.device)
    source = Source(task.cases[0], settings, torch.device(task.device))
    free = task.memory if source.device.type == "cpu" else budget.free_memory(source.device)
    limit = settings.memory_budget or free
    forecasts, shared = _predict(source, task, channel, steps, limit, min(limit, free))

    def deliver(result: Result) -> None:
        forecast = forecasts[result.case_id]
        data = shared.updated(_predicted(forecast) if isinstance(forecast, Forecast) else shared).updated(result.data)
        channel.deliver(result.model_copy(update={"data": data}))

    to_run: list[tuple[Case, Forecast]] = []
    for case in task.cases:
        forecast = forecasts[case.case_id]
        if isinstance(forecast, CaseFailed):
            deliver(forecast.result(case))
        elif not_run := _not_run(case, source, forecast, limit):
            deliver(not_run)
        else:
            to_run.append((case, forecast))
    if not to_run:
        return
    channel.working_on([to_run[0][0]])
    # Held from the first weight to the last step: the budget is one point's, so two models must never meet.
    with channel.exclusive():
        torch.set_num_threads(task.threads)
        real = runs.Runs(source, task, steps)
        for case, forecast in to_run:
            channel.working_on([case])
            print(f"predicted peak: {size_text(forecast.trace.peak)}")  # A crash leaves only the log.
            try:
                deliver(real.run(case, forecast.trace))
            except CaseFailed as failure:
                deliver(failure.result(case))
        del real


def _predict(
    source: Source, task: Task, channel: Channel, steps: Steps, limit: int, room: int
) -> tuple[dict[str, Forecast | CaseFailed], SweepData]:
    """The outcome for each case, and the figures that all of them share."""
    shared = SweepData(memory_budget_bytes=limit)
    try:
        _check_length(source)
        steps.enter(Stage.LOAD)
        forecaster = Forecaster(source, [case.batch_size or 1 for case in task.cases], steps, room)
    except CaseFailed as failure:
        return {case.case_id: failure for case in task.cases}, shared
    forecasts: dict[str, Forecast | CaseFailed] = {}
    for case in task.cases:
        channel.working_on([case])
        steps.enter(Stage.PREDICT)
        try:
            forecasts[case.case_id] = forecaster.at(case.batch_size or 1)
        except CaseFailed as failure:
            forecasts[case.case_id] = CaseFailed(failure.status, failure.stage, failure.detail)  # holds no frames
    if any(isinstance(forecast, Forecast) for forecast in forecasts.values()):
        with suppress(CaseFailed):  # It may trace a size that nobody asked for, whose failure is no result.
            shared = shared.updated(SweepData(largest_batch=forecaster.largest_batch(limit)))
    return forecasts, shared.updated(SweepData(prediction_allocated=forecaster.allocated))


def _check_length(source: Source) -> None:
    """Fake tensors have no positions to run out of, so a trace would accept any length."""
    entry, length = catalogue.entries("sweep").get(source.name), source.options.seq_len
    if entry and entry.max_seq_len and length and length > entry.max_seq_len:
        raise CaseFailed(Status.SKIPPED, Stage.PLAN, f"the model takes at most {entry.max_seq_len} tokens")


def _not_run(case: Case, source: Source, forecast: Forecast, limit: int) -> Result | None:
    if source.backend and (reason := skip_reason(source.backend.resolve(), source.options)):
        return case.result(Status.SKIPPED, Stage.PLAN, reason)
    if (peak := forecast.trace.peak) > limit:
        why = f"it needs {size_text(peak)}, and the memory budget is {size_text(limit)}"
        return case.result(Status.PREDICTED, Stage.PREDICT, f"not run: {why}")
    if source.settings.predict_only:
        return case.result(
            Status.PREDICTED, Stage.PREDICT, "not run: --predict-only", data=SweepData(predict_only=True)
        )
    return None


def _predicted(forecast: Forecast) -> SweepData:
    breakdown = {use.name.lower(): size for use, size in forecast.trace.breakdown().items()}
    return SweepData(predicted_peak_bytes=sum(breakdown.values()), breakdown=breakdown, prediction=forecast.method)
