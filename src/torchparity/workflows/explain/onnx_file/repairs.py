"""Trying a workaround for an existing file: run its script, and put the file that it writes through the whole check."""

import hashlib
import runpy
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchparity.backends.base import BaseBackend
from torchparity.backends.existing import FileBackend
from torchparity.backends.protocol import Prepared
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import SharedModel, prepare_backend, request_for
from torchparity.check.workspace import Workspace
from torchparity.common.files import write_text
from torchparity.comparisons.reference.reference import Reference
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Stage, Status
from torchparity.runner.channel import Task
from torchparity.workflows.check import worker
from torchparity.workflows.explain.cause import Recorder
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.record import WORKAROUND, Workaround
from torchparity.workflows.explain.workarounds import cost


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
    model: SharedModel
    record: Recorder
    _tried: dict[str, None] = field(default_factory=dict)

    @property
    def reference(self) -> Reference:
        return self.model.reference(Steps())

    def prepared(self, backend: BaseBackend, name: str = "given") -> Prepared:
        workspace = Workspace(self.task.scratch / name, self.checks.threads)
        request = request_for(self.reference, self.checks.options, workspace)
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
                    backend = self._backend_for(self.made(script) / script.result)
            except CaseFailed as failure:
                return Outcome.of(failure)
            return self.checks.run(lambda: self._model_for(backend), backend)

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

    def _backend_for(self, path: Path) -> FileBackend:
        backend = self.checks.backend
        assert isinstance(backend, FileBackend)
        return backend.model_copy(update={"file": str(path)})

    def _model_for(self, backend: FileBackend) -> SharedModel:
        """A model is loaded to fit its file, and its reference takes the longest."""
        given, options = self.checks.backend, self.checks.options
        assert isinstance(given, FileBackend)
        ours, theirs = ((b.input_shapes(), b.free_dims(), b.stored_precision(options)) for b in (given, backend))
        if ours == theirs:
            return self.model
        return SharedModel(lambda: worker.load(self.task.cases[0], backend, self.task))

    def adopt(self, attempt: Attempt, usage: Sequence[str]) -> None:
        """Move it into the output folder, and record it."""
        out, script = self.task.out, attempt.script
        for name in (WORKAROUND, Path(script.result).parts[0]):
            shutil.rmtree(out / name, ignore_errors=True)
            shutil.move(self.made(script) / name, out / name)
        found = Workaround(
            summary=script.summary,
            usage=list(usage),
            file=str(out / WORKAROUND),
            repaired_file=str(out / script.result),
        )
        self.record(workaround=found)
        before, after = self.prepared(self.checks.backend), self.prepared(self._backend_for(out / script.result))
        self.record(workaround=found.model_copy(update={"cost": cost.measure(self.reference, before, after)}))
