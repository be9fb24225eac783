"""Checking a part with the pipeline of ``check``, and keeping the outcome in the journal."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchparity.backends import registry
from torchparity.backends.base import BaseBackend
from torchparity.backends.diagnosis import Rerun, Rerunner
from torchparity.backends.protocol import Backend
from torchparity.backends.workaround import Change
from torchparity.calls import saved
from torchparity.calls.quantity import Kind
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import SharedModel, run_check
from torchparity.check.workspace import Workspace
from torchparity.common.files import write_text
from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Calls
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Stage, Status
from torchparity.workflows.explain import frames
from torchparity.workflows.explain.journal import Journal
from torchparity.workflows.explain.parts import Part
from torchparity.workflows.explain.record import WORKAROUND


@dataclass
class Checks:
    journal: Journal
    backend: BaseBackend
    options: CaseOptions
    threads: int
    folder: Path  # holds the files of the latest check

    def of(self, part: Part, label: str = "", backend: BaseBackend | Change | None = None) -> Outcome:
        def run() -> Outcome:
            return self.run(lambda: part.model, self.changed(backend) if isinstance(backend, Change) else backend)

        return self.journal.ask(f"{part.name}, {label}" if label else part.name, run)

    def changed(self, change: Change) -> BaseBackend:
        """The back end with this change as its workaround, in a file of its own."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        file = Path(tempfile.mkdtemp(prefix="change-", dir=self.folder.parent), WORKAROUND)
        write_text(file, change.source())
        backend = self.backend
        if change.base:
            backend = registry.class_of(change.base).model_validate(dict(backend) | {"base": change.base})
        return backend.model_copy(update={"workaround": str(file)})

    def rerunner(self, part: Part, fault: Outcome) -> Rerunner:
        def rerun(label: str, backend: Backend | Change) -> Rerun:
            assert isinstance(backend, BaseBackend | Change)
            outcome = self.of(part, label, backend)
            return Rerun(outcome.is_like(fault), outcome.is_right, outcome.status, outcome.stage, outcome.detail)

        return rerun

    def run(
        self, model: Callable[[], SharedModel], backend: BaseBackend | None = None, keep: Path | None = None
    ) -> Outcome:
        """One check, inside ``journal.ask``. The input that fails is saved in the folder ``keep``."""
        steps = Steps(self.journal.channel.stage)
        try:
            with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
                shared = model()
        except CaseFailed as failure:
            return Outcome.of(failure)
        shutil.rmtree(self.folder, ignore_errors=True)

        def noting(name: str, calls: Calls, call: Callable[..., Any]) -> Callable[..., Any]:
            """Notes which input is running and in which direction, since a crash will not say."""
            if keep:  # After a crash, another process needs the input too.
                shutil.rmtree(latest := self.folder.with_name("latest input"), ignore_errors=True)
                self.journal.note(saved_input=str(saved.save(latest, name, calls)))

            def noted(*args: Any, **kwargs: Any) -> Any:
                self.journal.note(input=name, backward=False)
                output = call(*args, **kwargs)
                self.journal.note(backward=bool(shared.loaded and shared.loaded.training))
                return output

            return noted

        saved_inputs = (lambda: keep) if keep else None
        workspace = Workspace(self.folder, self.threads, steps, wrap_call=noting, saved_inputs=saved_inputs)
        done = run_check(shared, backend or self.backend, self.options, workspace)
        progress = self.journal.progress
        return replace(
            done,
            input=(done.accuracy and done.accuracy.failed_input) or progress.input,
            saved_input=done.accuracy.saved_input if done.accuracy else None,
            backward=done.wrong.kind == Kind.GRADIENT if done.wrong else progress.backward,
            raised_at=frames.raised_at(done.error),
        )
