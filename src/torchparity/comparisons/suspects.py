"""The inputs of the search on which a back end's own draw lies farthest from eager's draws.

One draw proves nothing, and sampling every input would take too long. So a single draw only picks those to sample.
"""

import itertools
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls.observe import Observation, observe
from torchparity.calls.trial import Trial
from torchparity.comparisons.choices.alternatives import Alternatives
from torchparity.comparisons.choices.ties import Ties
from torchparity.comparisons.reference.reference import Reference
from torchparity.comparisons.reference.tolerance import as_tensor

MOST = 2
_OTHER_SEEDS = (-1, -2)  # The samples that decide have seeds of their own.
_FAR = 2  # times the distance between eager's draws


class Suspects:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._ranked: list[tuple[float, Trial]] = []

    @property
    def trials(self) -> list[Trial]:
        return [trial for _, trial in self._ranked]

    def add(self, trial: Trial, got: Observation, paths: Collection[str]) -> None:
        names = [name for name in trial.eager.values if name.path in paths]
        if not names or len(trial.calls.inputs) > 1 or trial.proposal.extreme:
            return
        loaded, draws = self._reference.loaded, [trial.eager]
        with suppress(Exception):  # Eager may take this input only with some draws.
            for step in _OTHER_SEEDS:
                draws.append(observe(loaded.module, replace(loaded, seed=(loaded.seed + step) % 2**32), trial.calls))
        if len(draws) <= len(_OTHER_SEEDS):
            return
        distance = max(_distance(got.values.get(name), [each.values.get(name) for each in draws]) for name in names)
        to_beat = self._ranked[-1][0] if len(self._ranked) == MOST else _FAR
        # At a tie the back end may rightly choose otherwise, and so have another distribution.
        if distance > to_beat and not Ties(Alternatives(self._reference, trial, {}, got, 0)).exist:
            self._ranked = sorted([*self._ranked, (distance, trial)], key=lambda each: -each[0])[:MOST]


def _distance(got: Any, eager: list[Any]) -> float:
    """From the nearest of eager's draws, in units of the largest distance between those."""
    tensors = [tensor for tensor in map(as_tensor, [got, *eager]) if tensor is not None and tensor.numel()]
    if len(tensors) <= len(eager) or len({tensor.shape for tensor in tensors}) > 1:
        return 0.0
    theirs, *ours = (tensor.to(torch.complex128) for tensor in tensors)
    spread = max((one - other).abs().max() for one, other in itertools.combinations(ours, 2))
    rounding = 1e-4 * ours[0].abs().max()
    return float((min((theirs - each).abs().max() for each in ours) / (spread + rounding)).nan_to_num(0))
