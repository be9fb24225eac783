"""Under requirements: what true half precision alone costs a graph, whatever else makes it lossy."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls.emulation import Mode
from torchparity.calls.observe import Observation
from torchparity.calls.trial import Trial
from torchparity.comparisons import half_precision, mismatches
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.comparisons.reference import slices
from torchparity.comparisons.reference.runs import Runs
from torchparity.models.loaded import LoadedModel
from torchparity.results import signature

_MUCH, _SMALLEST_SLICE = 0.25, 1e-3  # shares of a slice's scale, and of the output's
_FEWEST_ELEMENTS = 4


class RoundingLoss(Comparison):
    """A mean over the data can hide an overflow in one token. So each answer is held against the unrounded graph's."""

    def __init__(self, sides: Sides) -> None:
        super().__init__(sides)
        self._scales = defaultdict[str, float](float)
        self._worst: dict[str, tuple[float, Trial]] = {}
        self._lost: dict[str, Trial] = {}  # where an overflow has cost a whole row or column

    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return bool(loaded.requirements and loaded.loss_limit)

    def add(self, trial: Trial, got: Observation) -> None:
        if not (self.sides.backend and self.sides.backend.is_emulated and trial.proposal.is_real):
            return
        largest = self.sides.backend.emulation.largest
        overflows = bool(largest and largest.overflows)
        exact = half_precision.observe(self.sides, trial, Mode.UNROUNDED)
        judged = set(self.reference.chosen_outputs or self.reference.output_paths) - self.reference.random
        for name, value in exact.values.items():
            other: Any = got.values.get(name)
            are_tensors = isinstance(value, torch.Tensor) and isinstance(other, torch.Tensor)
            if not (name.path in judged and are_tensors and value.is_floating_point() and value.shape == other.shape):
                continue
            self._scales[name.path] = max(self._scales[name.path], half_precision.largest_of(value))
            error = half_precision.largest_of(value.float() - other.float())
            is_worse = error > max(self._worst.get(name.path, (0,))[0], self._limit(name.path))
            if overflows and name.path not in self._lost and _loses_a_slice(value, other):
                self._lost[name.path] = replace(trial, kept=None)
            if is_worse and (overflows or not self._makes_choices(trial)):
                self._worst[name.path] = error, replace(trial, kept=None)

    def _limit(self, path: str) -> float:
        stated = self.loaded.tolerance.relative if self.loaded.tolerance else 0
        return max(self.loaded.loss_limit or 0, stated) * self._scales[path]

    def _makes_choices(self, trial: Trial) -> bool:
        """At a tie, rounding may rightly change an output altogether."""
        return bool(Runs(self.reference, trial.calls).recording.sites)

    def conclusions(self) -> Iterator[Conclusion]:
        for path, trial in self._lost.items():
            reason = f"on input '{trial.name}', rounding alone moves a row or column of {path} by much of its size"
            yield Conclusion(path, Finding.DIFFERS, reason, differences={f"{path} overflow": "values"}, trial=trial)
        for path, (error, trial) in self._worst.items():
            if error > self._limit(path) > 0:
                share = error / self._scales[path]
                reason = f"on input '{trial.name}', rounding alone moves {path} by {share:.0%} of its largest value"
                how = signature.by_origin(
                    signature.size(share), {mismatches.origin(trial.proposal): signature.size(share)}
                )
                yield Conclusion(path, Finding.DIFFERS, reason, differences={f"{path} rounded": how}, trial=trial)


def _loses_a_slice(exact: torch.Tensor, rounded: torch.Tensor) -> bool:
    """Scores may collapse beside boxes that are hundreds of times larger."""
    scales = slices.largest_along(slices.magnitudes(exact.float()))
    errors = slices.largest_along(slices.magnitudes(exact.float() - rounded.float()))
    least = _SMALLEST_SLICE * half_precision.largest_of(exact)
    long_enough = [dim for dim in scales if exact.numel() >= _FEWEST_ELEMENTS * exact.shape[dim]]
    return any(bool((errors[dim] > _MUCH * scales[dim].clamp(min=least)).any()) for dim in long_enough)
