"""Bit-for-bit comparisons: of two runs, and of the ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torchparity.results.comparing.baseline import both, series_mismatch
from torchparity.workflows.amp.levels import Config
from torchparity.workflows.amp.trainer import Trace
from torchparity.workflows.amp.workload import fingerprint

MULTI_TENSOR, PER_TENSOR = "multi-tensor", "per-tensor"


def mismatch(first: Trace, second: Trace, sides: tuple[str, str] = (MULTI_TENSOR, PER_TENSOR)) -> str | None:
    if found := series_mismatch("loss", first.losses, second.losses, sides):
        return found
    if first.skipped != second.skipped:
        step = min(set(first.skipped) ^ set(second.skipped))
        did = ("skipped" if step in trace.skipped else "applied" for trace in (first, second))
        return f"the overflow check differs at step {step}: {both(next(did), next(did), sides)}"
    others = second.parameters | second.buffers
    for name, tensor in (first.parameters | first.buffers).items():
        a, b = tensor.contiguous().reshape(-1), others[name].contiguous().reshape(-1)
        if len(unequal := (a.view(torch.uint8) != b.view(torch.uint8)).nonzero()):
            index = int(unequal[0]) // a.element_size()
            values = both(a[index].item(), b[index].item(), sides)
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
                return f"the ranks disagree on {name}: {both(states[0][name], value, ('rank 0', f'rank {rank}'))}"
    return None
