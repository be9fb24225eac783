"""Metrics over the user's data. With requirements, they take the place of the comparison by element."""

from collections.abc import Iterator
from typing import Any

import torch

from torchparity.calls.observe import Observation
from torchparity.calls.trial import EXAMPLE, Proposal, Trial
from torchparity.comparisons import mismatches
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.conclusion import Conclusion
from torchparity.comparisons.metrics import form
from torchparity.comparisons.metrics.quality import Tally
from torchparity.comparisons.mismatches import Mismatches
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
            found = form.deviations(self.sides, trial.eager, got)
            for name, value in trial.eager.values.items():
                is_whole = isinstance(value, torch.Tensor) and not value.is_floating_point()
                if is_whole and name in got.values and name not in found and not self._tally.may_disagree(name.path):
                    if not value.equal(got.values[name]):
                        found[name] = mismatches.differs("is not equal to eager's", "values")
            self._mismatches.add(trial, found)

    def conclusions(self) -> Iterator[Conclusion]:
        yield from self._mismatches.conclusions()
        if self.loaded.requirements:
            yield from self._tally.conclusions()

    def record(self) -> dict[str, Any]:
        return {"quality": self._tally.record()} if self._tally.count else {}
