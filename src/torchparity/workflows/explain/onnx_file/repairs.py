"""Trying a workaround for an ONNX file: run its script, and put the file that it makes through the whole check."""

import hashlib
import runpy
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchparity.backends.base import BaseBackend
from torchparity.backends.existing import FileBackend
from torchparity.backends.protocol import Prepared
from torchparity.backends.registry import EXPORTERS
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import SharedModel, prepare_backend, request_for
from torchparity.check.workspace import Workspace
from torchparity.common.files import write_text
from torchparity.comparisons.reference.reference import Reference
from torchparity.models.case_options import CaseOptions
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Stage, Status
from torchparity.runner.channel import Task
from torchparity.workflows.check import worker
from torchparity.workflows.explain.cause import Recorder
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.record import WORKAROUND, Workaround
from torchparity.workflows.explain.workarounds import cost

Models = Sequence[tuple[SharedModel, CaseOptions]]  # what a workaround must pass on; the first is the one that failed


@dataclass(frozen=True)
class Script:
    summary: str
    text: str
    result: str  # what it writes beside itself, to be checked in place of the user's file


@dataclass(frozen=True)
class Attempt:
    script: Script
    outcome: Outcome
    folder: Path  # It holds the script and what that wrote, if the check has passed.

    @property
    def passes(self) -> bool:
        return self.outcome.status == Status.PASS


def undecided(attempt: Attempt) -> str:
    return f"that check is inconclusive: {attempt.outcome.detail.rstrip('.')}. Settle that, and explain it again."


@dataclass
class Repairs:
    task: Task
    checks: Checks
    models: Models
    record: Recorder
    has_workaround: bool = False
    _tried: dict[str, None] = field(default_factory=dict)

    @property
    def model(self) -> SharedModel:
        return self.models[0][0]

    @property
    def reference(self) -> Reference:
        return self.model.reference(Steps())

    def prepared(self, backend: BaseBackend, folder: Path | None = None) -> Prepared:
        workspace = Workspace(folder or self.task.scratch / "given", self.checks.threads)
        options, is_exported = self.checks.options, backend.base in EXPORTERS
        request = request_for(self.reference, options, workspace, takes_size_one=is_exported)
        return prepare_backend(backend, self.reference, request, workspace.steps)

    def made(self, script: Script) -> Path:
        """Run the script once, as a user would. Returns its folder."""
        folder = self._folder(script)
        if not (folder / script.result).exists():
            write_text(folder / WORKAROUND, script.text)
            runpy.run_path(str(folder / WORKAROUND), run_name="__main__")
        return folder

    def _folder(self, script: Script) -> Path:
        return self.task.scratch / f"repair-{hashlib.sha256(script.text.encode()).hexdigest()[:12]}"

    def attempt(self, script: Script, *, is_listed: bool = True) -> Attempt:
        folder = self._folder(script)

        def run() -> Outcome:
            try:
                with Steps().attempt(Stage.EXPORT, Status.FAIL_TO_RUN):
                    backend = self._repaired(self.made(script), script)
            except CaseFailed as failure:
                return Outcome.of(failure)
            return self.check(backend)

        attempt = Attempt(script, self.checks.journal.ask(f"{script.summary} ({folder.name})", run), folder)
        if not attempt.passes:
            self.discard(attempt)
            if is_listed:
                self.note_failure(script.summary, attempt.outcome)
        return attempt

    def note_failure(self, summary: str, outcome: Outcome) -> None:
        self._tried[f"{summary}: {outcome.status}, {outcome.detail.partition('. ')[0]}"] = None
        self.record(tried=list(self._tried))

    def discard(self, attempt: Attempt) -> None:
        """Each attempt has a whole copy of the model."""
        shutil.rmtree(attempt.folder, ignore_errors=True)

    def check(self, backend: BaseBackend) -> Outcome:
        """As the user's command would, inside ``journal.ask``."""
        for model, options in self._models_for(backend):
            outcome = replace(self.checks, options=options).run(lambda: model, backend)  # noqa: B023
            if outcome.status != Status.PASS:
                break
        return outcome

    def _repaired(self, folder: Path, script: Script) -> BaseBackend:
        """An exporter hands each file that it writes to the script."""
        backend = self.checks.backend
        if isinstance(backend, FileBackend):
            return backend.model_copy(update={"file": str(folder / script.result)})
        return backend.model_copy(update={"workaround": str(folder / WORKAROUND)})

    def _models_for(self, backend: BaseBackend) -> Models:
        """A model is loaded to fit its file. It is shared where that is the same, since its reference is costly."""
        given, options = self.checks.backend, self.models[-1][1]
        if not (isinstance(given, FileBackend) and isinstance(backend, FileBackend)):
            return self.models
        loaded = self.model.load(Steps())
        ours, theirs = ((b.input_shapes(), b.free_dims(loaded), b.stored_precision(options)) for b in (given, backend))
        if ours == theirs:
            return self.models
        task = self.task.model_copy(update={"settings": self.task.settings | {"saved_input": None}})
        return [(SharedModel(lambda: worker.load(task.cases[0], backend, task)), options)]

    def adopt(self, attempt: Attempt, usage: Sequence[str]) -> None:
        """Move it into the output folder, and record it."""
        out, script = self.task.out, attempt.script
        for name in (WORKAROUND, Path(script.result).parts[0]):
            shutil.rmtree(out / name, ignore_errors=True)
            shutil.move(self.made(script) / name, out / name)
        is_of_a_file = isinstance(self.checks.backend, FileBackend)
        found = Workaround(
            summary=script.summary,
            usage=list(usage),
            file=str(out / WORKAROUND),
            repaired_file=str(out / script.result) if is_of_a_file else None,
        )
        self.record(workaround=found)
        self.has_workaround = True
        before = self._measured(self.checks.backend, "before")
        after = self._measured(self._repaired(out, script).with_workaround(), "after")
        self.record(workaround=found.model_copy(update={"cost": cost.between(before, after)}))

    def _measured(self, backend: BaseBackend, name: str) -> cost.Measured:
        folder = self.task.scratch / name
        return cost.of(self.reference, self.prepared(backend, folder), folder)
