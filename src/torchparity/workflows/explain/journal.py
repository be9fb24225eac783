"""The outcome of every check so far, kept on disk so that a search can go on after one kills its process.

A check is written down as a crash before it starts. The search is deterministic, so a new process
reads its way back to that check and takes up from there.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from torchparity.calls.quantity import Quantity
from torchparity.common.files import write_text
from torchparity.results.record import Cause, CauseKind, Record, Stage, Status

_BEFORE_THE_BACK_END = (Stage.PLAN, Stage.LOAD, Stage.EAGER, Stage.REFERENCE)


class Outcome(Record):
    status: Status
    stage: Stage
    detail: str = ""
    cause: Cause | None = None
    input: str | None = None  # the one that failed
    saved_input: str | None = None  # its file, if it was generated
    output: Quantity | None = None  # the first that was wrong
    backward: bool = False
    raised_at: tuple[str, int] | None = None  # the innermost line of the model in the traceback
    harmless: bool = False  # wrong, but its parent is right with that wrong value

    @property
    def is_fault(self) -> bool:
        """Whether the back end is to blame, and not the model or the machine."""
        kinds = (Status.FAIL_ACCURACY, Status.FAIL_TO_RUN, Status.CRASH)
        return self.status in kinds and self.stage not in _BEFORE_THE_BACK_END

    @property
    def is_right(self) -> bool:
        """A part whose output is constant is inconclusive as a model, but it has shown no fault."""
        return self.status in (Status.PASS, Status.INCONCLUSIVE) and self.stage == Stage.COMPARE

    def is_like(self, other: "Outcome") -> bool:
        """The same kind of fault. A part may also fail merely for having been taken out of its model."""
        if not self.is_fault or self.status != other.status:
            return False
        return self.status != Status.FAIL_TO_RUN or (self.cause and self.cause.gist) == (
            other.cause and other.cause.gist
        )

    @property
    def compiled_nothing(self) -> bool:
        """A part may be too small to hold any operator, which is no fault of the back end."""
        return self.cause is not None and self.cause.kind == CauseKind.NO_GRAPH


class _Contents(BaseModel):
    outcomes: dict[str, Outcome] = {}
    running: str | None = None


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._contents = _Contents.model_validate_json(path.read_bytes()) if path.exists() else _Contents()

    def ask(self, key: str, check: Callable[[], Outcome]) -> Outcome:
        if key not in self._contents.outcomes:
            print(f"--- trying {key}", flush=True)
            self._put(key, Outcome(status=Status.CRASH, stage=Stage.LOAD), running=True)
            self._put(key, outcome := check(), running=False)
            print(f"--- {key}: {outcome.status} at {outcome.stage}. {outcome.detail}", flush=True)
        return self._contents.outcomes[key]

    def outcome(self, key: str) -> Outcome | None:
        return self._contents.outcomes.get(key)

    @property
    def progress(self) -> Outcome:
        """What the running check's outcome is if the process dies now."""
        return self._contents.outcomes[self._contents.running or ""]

    def note(self, **progress: Any) -> None:
        if key := self._contents.running:
            self._put(key, self.progress.model_copy(update=progress), running=True)

    def record_death(self, how: str) -> bool:
        """Close the check that was running. False when there was none, so that starting again would not help."""
        if not (key := self._contents.running):
            return False
        detail = f"the process {how} during {self.progress.stage}"
        self._put(key, self.progress.model_copy(update={"detail": detail}), running=False)
        print(f"--- {key}: {detail}", flush=True)
        return True

    def _put(self, key: str, outcome: Outcome, *, running: bool) -> None:
        self._contents.outcomes[key] = outcome
        self._contents.running = key if running else None
        write_text(self._path, self._contents.model_dump_json())
