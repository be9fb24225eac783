"""What a workaround costs: the time of a call, and the size of what is exported."""

from pathlib import Path
from typing import NamedTuple

import torch

from torchparity.backends.protocol import Prepared
from torchparity.calls import state
from torchparity.calls.observe import call_once
from torchparity.comparisons.reference.reference import Reference
from torchparity.hardware import devices
from torchparity.measure import timing
from torchparity.workflows.explain.record import Cost

_SECONDS, _MOST_CALLS = 0.3, 200


class Measured(NamedTuple):
    milliseconds: float | None = None
    file_bytes: int = 0


def of(reference: Reference, prepared: Prepared, folder: Path | None = None) -> Measured:
    """``folder`` holds what the back end wrote. The time is that of the quickest forward call on the example."""
    written = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) if folder else 0
    loaded, size = reference.loaded, prepared.file_bytes or written
    given = loaded.example.clone()

    def call() -> None:
        call_once(prepared.call, loaded, given)
        devices.synchronize(loaded.device)

    if prepared.why_not_timed():
        return Measured(None, size)
    try:
        with (
            timing.undisturbed(),
            prepared.settings(),
            state.restored(loaded.module),
            torch.set_grad_enabled(loaded.training),
        ):
            call()
            samples = [timing.seconds(call)]
            while len(samples) < _MOST_CALLS and sum(samples) < _SECONDS:
                samples.append(timing.seconds(call))
        return Measured(1000 * min(samples), size)
    except Exception:  # A back end that fails on the example has no time.
        return Measured(None, size)


def between(before: Measured, after: Measured) -> Cost:
    return Cost(
        milliseconds=(before.milliseconds, after.milliseconds) if after.milliseconds else None,
        file_bytes=(before.file_bytes or None, after.file_bytes) if after.file_bytes else None,
    )
