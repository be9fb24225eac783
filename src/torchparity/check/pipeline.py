"""The one function that runs a check. Every command, the public API and the test suites call ``run_check``."""

import shlex
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from torchparity.backends import flat, stepping
from torchparity.backends.base import BaseBackend
from torchparity.backends.protocol import Prepared, Request
from torchparity.calls import saved, state
from torchparity.calls.quantity import Quantity
from torchparity.check import eager
from torchparity.check.backend_calls import BackendCalls
from torchparity.check.workspace import Workspace
from torchparity.common.files import near
from torchparity.comparisons import generation
from torchparity.comparisons.metrics.quality import Tally
from torchparity.comparisons.reference.reference import Reference
from torchparity.data import batches
from torchparity.models import loaded as loaded_models
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.decoding import Decoder
from torchparity.models.inputs import Calls
from torchparity.models.loaded import LoadedModel
from torchparity.models.target import Target
from torchparity.probes.search import Search
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import (
    GENERATED,
    QUANTISED,
    Accuracy,
    Case,
    Cause,
    CauseKind,
    Compilation,
    Result,
    Stage,
    Status,
)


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
    is_measured: bool = False  # Its metrics are known, so its speed matters even if it misses a requirement.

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
    loaded = loaded_models.prepare(built, options, backend.precision)
    has_data = options.data is not None or options.require
    return batches.attach(built, loaded, options, backend.input_shapes()) if has_data else loaded


class SharedModel:
    """A model that is loaded, and whose reference is built, once for any number of checks."""

    def __init__(self, load: Callable[[], LoadedModel]) -> None:
        self._load = load
        self._reference: Reference | CaseFailed | None = None
        self._search: Search | None = None
        self.loaded: LoadedModel | None = None

    def search(self, reference: Reference) -> Search:
        self._search = self._search or Search(reference)
        return self._search

    def reference(self, steps: Steps) -> Reference:
        """Raises ``CaseFailed`` every time, if the model gives no reference."""
        if self._reference is None:
            try:
                with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
                    self.loaded = self._load()
                self._reference = eager.build(self.loaded, steps)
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
    calls, seconds = None, 0.0
    try:
        reference = shared.reference(workspace.steps)

        def prepare() -> Prepared:
            return _prepare(backend, reference, request_for(reference, options, workspace), workspace.steps)

        start = workspace.clock()
        prepared = prepare()
        seconds = workspace.clock() - start
        calls = BackendCalls(reference, shared.search(reference), backend, prepared, prepare, workspace)
        outcome = _compare(calls, options)
    except CaseFailed as failure:
        outcome = Outcome.of(failure)
    if outcome.stage == Stage.EXPORT and shared.loaded and not backend.compiles_when_called:
        outcome.detail = flat.with_own_names(outcome.detail, list(shared.loaded.example.tensors()))
    outcome.cause = outcome.cause and _with_lacking(outcome.cause, backend)
    if calls:
        compilation = outcome.compilation or _compilation(calls.prepared)
        outcome.compilation = compilation.model_copy(update={"seconds": seconds + calls.first_call_seconds})
        outcome.prepared = calls.prepared
    return outcome


def _compilation(prepared: Prepared) -> Compilation:
    return Compilation(seconds=0, stats=prepared.stats(), aten_calls=prepared.aten_calls())


def _with_lacking(cause: Cause, backend: BaseBackend) -> Cause:
    return cause.model_copy(update={"lacking": backend.unsupported(cause) or ""})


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
        _shares_process=workspace.shares_process,
        _enter=workspace.steps.enter,
    )


def _prepare(backend: BaseBackend, reference: Reference, request: Request, steps: Steps) -> Prepared:
    """What the back end edits in the module stays in force for its calls. What a mere call changes is put back."""
    edits = state.WorkingCopy(request.module).applied if backend.may_edit_model else nullcontext
    with steps.attempt(Stage.EXPORT, Status.FAIL_TO_RUN), edits():
        start = state.Snapshot(request.module)
        try:
            generative = reference.loaded.generation
            call = stepping.prepare(backend, request, generative) if generative else backend.prepare(request)
        finally:
            start.restore(reference.changed if backend.may_edit_model else None)
        if not callable(call):
            raise TypeError(f"prepare() must return a function, not {type(call).__name__}")
    return replace(call if isinstance(call, Prepared) else Prepared(call), edits=edits)


