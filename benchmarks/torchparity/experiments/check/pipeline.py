"""The one function that runs a check. Every command, the public API and the test suites call ``run_check``."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchparity.backends.base import BaseBackend
from torchparity.backends.protocol import Prepared, Request
from torchparity.models import loaded as loaded_models
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.loaded import LoadedModel
from torchparity.models.target import Target
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Accuracy, Case, Cause, CauseKind, Compilation, Result, Stage, Status
from torchparity.verdict import reference as references
from torchparity.verdict import state
from torchparity.verdict.comparison import Comparison
from torchparity.verdict.quantity import Quantity
from torchparity.verdict.reference import EXAMPLE, Reference


@dataclass(frozen=True)
class Workspace:
    """Where and how a check runs. Nothing here changes what is checked."""

    folder: Path  # for the back end's files
    threads: int = 1
    steps: Steps = field(default_factory=Steps)
    clock: Callable[[], float] = time.perf_counter
    # Given an input's name and the back end's function, the function to call in its place.
    wrap_call: Callable[[str, Callable[..., Any]], Callable[..., Any]] = lambda name, call: call


@dataclass
class Outcome:
    status: Status
    stage: Stage
    detail: str = ""
    cause: Cause | None = None
    accuracy: Accuracy | None = None
    compilation: Compilation | None = None
    # These are not stored.
    wrong: Quantity | None = None  # the first quantity that differs
    error: BaseException | None = None
    prepared: Prepared | None = None

    @classmethod
    def of(cls, failure: CaseFailed) -> "Outcome":
        return cls(failure.status, failure.stage, failure.detail, failure.cause, error=failure.__cause__)

    def result(self, case: Case, **more: object) -> Result:
        recorded = {"cause": self.cause, "accuracy": self.accuracy, "compilation": self.compilation}
        return case.result(self.status, self.stage, self.detail, **recorded, **more)


def load(model: Built | Target, backend: BaseBackend, options: CaseOptions) -> LoadedModel:
    """Make a model ready for a back end, whose own tolerance takes the place of the target's."""
    built = model if isinstance(model, Built) else Built(model)
    if backend.tolerance:
        built = replace(built, target=backend.tolerance.applied_to(built.target))
    return loaded_models.prepare(built, options, backend.precision)


class SharedModel:
    """A model that is loaded, and whose reference is built, once for any number of checks."""

    def __init__(self, load: Callable[[], LoadedModel]) -> None:
        self._load = load
        self._reference: Reference | CaseFailed | None = None
        self.loaded: LoadedModel | None = None

    def reference(self, steps: Steps) -> Reference:
        """Raises ``CaseFailed`` every time, if the model gives no reference."""
        if self._reference is None:
            try:
                with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
                    self.loaded = self._load()
                self._reference = references.build(self.loaded, steps)
            except CaseFailed as failure:
                self._reference = failure
        if isinstance(self._reference, CaseFailed):
            raise self._reference
        return self._reference


def skip_reason(backend: BaseBackend, options: CaseOptions) -> str | None:
    return "this back end runs inference only" if options.training and not backend.supports_training else None


def run_check(
    model: Target | Built | SharedModel, backend: BaseBackend, options: CaseOptions, workspace: Workspace
) -> Outcome:
    """Export or compile a model once, run it on each of the reference's inputs, and compare the answers."""
    if reason := skip_reason(backend, options):
        return Outcome(Status.SKIPPED, Stage.PLAN, reason)
    shared = model if isinstance(model, SharedModel) else SharedModel(lambda: load(model, backend, options))
    prepared, seconds = None, list[float]()
    try:
        reference = shared.reference(workspace.steps)
        request = request_for(reference, options, workspace)
        start = workspace.clock()
        prepared = _prepare(backend, request, workspace.steps)
        seconds.append(workspace.clock() - start)
        outcome = _compare(reference, backend, prepared, workspace, seconds)
    except CaseFailed as failure:
        outcome = Outcome.of(failure)
        if failure.cause and (lacking := backend.unsupported(failure.cause)):
            outcome.cause = failure.cause.model_copy(update={"lacking": lacking})
    if prepared:
        outcome.compilation, outcome.prepared = Compilation(seconds=sum(seconds), stats=prepared.stats()), prepared
    return outcome


def request_for(reference: Reference, options: CaseOptions, workspace: Workspace) -> Request:
    loaded = reference.loaded
    # Given one tensor twice, an exporter writes a graph that reads only one of the two inputs.
    again = reference.separable
    example = loaded.example.clone().substitute(lambda name, tensor: tensor.clone() if name in again else tensor)
    workspace.folder.mkdir(parents=True, exist_ok=True)
    return Request(
        module=loaded.module,
        args=example.args,
        kwargs=example.kwargs,
        dynamic_axes=loaded.dynamic_dims(),
        device=loaded.device,
        training=loaded.training,
        threads=workspace.threads,
        folder=workspace.folder,
        _example_output=reference.example_output,
        _autocast_dtype=loaded.autocast_dtype,
        _options=options,
        _states_loss=loaded.states_loss,
        _enter=workspace.steps.enter,
    )


def _prepare(backend: BaseBackend, request: Request, steps: Steps) -> Prepared:
    with steps.attempt(Stage.EXPORT, Status.FAIL_TO_RUN), state.restored(request.module):
        call = backend.prepare(request)
        if not callable(call):
            raise TypeError(f"prepare() must return a function, not {type(call).__name__}")
    return call if isinstance(call, Prepared) else Prepared(call)


def _compare(
    reference: Reference, backend: BaseBackend, prepared: Prepared, workspace: Workspace, build_seconds: list[float]
) -> Outcome:
    """Adds the time of a first call that compiles to ``build_seconds``."""
    steps, comparison = workspace.steps, Comparison(reference, backend.side_effects, prepared.lacks)
    for answer in reference.answers:
        if answer.resized and answer.resized[1] < backend.smallest_size:
            continue
        compiling = backend.compiles_when_called and answer.name == EXAMPLE
        context = "" if answer.name == EXAMPLE else f"on input '{answer.name}'"
        with steps.attempt(Stage.COMPILE if compiling else Stage.RUN, Status.FAIL_TO_RUN, context), prepared.settings():
            if reference.writes_to_buffers:
                prepared.reset()
            start = workspace.clock()
            got = reference.observe(workspace.wrap_call(answer.name, prepared.call), answer.calls)
            build_seconds += [workspace.clock() - start] if compiling else []
        with steps.attempt(Stage.COMPARE, Status.FAIL_TO_RUN, "comparing the outputs"):
            if not comparison.accepts(answer, got):
                break
    status, detail, accuracy = comparison.verdict()
    notes = [*accuracy.notes, *prepared.notes]
    if reference.separable and not backend.compiles_when_called:
        copies = ", ".join(reference.separable)
        notes.append(f"exported with {copies} as separate tensors; given one twice, an exporter may read it once")
    accuracy = accuracy.model_copy(update={"notes": notes})
    if status == Status.PASS and (cause := prepared.fallback()):
        return Outcome(Status.FAIL_TO_RUN, Stage.COMPILE, cause.message, cause, accuracy)
    wrong = list(comparison.wrong)
    cause = Cause(kind=CauseKind.WRONG_OUTPUT, outputs=list(map(str, wrong))) if wrong else None
    return Outcome(status, Stage.COMPARE, detail, cause, accuracy, wrong=next(iter(wrong), None))
