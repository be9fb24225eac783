"""Decisions that Python takes on a tensor's value, which a tracer freezes: inputs that flip them, and those left."""

import functools
from collections.abc import Iterator

import torch

from torchparity.calls import state
from torchparity.calls.observe import call_once
from torchparity.calls.trial import Proposal, Trial
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.hardware import devices
from torchparity.models.inputs import Inputs
from torchparity.probes.base import Probe
from torchparity.probes.values import steering
from torchparity.probes.watch import Place, Watch


class Decisions(Probe):
    def fewest(self) -> int:
        return 2 if self.profile.watch.decisions else 0

    def budget(self) -> float:
        return 0.6

    def proposals(self) -> Iterator[Proposal]:
        return steering.proposals(self.example, self.profile.watch, self._run_with_gradients)

    def _run_with_gradients(self, inputs: Inputs, watch: Watch) -> None:
        devices.seed(self.loaded.seed)
        with state.restored(self.loaded.module), torch.enable_grad():
            call_once(self.loaded.module, self.loaded, inputs, watch)

    @functools.cached_property
    def _undecided(self) -> dict[Place, str]:
        """The decisions that the back end may have frozen, and that have gone only one way so far."""
        if self.reach.follows_decisions:
            return {}
        lines = self.reach.frozen_lines
        return {
            place: read
            for place, read in self.profile.watch.decisions.items()
            if not place.source.startswith("assert") and (lines is None or place[:2] in lines)
        }

    def saw(self, trial: Trial) -> None:
        if not self._undecided:
            return
        for place, read in self.profile.decisions_on(trial).items():
            if self._undecided.get(place, read) != read:
                del self._undecided[place]

    def conclusions(self) -> Iterator[Conclusion]:
        if self.profile.lost_track:
            reason = f"the search could not follow the model to its end: {self.profile.lost_track}"
            yield Conclusion("the search", Finding.LEFT_OUT, reason)
        frozen = "the back end may have frozen" if self.reach.frozen_lines is None else "the export froze"
        for place in {place[:2]: place for place in self._undecided}.values():
            reason = f"no input took the other side of the decision at {place} (`{place.source[:80]}`), which {frozen}"
            yield Conclusion("a decision", Finding.LEFT_OUT, reason)
