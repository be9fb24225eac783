"""A value on a quantisation boundary may round either way, and so move by one step.

The usual perturbation does not find such values, because earlier quantisers absorb it. So when an answer differs, the
values are moved right where they are rounded.
"""

from dataclasses import replace
from typing import Any

import torch

from torchparity.calls.flow import Flow, Labels, name_of
from torchparity.comparisons.reference import slices
from torchparity.comparisons.reference.noise import is_round
from torchparity.comparisons.reference.reference import Answer, Reference
from torchparity.comparisons.reference.tolerance import Expected, as_tensor, margin

# After another quantiser, a value within this share of a step is on the boundary. A runtime that fuses the two adds
# up in integers, and rounds the bias to do so.
_WIDTH = 1 / 64
_RANDOM_RUNS = 6
_SLICE_MARGIN = 8  # A slice has few elements, so its own jumps show less of what could happen.
_QUANTISED = "quantised"


def _step(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The scale of a quantiser, shaped to fit its input. None for any other operator."""
    if name == "fused_moving_avg_obs_fake_quant":
        scale, axis = args[5], args[10]
    elif "quantize_per_" in name and "dequantize" not in name and "dynamic" not in name:
        scale = args[1] if len(args) > 1 else kwargs.get("scale", kwargs.get("scales"))
        axis = (args[3] if len(args) > 3 else kwargs.get("axis", 0)) if "channel" in name else 0
    else:
        return None
    if isinstance(scale, torch.Tensor) and scale.numel() > 1:
        return scale.detach().view([-1 if dim == axis % args[0].dim() else 1 for dim in range(args[0].dim())])
    return None if scale is None else float(scale)


class _Nudge(Flow):
    """Moves every value that is about to be rounded: up for a ``way`` of 1, down for -1, else at random."""

    def __init__(self, way: int, precision: torch.dtype) -> None:
        super().__init__()
        self._way, self._generator = way, torch.Generator().manual_seed(abs(way))
        self._noise = margin(precision) * torch.finfo(precision).eps
        self.flipped: list[torch.Tensor] = []  # the results of the quantisers in which a value has moved

    def _signs(self, like: torch.Tensor) -> Any:
        if abs(self._way) == 1:
            return self._way
        return (torch.randint(2, like.shape, generator=self._generator) * 2 - 1).to(like.device)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Labels) -> tuple[Any, Labels]:
        name, x = name_of(func), next(iter(args), None)
        if not isinstance(x, torch.Tensor) or not x.numel():
            return func(*args, **kwargs), labels
        if x.is_quantized and "quantized" in getattr(func, "__module__", ""):
            return self._requantised(func(*args, **kwargs)), labels
        if not x.is_floating_point() or (step := _step(name, args, kwargs)) is None:
            return func(*args, **kwargs), labels
        width = self._noise * x.detach().nan_to_num(0, 0, 0).abs().max()
        width = width + step * _WIDTH if _QUANTISED in labels else width * ~is_round(x.detach())
        plain = func(x.clone(), *args[1:], **kwargs)
        result = func((x + width * self._signs(x)).to(x.dtype), *args[1:], **kwargs)
        self.flipped += [] if torch.equal(plain, result) else [result]
        return x.copy_(result) if func.__name__.endswith("_") else result, labels | {_QUANTISED}

    def _requantised(self, result: Any) -> Any:
        """An integer kernel rounds out of sight, so as many of its results as would lie on a boundary are moved."""
        if not (isinstance(result, torch.Tensor) and result.is_quantized):
            return result
        moves = (torch.rand(result.shape, generator=self._generator) < _WIDTH) * self._signs(result) * result.q_scale()
        self.flipped += [result, result]  # Which values those are is unknown.
        return torch.quantize_per_tensor(
            result.dequantize() + moves, result.q_scale(), result.q_zero_point(), result.dtype
        )


def widened_answer(reference: Reference, answer: Answer) -> Answer | None:
    """The answer with room for the values on boundaries. None if there are no such values."""
    loaded, runs, direct = reference.loaded, [], True
    for way in (1, -1, *range(2, 2 + _RANDOM_RUNS)):
        seen = reference.observe(loaded.module, answer.calls, nudge := _Nudge(way, answer.precision))
        runs += [(seen, nudge.flipped)] if nudge.flipped else []
        direct &= len(nudge.flipped) <= 1
        if way == -1 and not runs:
            return None
    eager, values = reference.observe(loaded.module, answer.calls), {}
    for name, expected in answer.values.items():
        ours = as_tensor(eager.values[name])
        others = [as_tensor(seen.values.get(name)) for seen, _ in runs]
        if ours is None or not ours.numel():
            values[name] = expected
            continue
        jumps = [
            (t.double() - ours.double()).nan_to_num(0, 0, 0).abs()
            for t in others
            if t is not None and t.shape == ours.shape
        ]
        # Where the output is the one quantiser's own result, each element stands for itself.
        own = direct and all(
            t is not None and torch.equal(t.double(), _dense(f[0]).double())
            for t, (_, f) in zip(others, runs, strict=True)
        )
        values[name] = _widened(expected, ours, torch.stack(jumps).flatten(1), own) if jumps else expected
    return replace(answer, values=values)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.dequantize() if tensor.is_quantized else tensor).detach().cpu()


def _widened(expected: Expected, eager: torch.Tensor, jumps: torch.Tensor, by_element: bool) -> Expected:
    largest = jumps.amax(0)
    if not largest.any():
        return expected
    if by_element or not eager.is_floating_point():
        return replace(expected, steps=largest.float().view(eager.shape))
    # One step in an early layer moves every later value a little, and flips others in turn. So any element may be
    # off, but a wrong scale or zero point moves them all, which their mean shows.
    step, rms = float(largest.max()), float(jumps.square().mean(1).max().sqrt())
    tiers = [tier._replace(allowed=tier.allowed + 2 * step) for tier in expected.tiers]
    limit = 2 * rms + expected.tiers[-1].allowed
    by_slice, own = {}, slices.largest_along(largest.view(eager.shape))
    for dim, allowed in expected.slices.items():  # A slice that no run has moved may yet move as far as any other.
        by_slice[dim] = (allowed + _SLICE_MARGIN * own[dim].where(own[dim] > 0, step)).clamp(max=tiers[0].allowed)
    return replace(expected, centre=eager.to(expected.centre.dtype), tiers=tiers, slices=by_slice, rms_limit=limit)
