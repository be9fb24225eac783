"""Telling, before a point runs, that it would take more memory or time than it may."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from torchparity.hardware import devices
from torchparity.measure import memory, timing
from torchparity.measure.ledger import Trace, Use
from torchparity.report.sections.sweep import size_text
from torchparity.runner import machine

LEAST_STEPS = 3  # one for memory, which also warms up, and two for time
_RESERVE = 2**29  # for the interpreter, libraries' caches, and the level at which the scheduler steps in
_GAPS = 1.1
_CHECK_FACTOR, _CHECK_COPIES = 3, 4  # The verdict runs the model in float64 too, and keeps copies of the weights.
_RUNG, _REACH = 4, 8  # Pilot batches grow by the first factor, until the point is within the second.


def free_memory(device: torch.device) -> int:
    if memory.free_on_device(device) is None:  # An integrated GPU uses the machine's memory.
        return machine.free_memory()
    getattr(torch, device.type).empty_cache()
    return memory.free_on_device(device) or 0


def beyond_free_memory(trace: Trace, free: int, *, checked: bool) -> str | None:
    """Why a point would exhaust the machine, whatever the budget says. ``checked`` is for a back end's point."""
    # A kernel may copy its input and its output into another layout, and the allocator leaves gaps.
    needed = int(trace.peak * _GAPS) + 2 * int(trace.sizes.max(initial=0))
    if checked:
        needed = _CHECK_FACTOR * needed + _CHECK_COPIES * trace.breakdown()[Use.PARAMETERS]
    if needed + _RESERVE <= free:
        return None
    what = "the check of the back end's answers" if checked else "kernel workspaces"
    return f"with {what} it may take {size_text(needed + _RESERVE)} of memory, and {size_text(free)} is free"


@functools.cache
def flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """The rate of a large matrix product, which a whole model does not reach."""
    side = 512 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device, dtype=dtype)

    def product() -> None:
        matrix @ matrix
        devices.synchronize(device)

    return 2 * side**3 / min(timing.seconds(product) for _ in range(5))


@dataclass
class Pace:
    """How long a step takes at a batch size, from the steps seen at smaller ones."""

    budget: float
    seen: dict[int, float] = field(default_factory=dict)

    def beyond_arithmetic(self, flops: float, rate: float) -> str | None:
        """Needs no model. The rate is doubled, since fast convolutions do fewer operations than are counted."""
        return self._refusal(flops / (2 * rate), "at least", "from its arithmetic")

    def beyond_pilots(self, batch: int, pilot: Callable[[int], float | None]) -> str | None:
        """``pilot`` times a step at a smaller batch, or gives None if the model rejects that size."""
        size = max(self.seen, default=0)
        while batch > max(size * _REACH, 2) and not (len(self.seen) > 1 and self._extrapolated(batch)):
            if size in self.seen and self.seen[size] * LEAST_STEPS > self.budget:
                break
            size = size * _RUNG or 2
            if (seconds := pilot(size)) is not None:
                self.seen[size] = seconds
        return self._extrapolated(batch) if self.seen else None

    def _extrapolated(self, batch: int) -> str | None:
        (before, earlier), (last, latest) = [(0, 0.0), *sorted(self.seen.items())][-2:]
        slope = min(max(latest - earlier, 0.0) / (last - before), latest / last)
        return self._refusal(latest + slope * (batch - last), "about", f"judging by batch {last}")

    def _refusal(self, step: float, how: str, basis: str) -> str | None:
        if step * LEAST_STEPS <= self.budget:
            return None
        seconds = f"{step:.2g}" if step < 10 else f"{step:,.0f}"
        return (
            f"a step would take {how} {seconds} s ({basis}), "
            f"and the time budget of {self.budget:g} s must hold {LEAST_STEPS}"
        )