def _compare(calls: BackendCalls, options: CaseOptions) -> Outcome:
    reference, comparison = calls.reference, calls.comparison
    calls.run_reference()
    # The search makes a compiler build further graphs, which say nothing about the model as it was given.
    compilation, fallback = _compilation(calls.prepared), calls.prepared.fallback()
    tally = Tally(reference.loaded, options.require, options.outputs, calls.prepared.lacks)
    if reference.loaded.data:
        calls.run_data(tally)
    calls.compare_draws()
    calls.run_search()
    comparison.notes |= dict.fromkeys(calls.prepared.notes)
    if reference.separable and not calls.backend.compiles_when_called:
        copies = ", ".join(reference.separable)
        note = f"exported with {copies} as separate tensors; given one twice, an exporter may read it once"
        comparison.notes[note] = None
    status, detail, accuracy = comparison.verdict(strict=options.strict)
    accuracy = accuracy.model_copy(update={"quality": tally.record()}) if tally.count else accuracy
    outcome = Outcome(status, Stage.COMPARE, detail, None, accuracy, compilation)
    causes = [_with_lacking(error.failure.cause, calls.backend) for error in calls.errors if error.failure.cause]
    errors = [text for cause in causes for text in cause.errors]
    if mismatch := comparison.first:  # A wrong answer is worse than an error, so it is what gets reported.
        differences = {str(name._replace(call=1)): kind for name, kind in comparison.differences.items()}
        outputs, answer = list(map(str, mismatch.wrong)), mismatch.answer
        outcome.cause = Cause(
            kind=CauseKind.WRONG_OUTPUT, outputs=outputs, differences=differences, other_errors=errors
        )
        outcome.wrong = next(iter(mismatch.wrong))
        if isinstance(decoder := calls.prepared.call, Decoder) and not options.require:
            with suppress(Exception), calls.prepared.edits(), calls.prepared.settings():  # Running free, it may raise.
                outcome.detail = generation.describe(reference, mismatch, decoder)
        if calls.prepared.is_quantised and not options.require:
            outcome.detail += _quantised_advice(calls.workspace.command, options, accuracy)
        elif answer.is_generated:
            _save_input(outcome, answer.name, answer.calls, bool(answer.resized), calls.workspace)
    elif calls.errors:
        error = calls.errors[0]
        accuracy = accuracy.model_copy(update={"failed_input": error.name})
        outcome = replace(Outcome.of(error.failure), accuracy=accuracy, compilation=compilation)
        outcome.cause = causes[0].model_copy(update={"other_errors": errors[1:]})
        if error.is_generated:
            _save_input(outcome, error.name, error.calls, error.is_resized, calls.workspace)
    elif status == Status.PASS and fallback:
        outcome = Outcome(Status.FAIL_TO_RUN, Stage.COMPILE, fallback.message, fallback, accuracy, compilation)
    elif options.require and accuracy.quality:
        met, why, missed = tally.verdict(accuracy.quality)
        if met != Status.PASS:
            cause = Cause(kind=CauseKind.WRONG_OUTPUT, differences=missed) if missed else None
            outcome = Outcome(met, Stage.COMPARE, why, cause, accuracy, compilation)
        outcome.is_measured = True
    return outcome


def _quantised_advice(command: str, options: CaseOptions, accuracy: Accuracy) -> str:
    has_scores = options.generate or any("logits" in each.name for each in accuracy.sample)
    asked = "kl<=0.01" if has_scores else "cosine>=0.98"
    examples = shlex.quote(options.data) if isinstance(options.data, str) else "EXAMPLES"
    how = f"{command} --data {examples} --require '{asked}'" if command else f"data=..., require='{asked}'"
    return f"{QUANTISED}, so it cannot match element by element. Judge it on real data: {how}"


def _save_input(outcome: Outcome, name: str, calls: Calls, is_resized: bool, workspace: Workspace) -> None:
    """Say that the failing input is not the user's own, where it is, and how to rule such inputs out."""
    assert outcome.accuracy
    outcome.detail = outcome.detail.rstrip(".") + GENERATED
    if workspace.saved_inputs:
        file = near(saved.save(workspace.saved_inputs(), name, calls).absolute())
        outcome.accuracy = outcome.accuracy.model_copy(update={"saved_input": file})
        outcome.detail += f", and saved it as {file}"
    remedy = "narrow the Axis" if is_resized else "say so with Target(valid=...), or turn the search off"
    outcome.detail += f". If the model never gets such an input, {remedy}"
