"""The one function that runs a check. Every command, the public API and the test suites call ``run_check``."""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from torchparity.backends import flat
from torchparity.backends.base import BaseBackend
from torchparity.backends.existing import FileBackend
from torchparity.backends.protocol import Prepared, Request
from torchparity.backends.registry import EXPORTERS
from torchparity.calls import state
from torchparity.calls.emulation import Emulation
from torchparity.calls.quantity import Kind
from torchparity.calls.working_copy import WorkingCopy
from torchparity.check import file_axes, lowering, other_forms, remedies, working_around
from torchparity.check.backend_calls import BackendCalls, with_missing_operator
from torchparity.check.judging import Judging
from torchparity.check.outcome import Outcome
from torchparity.check.search import Search
from torchparity.check.workspace import Workspace
from torchparity.common import collector
from torchparity.comparisons.reference import eager
from torchparity.comparisons.reference.reference import Reference
from torchparity.data import batches
from torchparity.models import loaded as loaded_models
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.loaded import LoadedModel
from torchparity.models.target import Target
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Stage, Status

_SMALL_MODEL = 2**26  # elements of its weights


def load(model: Built | Target, backend: BaseBackend, options: CaseOptions) -> LoadedModel:
    """Make a model ready for a back end, whose own tolerance takes the place of the target's."""
    built = model if isinstance(model, Built) else Built(model)
    if backend.tolerance:
        built = replace(built, target=backend.tolerance.applied_to(built.target))
    original = None
    if lowering.is_lowered_by_dtype(built, backend, options):
        in_float32 = functools.partial(_load, built, backend, replace(options, dtype="float32"))
        original = lowering.Original(built.target.module, options.dtype, in_float32)
    return replace(lowering.as_stated(_load(built, backend, options), backend, options), original=original)


def _load(built: Built, backend: BaseBackend, options: CaseOptions) -> LoadedModel:
    loaded = loaded_models.prepare(built, options)
    if isinstance(backend, FileBackend):  # The data is fitted to a file, and any other back end to the data.
        loaded = file_axes.narrow(built, loaded, backend.free_dims)
        loaded = loaded_models.cut_short(loaded, backend.largest_size)
    has_data = options.data is not None or options.require
    shapes = backend.input_shapes() if isinstance(backend, FileBackend) else None
    if has_data:
        loaded = batches.attach(built, loaded, options, shapes)
    if isinstance(backend, FileBackend) and backend.varies_sizes(options) and built.target.probes:
        loaded = file_axes.attach(built, loaded, backend.free_dims(loaded))
    return loaded_models.cut_short(loaded, backend.largest_size)


class SharedModel:
    """A model that is loaded, and whose reference is built, once for any number of checks."""

    def __init__(self, load: Callable[[], LoadedModel]) -> None:
        self._load = load
        self._search: Search | None = None
        self._failure: CaseFailed | None = None
        self.loaded: LoadedModel | None = None

    def load(self, steps: Steps) -> LoadedModel:
        """Raises ``CaseFailed`` every time, if the model does not load."""
        with self._failing_for_good():
            if self.loaded is None:
                with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
                    self.loaded = self._load()
        return self.loaded

    def search(self, steps: Steps) -> Search:
        """Likewise, if the model gives no reference."""
        loaded = self.load(steps)
        with self._failing_for_good():
            if self._search is None:
                self._search = Search(eager.build(loaded, steps), steps)
        return self._search

    @contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        if self._failure:
            raise self._failure
        try:
            yield
        except CaseFailed as failure:
            self._failure = failure
            raise

    def reference(self, steps: Steps) -> Reference:
        return self.search(steps).reference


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
        search = shared.search(workspace.steps)
        with workspace.steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD) if backend.workaround else nullcontext():
            backend = backend.with_workaround()
        reference = search.reference
        workspace.make_room(reference, backend, workspace.steps)

        def prepare() -> Prepared:
            request = request_for(reference, options, workspace, takes_size_one=backend.base in EXPORTERS)
            return prepare_backend(backend, reference, request, workspace.steps)

        start = workspace.clock()
        calls = BackendCalls(reference, backend, prepare(), prepare, workspace)
        seconds = workspace.clock() - start
        outcome = _judge(search, calls, options)
    except CaseFailed as failure:
        outcome = Outcome.of(with_missing_operator(failure))
    if outcome.stage == Stage.EXPORT and shared.loaded and not backend.compiles_when_called:
        outcome.detail = flat.with_own_names(outcome.detail, list(shared.loaded.example.tensors()))
    if shared.loaded and _exports(backend) and not isinstance(backend, FileBackend):
        remedies.tell_of_small_sizes(outcome, shared.loaded.axes, were_kept=backend.base in EXPORTERS)
    if shared.loaded and shared.loaded.is_recorded:
        remedies.tell_of_recorded_axes(outcome, shared.loaded.axes)
    if calls:
        compilation = outcome.compilation or calls.prepared.compilation()
        outcome.compilation = compilation.model_copy(update={"seconds": seconds + calls.first_call_seconds})
        outcome.prepared, outcome.reached = calls.prepared, calls.prepared.reached
    return outcome


def _exports(backend: BaseBackend) -> bool:
    return not (backend.compiles_when_called or backend.is_handwritten)


