"""One back end against one reference. The commands, the test suites and the public API all come here."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torchparity.backends.base import Backend, Prepared, Request
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Accuracy, Case, Compilation, Result, Stage, Status
from torchparity.verdict import state
from torchparity.verdict.judge import Judge
from torchparity.verdict.reference import EXAMPLE, Reference


@dataclass
class Trial:
    status: Status
    stage: Stage
    detail: str = ""
    accuracy: Accuracy | None = None
    compilation: Compilation | None = None
    prepared: Prepared | None = None

    def result(self, case: Case, **more: object) -> Result:
        recorded = {"accuracy": self.accuracy, "compilation": self.compilation}
        return case.result(self.status, self.stage, self.detail, **recorded, **more)


def cannot_train(backend: Backend) -> str | None:
    """Why a back end's training cases are skipped, if they are."""
    return None if getattr(backend, "supports_training", False) else "this back end runs inference only"


def request_for(reference: Reference, steps: Steps, *, threads: int, folder: Path) -> Request:
    subject = reference.subject
    # Given one tensor twice, an exporter writes a graph that reads only one of the two inputs.
    again = reference.separable
    example = subject.example.clone().substitute(lambda name, tensor: tensor.clone() if name in again else tensor)
    folder.mkdir(parents=True, exist_ok=True)
    return Request(
        module=subject.module,
        args=example.args,
        kwargs=example.kwargs,
        dynamic_axes=subject.dynamic_dims(),
        device=subject.device,
        training=subject.training,
        threads=threads,
        folder=folder,
        _example_output=reference.example_output,
        _autocast_dtype=subject.autocast_dtype,
        _enter=steps.enter,
    )


def attempt(
    backend: Backend,
    reference: Reference,
    steps: Steps,
    *,
    threads: int,
    folder: Path,
    needs_response: bool = True,
    clock: Callable[[], float] = time.perf_counter,
) -> Trial:
    """Prepare the model once, run it on each of the reference's inputs, and judge the answers."""
    request = request_for(reference, steps, threads=threads, folder=folder)
    start = clock()
    try:
        with steps.attempt(Stage.EXPORT, Status.FAIL_TO_RUN), state.restored(request.module):
            call = backend.prepare(request)
            if not callable(call):
                raise TypeError(f"prepare() must return a function, not {type(call).__name__}")
    except CaseFailed as failure:
        return Trial(failure.status, failure.stage, failure.detail)
    prepared = call if isinstance(call, Prepared) else Prepared(call)
    seconds = clock() - start
    judge = Judge(reference, prepared.keeps_effects, needs_response, prepared.lacks)
    try:
        for answer in reference.answers:
            if answer.resized and answer.resized[1] < prepared.smallest_size:
                continue
            compiling = prepared.compiles_when_called and answer.name == EXAMPLE
            context = "" if answer.name == EXAMPLE else f"on input '{answer.name}'"
            stage = Stage.COMPILE if compiling else Stage.RUN
            with steps.attempt(stage, Status.FAIL_TO_RUN, context), prepared.settings():
                start = clock()
                got = reference.observe(prepared.call, answer.inputs)
                seconds += clock() - start if compiling else 0.0
            with steps.attempt(Stage.COMPARE, Status.FAIL_TO_RUN, "comparing the outputs"):
                if not judge.accepts(answer, got):
                    break
        status, detail, accuracy = judge.verdict()
        notes = [*accuracy.notes, *prepared.notes]
        if reference.separable and not prepared.compiles_when_called:
            copies = ", ".join(reference.separable)
            notes.append(f"exported with {copies} as separate tensors; given one twice, an exporter may read it once")
        accuracy = accuracy.model_copy(update={"notes": notes})
        trial = Trial(status, Stage.COMPARE, detail, accuracy)
        if status == Status.PASS and (why := prepared.fallback()):
            trial = Trial(Status.FAIL_TO_RUN, Stage.COMPILE, why, accuracy)
    except CaseFailed as failure:
        trial = Trial(failure.status, failure.stage, failure.detail)
    trial.compilation, trial.prepared = Compilation(seconds=seconds, stats=prepared.stats()), prepared
    return trial
