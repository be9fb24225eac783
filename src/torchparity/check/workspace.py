"""The surroundings of a check."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchparity.backends.base import BaseBackend
from torchparity.comparisons.reference.reference import Reference
from torchparity.models.inputs import Calls
from torchparity.results.failure import Steps


@dataclass(frozen=True)
class Workspace:
    """Where and how a check runs. Nothing here changes what is checked."""

    folder: Path  # for the back end's files
    threads: int = 1
    steps: Steps = field(default_factory=Steps)
    clock: Callable[[], float] = time.perf_counter
    # Given an input with its name, and the back end's function, the function to call in its place.
    wrap_call: Callable[[str, Calls, Callable[..., Any]], Callable[..., Any]] = lambda name, calls, call: call
    saved_inputs: Callable[[], Path] | None = None  # gives the folder for a generated input that fails
    # Called before the back end makes its copy of the model.
    make_room: Callable[[Reference, BaseBackend, Steps], None] = lambda reference, backend, steps: None
    count_inputs: Callable[[int, int], None] = lambda number, known: None  # as `Channel.count_inputs`
    shares_process: bool = False  # The process is the caller's, whose compiled code must be left alone.
    command: str = ""  # that runs this check, for advice to add flags to
