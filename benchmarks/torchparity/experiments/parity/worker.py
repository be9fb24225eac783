"""Running one model's cases: load it and build its reference once, then try each back end."""

import gc
import itertools
import shutil
import sys
from collections.abc import Callable
from typing import Any

import torch

from torchparity.backends import registry, trial
from torchparity.backends.base import Backend
from torchparity.backends.trial import Trial
from torchparity.experiments.parity import performance, subjects
from torchparity.experiments.parity.plan import OPERATORS
from torchparity.experiments.parity.settings import Settings
from torchparity.files import digest, safe_name
from torchparity.measure import devices
from torchparity.models import loading
from torchparity.results import store
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Case, Stage, Status
from torchparity.runner.channel import Channel, Task
from torchparity.verdict import reference as references
from torchparity.verdict.reference import Reference


def preflight(task: Task) -> dict[str, str | int]:
    settings = Settings.model_validate(task.settings)
    facts = devices.check(task.device)
    for spec in settings.backends.values():
        registry.check(spec, torch.device(task.device), settings.backend_names)
    for model in dict.fromkeys(case.model for case in task.cases if not case.suite):
        loading.check_name(settings.target(model).target)
    return facts


def create_backend(case: Case, settings: Settings) -> Backend:
    spec = settings.backends[case.backend]
    lossy = bool(settings.target(case.model).tolerance)
    return registry.create(spec, freezing="freezing" in case.variant, all_dynamic=case.shapes == "dynamic", lossy=lossy)


def run(task: Task, channel: Channel) -> None:
    settings, steps = Settings.model_validate(task.settings), Steps(channel.stage)
    torch.set_num_threads(task.shared_threads)
    devices.use(task.device)
    modules_before = set(sys.modules)
    cases = []
    for case in task.cases:
        if case.mode == "training" and (reason := trial.cannot_train(create_backend(case, settings))):
            channel.deliver(case.result(Status.SKIPPED, Stage.PLAN, reason))
        else:
            cases.append(case)
    if not cases:
        return
    channel.working_on(cases)
    facts: dict[str, Any] = {}
    attempt: Callable[..., Trial]
    try:
        with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
            if cases[0].suite == OPERATORS:
                from torchparity.experiments.parity.operators import PackedOperator

                operator = PackedOperator(cases[0], settings, task.device)
                subject, attempt = operator.subject(), operator.attempt
                facts = {"data": {"samples": len(operator.samples)}}
            else:
                subjects.refuse_if_too_large(cases[0], settings, task.memory)
                subject = subjects.load(cases[0], settings, task.device, {case.backend for case in cases})
                attempt = trial.attempt
                first = next(iter(subject.example.tensors().values()), torch.empty(()))
                facts = {"weights": subject.weights, "data": {"batch_size": len(first) if first.dim() else 0}}
                facts["sources"] = loading.local_sources(modules_before)
        reference = references.build(subject, steps)
    except CaseFailed as failure:
        for case in cases:
            channel.deliver(case.result(failure.status, failure.stage, failure.detail, **facts))
        return
    for _, group in itertools.groupby(cases, key=lambda case: case.backend):
        _run_backend(list(group), reference, attempt, facts, task, channel)
        gc.collect()


def _run_backend(
    cases: list[Case],
    reference: Reference,
    attempt: Callable[..., Trial],
    facts: dict[str, Any],
    task: Task,
    channel: Channel,
) -> None:
    """One export or compilation serves the accuracy case and the performance case."""
    settings, steps = Settings.model_validate(task.settings), Steps(channel.stage)
    channel.working_on(cases)
    # A session or a compiled graph keeps the thread count that it was made with.
    threads = task.threads if any(case.scenario == "performance" for case in cases) else task.shared_threads
    torch.set_num_threads(task.shared_threads if settings.backends[cases[0].backend].is_onnx else threads)
    folder = task.scratch / safe_name(cases[0].backend)
    backend = create_backend(cases[0], settings)
    outcome = attempt(backend, reference, steps, threads=threads, folder=folder, clock=channel.clock)
    if settings.backends[cases[0].backend].file and outcome.prepared:  # The plan knows only the graph's own file.
        weights = {str(file): digest(file) for file in outcome.prepared.files[1:]}
        facts = facts | {"sources": facts.get("sources", {}) | weights}
    if settings.keep_exports and any(folder.iterdir()):
        kept = f"{store.EXPORTS}/{safe_name(cases[0].case_id)}"
        shutil.copytree(folder, task.out / kept, dirs_exist_ok=True)
        facts = facts | {"data": facts["data"] | {"exports": kept}}
    for case in sorted(cases, key=lambda case: case.scenario):
        if case.scenario == "accuracy" or outcome.status != Status.PASS:
            channel.deliver(outcome.result(case, **facts))
            continue
        assert outcome.prepared
        try:
            with steps.attempt(Stage.TIMING, Status.FAIL_TO_RUN), channel.exclusive():
                torch.set_num_threads(threads)
                timed = performance.measure(reference, outcome.prepared, settings.repeat, threads)
            channel.deliver(outcome.result(case, performance=timed, **facts).model_copy(update={"stage": Stage.TIMING}))
        except CaseFailed as failure:
            channel.deliver(case.result(failure.status, failure.stage, failure.detail, **facts))
    shutil.rmtree(folder, ignore_errors=True)
