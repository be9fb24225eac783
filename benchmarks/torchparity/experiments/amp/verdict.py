"""Bit-for-bit comparisons: of two runs, of the ranks, and against an earlier run's folder."""

import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchparity.experiments.amp.levels import Config
from torchparity.experiments.amp.subject import fingerprint
from torchparity.experiments.amp.trainer import Trace
from torchparity.results import store
from torchparity.results.record import Result, Status

MULTI_TENSOR, PER_TENSOR = "multi-tensor", "per-tensor"


def _bits(value: float | None) -> bytes:
    return b"" if value is None else b"NaN" if math.isnan(value) else struct.pack("d", value)


def _both(first: object, second: object, sides: tuple[str, str]) -> str:
    return f"{first!r} ({sides[0]}) against {second!r} ({sides[1]})"


def series_mismatch(what: str, first: Sequence[float], second: Sequence[float], sides: tuple[str, str]) -> str | None:
    """The first step at which two series differ in any bit.

    Example:
        >>> series_mismatch("loss", [2.5, 0.0], [2.5, -0.0], ("a", "b"))
        'the loss differs at step 2: 0.0 (a) against -0.0 (b)'
    """
    for step, (a, b) in enumerate(itertools.zip_longest(first, second), 1):
        if _bits(a) != _bits(b):
            return f"the {what} differs at step {step}: {_both(a, b, sides)}"
    return None


def mismatch(first: Trace, second: Trace, sides: tuple[str, str] = (MULTI_TENSOR, PER_TENSOR)) -> str | None:
    if found := series_mismatch("loss", first.losses, second.losses, sides):
        return found
    if first.skipped != second.skipped:
        step = min(set(first.skipped) ^ set(second.skipped))
        did = ("skipped" if step in trace.skipped else "applied" for trace in (first, second))
        return f"the overflow check differs at step {step}: {_both(next(did), next(did), sides)}"
    others = second.parameters | second.buffers
    for name, tensor in (first.parameters | first.buffers).items():
        a, b = tensor.contiguous().reshape(-1), others[name].contiguous().reshape(-1)
        if len(unequal := (a.view(torch.uint8) != b.view(torch.uint8)).nonzero()):
            index = int(unequal[0]) // a.element_size()
            values = _both(a[index].item(), b[index].item(), sides)
            return f"the weights differ after step {len(first.losses)}, in {name}[{index}]: {values}"
    return None


def wrong_dtypes(config: Config, trace: Trace) -> str | None:
    """A model may keep some layers in float32 on purpose, but the claimed dtype must be among the outputs."""
    for part, seen in trace.dtypes.items():
        claimed = config.dtypes[part]
        if claimed not in (seen.split("+") if part == "activations" else [seen]):
            return f"{config.opt_level} should have {part} in {claimed}, and had them in {seen}"
    return None


def not_trained(trace: Trace) -> str | None:
    """Why two such runs would agree whatever the kernels did."""
    if broken := [step for step, loss in enumerate(trace.losses, 1) if not math.isfinite(loss)]:
        return f"the loss is {trace.losses[broken[0] - 1]} at step {broken[0]}"
    if len(trace.skipped) == len(trace.losses):
        return f"all {len(trace.losses)} steps overflowed and were skipped; try a lower --loss-scale"
    return None


def shared_state(trace: Trace) -> dict[str, Any]:
    """What all ranks must have in common. Losses and batch statistics come from each rank's own data."""
    return {"skipped steps": trace.skipped} | {name: fingerprint([value]) for name, value in trace.parameters.items()}


def ranks_mismatch(states: Sequence[dict[str, Any]]) -> str | None:
    for rank, state in enumerate(states):
        for name, value in state.items():
            if value != states[0][name]:
                return f"the ranks disagree on {name}: {_both(states[0][name], value, ('rank 0', f'rank {rank}'))}"
    return None


@dataclass(frozen=True)
class Baseline:
    results: dict[str, Result]
    changes: list[str]  # from its environment to this one

    @classmethod
    def load(cls, folder: Path, this_run: Path) -> "Baseline":
        old, new = store.load(folder), store.load(this_run)
        changes = ["its environment was not recorded"]
        if old.environment and new.environment:
            changes = old.environment.differences(new.environment)
        return cls({result.case_id: result for result in old.results}, changes)

    def judge(self, case_id: str, data: dict[str, Any]) -> tuple[Status, str]:
        """Other bits in another environment prove no fault, and no parity either."""
        old = self.results[case_id].data if case_id in self.results else {}
        try:
            losses = [float(loss) for loss in old["curves"][MULTI_TENSOR]]
            start, weights = old["start_digest"], old["weights_digest"]
        except (KeyError, TypeError, ValueError):
            return Status.INCONCLUSIVE, "the baseline has no losses for this case"
        sides = ("this run", "baseline")
        found = series_mismatch("loss", data["curves"][MULTI_TENSOR], losses, sides)
        if not found and weights != data["weights_digest"]:
            found = f"the weights differ after step {len(losses)}: hash {_both(data['weights_digest'], weights, sides)}"
        elsewhere = f"the baseline is from another environment ({'; '.join(self.changes)})" if self.changes else ""
        if not found:
            return Status.PASS, elsewhere and f"{elsewhere}, and still agrees"
        if start != data["start_digest"]:
            elsewhere = elsewhere or "the baseline started from other weights or data"
        return (Status.INCONCLUSIVE, f"{elsewhere}: {found}") if elsewhere else (Status.FAIL_ACCURACY, found)