def _judge(search: Search, calls: BackendCalls, options: CaseOptions) -> Outcome:
    # Frozen buffers are copies, with which no output can share memory.
    effects = [kind for kind in calls.backend.side_effects if not (options.freezing and kind == Kind.ALIAS)]
    judging = Judging(search, calls, effects)
    checklist = judging.run(strict=options.strict)
    accuracy = other_forms.judge(judging, checklist) or judging.accuracy(checklist)
    accuracy, variant = other_forms.judge_variants(judging, checklist, accuracy)
    outcome, deciding = checklist.decide(), checklist.deciding()
    outcome.accuracy, outcome.compilation = accuracy, judging.compilation
    outcome.loop, outcome.variant = judging.sides.loop, variant
    if calls.backend.is_handwritten:
        remedies.tell_of_unwritten_memory(outcome)
    if outcome.status == Status.FAIL_ACCURACY and calls.prepared.pairing:
        remedies.append(outcome, calls.prepared.pairing)
    if outcome.wrong and calls.prepared.is_quantised and not options.require:
        remedies.suggest_metrics(outcome, calls.workspace.command, options)
    elif deciding and deciding.trial:
        is_exported = outcome.wrong and _exports(calls.backend)
        remedy = remedies.for_repeated_tensor(search.reference.loaded.example, deciding.trial) if is_exported else ""
        remedy = remedy or remedies.for_file_axes(search.reference.loaded, deciding.trial)
        if deciding.trial.proposal.is_generated:
            remedies.save_input(outcome, deciding.trial, calls.workspace, remedy)
        elif remedy:
            remedies.append(outcome, remedy)
        elif _is_own_export(calls.backend, outcome):
            remedies.tell_of_unlike_input(outcome, search.reference.loaded, deciding.trial)
    return outcome


def _is_own_export(backend: BaseBackend, outcome: Outcome) -> bool:
    """Whether what failed was made here for the example. A user's code may be no export, unless it refuses an input."""
    if not _exports(backend) or isinstance(backend, FileBackend):
        return False
    return outcome.status == Status.FAIL_TO_RUN or bool(outcome.wrong and not backend.may_edit_model)


def request_for(
    reference: Reference, options: CaseOptions, workspace: Workspace, *, takes_size_one: bool = False
) -> Request:
    """A user's example is exported as it was given, with whatever faults that brings into their own export."""
    loaded = reference.loaded
    again = [] if loaded.weights == "user" else reference.separable
    example = loaded.example.clone().substitute(lambda name, tensor: tensor.clone() if name in again else tensor)
    for bound in loaded.axes:
        if takes_size_one and bound.given_size is not None:
            example = bound.resize(example, bound.given_size)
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
        _largest_sizes=loaded.largest_dims(),
        _autocast_dtype=loaded.autocast_dtype,
        _options=options,
        _states_loss=loaded.states_loss,
        _draws=reference.random_state is not None,
        _reference=reference,
        _has_varying_integers=loaded.has_varying_integers(),
        _shares_process=workspace.shares_process,
        _emulation=Emulation() if torch.finfo(loaded.precision).bits == 16 else None,
        _enter=workspace.steps.enter,
    )


def prepare_backend(backend: BaseBackend, reference: Reference, request: Request, steps: Steps) -> Prepared:
    """What the back end edits in the module stays in force for its calls. What a mere call changes is put back."""
    is_edited = backend.may_edit_model or backend._workaround.rewrite
    edits = WorkingCopy(request.module).applied if is_edited else nullcontext
    notes = []
    with steps.attempt(Stage.EXPORT, Status.FAIL_TO_RUN), edits():
        request = working_around.apply(backend, request, reference.loaded)
        try:
            call = _call_prepare(backend, reference, request)
        except Exception as error:
            is_export = not (backend.may_edit_model or backend.compiles_when_called)
            if not (is_export and _is_about_gradients(error)):
                raise
            steps.enter(Stage.EXPORT)
            with torch.no_grad():
                call = _call_prepare(backend, reference, request)
            notes.append("the export raises an error unless it is made under torch.no_grad(), as it was here")
        if not callable(call):
            raise TypeError(f"prepare() must return a function, not {type(call).__name__}")
    prepared = call if isinstance(call, Prepared) else Prepared(call)

    @contextmanager
    def settings() -> Iterator[None]:
        with edits(), prepared.settings():
            yield

    emulation = request._emulation or prepared.emulation
    return replace(prepared, settings=settings, notes=[*prepared.notes, *notes], emulation=emulation)


def _call_prepare(backend: BaseBackend, reference: Reference, request: Request) -> Callable[..., Any]:
    start, generation = state.Snapshot(request.module), reference.loaded.generation
    is_small = sum(weight.numel() for weight in state.weights(request.module)) < _SMALL_MODEL
    try:
        with collector.seldom() if is_small else nullcontext():
            return backend.prepare_generation(request, generation) if generation else backend.prepare(request)
    finally:
        start.restore(reference.changed if backend.may_edit_model else None)


def _is_about_gradients(error: BaseException) -> bool:
    """As when the model calls ``numpy()`` on a result, or writes to a parameter."""
    return "requires grad" in "".join(traceback.format_exception(error))
