"""Judging a part with the verdict of ``check``, and keeping the outcome in the journal."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchparity.backends import trial
from torchparity.backends.base import Backend, Prepared
from torchparity.explain import frames
from torchparity.explain.journal import Journal, Outcome
from torchparity.explain.parts import Part
from torchparity.models.inputs import Inputs
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Stage, Status
from torchparity.verdict.observe import GRADIENT, Observation
from torchparity.verdict.reference import Reference


class _Steps(Steps):
    """Keeps the exception, of which a trial keeps only the text."""

    error: BaseException | None = None

    @contextmanager
    def attempt(self, stage: Stage, status: Status, context: str = "") -> Iterator[None]:
        try:
            with super().attempt(stage, status, context):
                yield
        except CaseFailed as failure:
            self.error = failure.__cause__
            raise


class _Watched(Reference):
    """Notes which input is running and in which direction, since a crash will not say."""

    def __init__(self, reference: Reference, journal: Journal) -> None:
        super().__init__(**vars(reference))
        self._journal = journal

    def observe(self, call: Callable[..., Any], inputs: Inputs) -> Observation:
        name = next(answer.name for answer in self.answers if answer.inputs is inputs)

        def noted(*args: Any, **kwargs: Any) -> Any:
            self._journal.note(input=name, backward=False)
            output = call(*args, **kwargs)
            self._journal.note(backward=self.subject.training)
            return output

        return super().observe(noted, inputs)


@dataclass
class Trials:
    journal: Journal
    backend: Backend
    threads: int
    folder: Path  # holds the files of the latest trial

    def of(self, part: Part, variant: str = "", backend: Backend | None = None) -> Outcome:
        key = f"{part.name}, {variant}" if variant else part.name
        return self.journal.ask(key, lambda: self.run(lambda: part.reference, backend)[0])

    def run(self, build: Callable[[], Reference], backend: Backend | None = None) -> tuple[Outcome, Prepared | None]:
        """One trial, inside ``journal.ask``."""
        steps = _Steps(lambda stage: self.journal.note(stage=stage))
        try:
            with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
                reference = _Watched(build(), self.journal)
        except CaseFailed as failure:
            return Outcome(status=failure.status, stage=failure.stage, detail=failure.detail), None
        shutil.rmtree(self.folder, ignore_errors=True)
        done = trial.attempt(backend or self.backend, reference, steps, threads=self.threads, folder=self.folder)
        progress, output = self.journal.progress, done.accuracy.failed_output if done.accuracy else None
        outcome = Outcome(
            status=done.status,
            stage=done.stage,
            detail=done.detail,
            input=progress.input,
            output=output,
            backward=output.startswith(GRADIENT) if output else progress.backward,
            raised_at=frames.raised_at(steps.error),
        )
        return outcome, done.prepared
