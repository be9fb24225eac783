"""Running one model's cases: load it and build its reference once, then check each back end."""

import gc
import itertools
import shlex
import shutil
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchparity.backends import registry
from torchparity.backends.base import BaseBackend
from torchparity.backends.existing import FileBackend, FreeDim
from torchparity.check import pipeline
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import SharedModel
from torchparity.check.workspace import Workspace
from torchparity.common.files import digest, safe_name
from torchparity.common.flags import Variant
from torchparity.data.readers import Source
from torchparity.hardware import devices
from torchparity.models import loading, names
from torchparity.models.built import Samples
from torchparity.models.case_options import CaseOptions
from torchparity.models.loaded import CASTS, LoadedModel
from torchparity.models.suites import registry as suites
from torchparity.models.suites.catalogue import USUAL_SEQ_LEN
from torchparity.results import folders
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.payloads import CheckData
from torchparity.results.record import Case, Stage, Status
from torchparity.runner.channel import Channel, Task
from torchparity.runner.forkserver import CopyOfThisProcess
from torchparity.runner.isolated import Isolated
from torchparity.workflows.check import performance, room, samples
from torchparity.workflows.check.settings import Settings

_LARGE_MODEL = 2**26  # parameters


def preflight(task: Task) -> dict[str, str | int]:
    settings = Settings.model_validate(task.settings)
    facts = devices.check(task.device)
    for backend in settings.backends.values():
        registry.preflight(backend, torch.device(task.device), settings.backend_names)
    for model in dict.fromkeys(settings.model_name(case) for case in task.cases if not case.suite):
        loading.check_name(model)
    for case in task.cases:
        is_library_model = bool(case.suite or names.split(settings.model_name(case)).library)
        settings.backends[case.backend].check_case(CaseOptions.of(case), is_library_model=is_library_model)
    for spec in {
        options.data: options for case in task.cases if (options := settings.options(case, task.device)).data
    }.values():
        if Path(spec.data).exists():
            Source(Path(spec.data), spec.columns, spec.label_column, spec.encoding).check()
    return facts


def fingerprint(task: Task) -> str:
    """For ``--resume``: the hash that a model has now."""
    torch.set_num_threads(task.shared_threads)
    return loading.current_fingerprint(task.settings["source"], task.settings["seed"])


def load(case: Case, backend: BaseBackend, task: Task, numbers: Sequence[int] = ()) -> LoadedModel:
    """A case's model, or its samples of these numbers. One that cannot fit in memory is refused before it is built."""
    settings, suite = Settings.model_validate(task.settings), suites.get(case.suite)
    options = settings.options(case, task.device)
    options = replace(options, for_fusion=backend.fuses)
    if isinstance(backend, FileBackend):
        takes, gives = frozenset(backend.input_names()), frozenset(backend.output_names())
        options = replace(options, wanted_inputs=takes, wanted_outputs=gives)
    if isinstance(backend, FileBackend) and not options.generate:
        options = _at_fixed_sizes(options, case, backend)
    parameters = suite.count_parameters(settings.model_name(case), options)
    if parameters >= _LARGE_MODEL and options.dtype in CASTS and not backend.ships_a_copy:
        options = replace(options, built_in=options.dtype)
    room.refuse_to_build(parameters, options, task.memory)
    loading.seed_everything(options.seed)
    built = suite.load(settings.model_name(case), options)
    if numbers and built.samples:
        built = built.samples.pack([built.samples.numbers.index(number) for number in numbers])
    return pipeline.load(replace(built, target=settings.target(case.model).applied_to(built.target)), backend, options)


def _at_fixed_sizes(options: CaseOptions, case: Case, backend: FileBackend) -> CaseOptions:
    """A library's model gets a batch and a sequence length that the file takes, unless a flag gives them."""
    shapes = backend.input_ranges()
    first, tokens = next(iter(shapes.values()), ()), shapes.get("input_ids", ())
    if first and not case.batch_size:
        options = replace(options, batch_size=_instead_of(options.batch_size, first[0]) or options.batch_size)
    if len(tokens) == 2 and not options.seq_len:
        options = replace(options, seq_len=_instead_of(USUAL_SEQ_LEN, tokens[1]))
    return options


