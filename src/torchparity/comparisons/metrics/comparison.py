"""Metrics over the user's data. With requirements, they take the place of the comparison by element."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from torchparity.calls.observe import Observation
from torchparity.calls.trial import EXAMPLE, Proposal, Trial
from torchparity.comparisons import mismatches
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.conclusion import Conclusion
from torchparity.comparisons.metrics.quality import Tally
from torchparity.comparisons.mismatches import Mismatches
from torchparity.comparisons.reference.reference import Answer
from torchparity.comparisons.reference.tolerance import Expected, as_tensor, kind_of
from torchparity.models.loaded import LoadedModel
from torchparity.results.record import Stage, Status


class Metrics(Comparison):
    def __init__(self, sides: Sides) -> None:
        super().__init__(sides)
        self._tally = Tally(self.loaded, self.loaded.requirements, sides.reference.chosen_outputs, sides.lacks)
        self._mismatches = Mismatches(sides)
        if self.loaded.requirements and self.loaded.search != "off":
            self.notes["metrics hold only for real values, so the search made up no values of its own"] = None

    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return loaded.data is not None

    def wants(self, proposal: Proposal, is_thorough: bool) -> bool:
        if self.loaded.requirements:
            return proposal.is_real or proposal.is_given or proposal.name == EXAMPLE
        return proposal.batch is not None

    def add(self, trial: Trial, got: Observation) -> None:
        with self.sides.steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):  # A label may be wrong.
            if trial.proposal.batch:
                self._tally.add(trial.proposal.batch, trial.eager, got)
            elif trial.proposal.is_real and self.loaded.requirements:
                self._tally.add_other(trial, got)
        self.sides.steps.enter(Stage.COMPARE)
        if self.loaded.requirements:
            self._mismatches.add(trial, mismatches.measure(self.sides, self._loose_answer(trial), got))

    def _loose_answer(self, trial: Trial) -> Answer:
        """It accepts any finite floats, but no other structure, shape or dtype, and no new NaN."""

        def expected(path: str, value: object) -> Expected:
            tensor = as_tensor(value)
            if tensor is None:
                return Expected(kind_of(value), value)
            if tensor.is_floating_point():
                return Expected(kind_of(value), tensor, [(math.inf, torch.finfo(tensor.dtype).max, 1.0)])
            free = tensor.numel() if self._tally.may_disagree(path) else 0
            return Expected(kind_of(value), tensor, ties=torch.arange(free), tie_errors=torch.ones(free))

        eager = trial.eager
        values = {name: expected(name.path, value) for name, value in eager.values.items()}
        effects = {name: expected(name.path, value) for name, value in eager.effects.items()}
        return Answer(trial.name, trial.calls, eager.containers, values, effects, self.loaded.precision)

    def conclusions(self) -> Iterator[Conclusion]:
        yield from self._mismatches.conclusions()
        if self.loaded.requirements:
            yield from self._tally.conclusions()

    def record(self) -> dict[str, Any]:
        return {"quality": self._tally.record()} if self._tally.count else {}
