"""The outcome of every check so far, so that a search can go on after one kills its process.

The child that searches tells the worker of each change. The search is deterministic, so a new child
reads its way back to the check that crashed, and takes up from there.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchparity.check.outcome import Outcome
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Stage, Status
from torchparity.runner.channel import Channel


class Journal:
    def __init__(self) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self.channel = Channel(None)  # In the child, its line to the worker's own journal.
        self._running: str | None = None

    def ask(self, key: str, check: Callable[[], Outcome]) -> Outcome:
        if key not in self.outcomes:
            print(f"--- trying {key}", flush=True)
            self.channel.stage(Stage.LOAD)
            self.put(key, Outcome(Status.CRASH, Stage.LOAD), True)
            self._close(key, check())
        return self.outcomes[key]

    @property
    def progress(self) -> Outcome:
        """What is known of the running check, if the process dies now."""
        return self.outcomes[self._running or ""]

    def note(self, **progress: Any) -> None:
        if self._running:
            self.put(self._running, replace(self.progress, **progress), True)

    def record_death(self, death: CaseFailed) -> bool:
        """Close the check that was running. False when there was none, so that starting again would not help."""
        if not self._running:
            return False
        ended = replace(self.progress, status=death.status, stage=death.stage, detail=death.detail, cause=death.cause)
        self._close(self._running, ended)
        return True

    def _close(self, key: str, outcome: Outcome) -> None:
        self.put(key, outcome.detached(), False)
        print(f"--- {key}: {outcome.status} at {outcome.stage}. {outcome.detail}", flush=True)

    def put(self, key: str, outcome: Outcome, is_running: bool) -> None:
        self.outcomes[key] = outcome
        self._running = key if is_running else None
        self.channel.note(key, outcome, is_running)