def _instead_of(usual: int, size: int | FreeDim | None) -> int | None:
    """None where the file's range holds the usual size."""
    if isinstance(size, FreeDim):
        return None if size.nearest(usual) == usual else size.nearest(usual)
    return size


def run(task: Task, channel: Channel) -> None:
    if task.after_crash:
        with closing(Isolated(CopyOfThisProcess(task.scratch), on_stage=channel.stage)) as child:
            _run(task, channel, child)
    else:
        _run(task, channel, None)


def _run(task: Task, channel: Channel, child: Isolated | None) -> None:
    settings = Settings.model_validate(task.settings)
    torch.set_num_threads(task.shared_threads)
    devices.use(task.device)
    backends = {case.backend: settings.backends[case.backend].resolve() for case in task.cases}
    cases = []
    for case in task.cases:
        reason = suites.get(case.suite).skip_reason(case.model)
        if reason := reason or pipeline.skip_reason(backends[case.backend], CaseOptions.of(case)) or "":
            channel.deliver(case.result(Status.SKIPPED, Stage.PLAN, reason))
        else:
            cases.append(case)
    if not cases:
        return
    model = SharedModel(lambda: load(cases[0], backends[cases[0].backend], task))
    channel.working_on(cases)
    with suppress(CaseFailed):  # If the model itself crashes or hangs, that ends all of these cases at once.
        cases = _those_that_fit(cases, model.load(Steps(channel.stage)), backends, task, channel)
        if cases:
            model.reference(Steps(channel.stage))
    facts: dict[str, Any] = {"data": CheckData(), "sources": {}}
    if loaded := model.loaded:
        first = next(iter(loaded.example.tensors().values()), torch.empty(()))
        sizes = (
            {"samples": len(loaded.samples.names)}
            if loaded.samples
            else {"batch_size": len(first) if first.dim() else 0}
        )
        facts |= {"weights": loaded.weights, "data": CheckData(**sizes)}
    if child and loaded and loaded.samples:
        for case in cases:
            channel.working_on([case])
            channel.deliver(_sample_by_sample(case, loaded.samples, task, child).result(case, **facts))
        return
    space = room.Room()
    for name, group in itertools.groupby(cases, key=lambda case: case.backend):
        _run_backend(list(group), model, space, backends[name], dict(facts), task, channel)
        if not task.keeps_process:  # A small job has no large tensors to free, and this would take a tenth of its time.
            gc.collect()


def _those_that_fit(
    cases: list[Case], loaded: LoadedModel, backends: dict[str, BaseBackend], task: Task, channel: Channel
) -> list[Case]:
    """The others get their result here."""
    fitting = []
    for case in cases:
        try:
            room.refuse_to_check(loaded, backends[case.backend], task.memory)
            fitting.append(case)
        except CaseFailed as failure:
            channel.deliver(failure.result(case))
    return fitting


def _sample_by_sample(case: Case, packed: Samples, task: Task, child: Isolated) -> Outcome:
    """In a child process, so that a sample which kills it hides no other."""

    def check(numbers: Sequence[int]) -> Outcome:
        try:
            outcome: Outcome = child.call(_check_samples, case, task, numbers)
        except CaseFailed as death:
            print(child.last_output.decode(errors="replace"))
            return Outcome.of(death)
        return outcome

    return samples.attribute(check(()), packed, lambda part: check(part.samples.numbers if part.samples else ()))


def _check_samples(channel: Channel, case: Case, task: Task, numbers: Sequence[int]) -> Outcome:
    settings = Settings.model_validate(task.settings)
    torch.set_num_threads(task.shared_threads)
    devices.use(task.device)
    backend = settings.backends[case.backend].resolve()
    workspace = Workspace(task.scratch / "part", task.shared_threads, Steps(channel.stage, verbose=False))
    model = SharedModel(lambda: load(case, backend, task, numbers))
    return pipeline.run_check(model, backend, settings.options(case, task.device), workspace).detached()


def _command(case: Case, backend: BaseBackend) -> str:
    chosen = (
        [f"--{backend.flag}", str(backend.file)] if isinstance(backend, FileBackend) else ["--backend", case.backend]
    )
    model = ["--suite", case.suite, "--model", case.model] if case.suite else [case.model]
    variant: dict[str, Any] = case.variant
    return shlex.join(["torchparity", "check", *model, *chosen, *Variant(**variant).flags()])


def _run_backend(
    cases: list[Case],
    model: SharedModel,
    space: room.Room,
    backend: BaseBackend,
    facts: dict[str, Any],
    task: Task,
    channel: Channel,
) -> None:
    """One export or compilation serves the accuracy case and the performance case."""
    settings = Settings.model_validate(task.settings)
    options = settings.options(cases[0], task.device)
    channel.working_on(cases)
    # A session or a compiled graph keeps the thread count that it was made with.
    threads = task.threads if any(case.scenario == "performance" for case in cases) else task.shared_threads
    torch.set_num_threads(threads if backend.is_compiler or backend.may_edit_model else task.shared_threads)
    workspace = Workspace(task.scratch / safe_name(cases[0].backend), threads, Steps(channel.stage), channel.clock)
    workspace = replace(workspace, make_room=space.make, count_inputs=channel.count_inputs)
    workspace = replace(workspace, saved_inputs=lambda: task.out / folders.INPUTS, command=_command(cases[0], backend))
    outcome = pipeline.run_check(model, backend, options, workspace)
    if model.loaded and model.loaded.samples:
        parts = replace(workspace, steps=workspace.steps.quiet(), folder=task.scratch / "part")
        outcome = samples.attribute(
            outcome, model.loaded.samples, lambda part: pipeline.run_check(part, backend, options, parts)
        )
    # The plan knows an existing file, but not the files of weights that it names.
    files = outcome.prepared.files if outcome.prepared else []
    facts["sources"] = facts["sources"] | {str(f): digest(f) for f in files if f != getattr(backend, "path", None)}
    if files:
        facts["data"] = facts["data"].updated(CheckData(file_bytes=sum(file.stat().st_size for file in files)))
    if backend.is_handwritten:
        facts["data"] = facts["data"].updated(CheckData(is_candidate=True))
    if settings.keep_exports and any(workspace.folder.glob("*")):
        kept = folders.exports_name(cases[0].case_id)
        shutil.copytree(workspace.folder, task.out / kept, dirs_exist_ok=True)
        facts["data"] = facts["data"].updated(CheckData(exports=kept))
    for case in sorted(cases, key=lambda case: case.scenario):
        if case.scenario == "accuracy" or not outcome.is_worth_timing:
            channel.deliver(outcome.result(case, **facts))
            continue
        assert outcome.prepared
        if reason := outcome.prepared.why_not_timed():
            channel.deliver(case.result(Status.SKIPPED, Stage.TIMING, reason, **facts))
            continue
        try:
            with workspace.steps.attempt(Stage.TIMING, Status.FAIL_TO_RUN), channel.exclusive() as turns:
                torch.set_num_threads(threads)
                space.bring_back()
                timed = performance.measure(
                    model.reference(workspace.steps),
                    outcome.prepared,
                    settings.repeat,
                    threads,
                    turns,
                    channel.give_way,
                    outcome.loop,
                    is_handwritten=backend.is_handwritten,
                )
            stage = Stage.TIMING if outcome.status == Status.PASS else outcome.stage
            channel.deliver(replace(outcome, stage=stage).result(case, performance=timed, **facts))
        except CaseFailed as failure:
            channel.deliver(Outcome.of(failure).result(case, **facts))
    shutil.rmtree(workspace.folder, ignore_errors=True)
