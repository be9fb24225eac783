"""From the probes' proposals to inputs that eager has answered, within each probe's budget."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from torchparity.calls.observe import Observation
from torchparity.calls.trial import EXAMPLE, Proposal, Trial
from torchparity.comparisons.reference.reference import Reference
from torchparity.models.inputs import Calls
from torchparity.probes import registry
from torchparity.probes.base import Probe, Reach
from torchparity.probes.profile import Profile
from torchparity.results.failure import Steps
from torchparity.results.record import Stage, Status

_SECOND = 1e9  # in the units of `Watch.work`
_MOST_GROWTH = 4  # of an axis, in an input that is tried although the budget is spent
_MOST_PASSED_OVER = 200
_KEPT_BYTES = 2**26  # of inputs and eager's answers, for the next back end


class Search:
    """One for each reference. Its back ends share what eager has shown."""

    def __init__(self, reference: Reference, steps: Steps) -> None:
        self.reference, self.profile = reference, Profile(reference)
        self._kept: dict[str, Trial | str] = {}
        self._room = _KEPT_BYTES
        self._refused: list[tuple[Proposal, str]] = []
        for probe in registry.probes_for(self.profile, Reach()):
            if probe.is_thorough:
                self._add_thorough(probe, steps)

    def _add_thorough(self, probe: Probe, steps: Steps) -> None:
        with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
            for proposal in probe.proposals():
                trial = self._answered(proposal, steps)
                if isinstance(trial, str):
                    self.reference.dropped[proposal.name] = trial
                    self._refused.append((proposal, trial))
                    continue
                trial.is_thorough = True
                self.reference.add_trial(trial)
                if not self._has_room(_bytes(trial.eager)):
                    trial.kept = None
        self.reference.notes += probe.notes

    def thorough_trials(self, probes: Sequence[Probe]) -> Iterator[Trial]:
        for proposal, why in self._refused:
            for probe in probes:
                probe.missed(proposal, why)
        return (replace(trial) for trial in self.reference.trials)  # An answer that is computed again is not kept.

    def other_trials(
        self, probes: Sequence[Probe], is_wanted: Callable[[Proposal], bool], steps: Steps
    ) -> Iterator[Trial]:
        """Those outside the model's domain are left out."""
        known = {trial.name for trial in self.reference.trials} | self.reference.dropped.keys()
        known |= {f"{name} {size}" for name, size in self.profile.sizes.items()}
        for probe in (probe for probe in probes if not probe.is_thorough):
            for proposal in self._affordable(probe, known):
                if not is_wanted(proposal):
                    continue
                trial = self._kept.get(proposal.name) or self._answered(proposal, steps)
                if not proposal.batch:
                    known.add(proposal.name)
                    self._keep(proposal.name, trial)
                if isinstance(trial, Trial):
                    yield trial
                    continue
                for each in probes:
                    each.missed(proposal, trial)

    def _affordable(self, probe: Probe, known: set[str]) -> Iterator[Proposal]:
        budget, fewest, passed_over = probe.budget() * _SECOND, probe.fewest(), 0
        for proposal in probe.proposals():
            if proposal.name in known:
                continue
            if proposal.required or proposal.is_given:
                yield proposal
                continue
            cost = proposal.calls * self.profile.cost(proposal.sizes) + probe.reach.reset_work
            is_owed = fewest > 0 and max(self.profile.growth(proposal.sizes), default=1) <= _MOST_GROWTH
            if cost <= budget or is_owed:
                budget, fewest = budget - cost, fewest - 1
                yield proposal
                continue
            passed_over += 1
            if passed_over > _MOST_PASSED_OVER or not proposal.sizes:  # A later size may be smaller.
                return

    def _answered(self, proposal: Proposal, steps: Steps) -> Trial | str:
        """The input with eager's answer, or else why the model is not meant for it."""
        reference = self.reference
        with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN, f"on {proposal.name}"):
            made = proposal.make()
            if made is None:
                return "there is no such input"
            calls = made if isinstance(made, Calls) else Calls.single(made)
            seen, why_not = None, ""
            if proposal.name == EXAMPLE:
                seen, reference.first_answer = reference.first_answer, None
            if seen is None:
                seen, why_not = (reference.run_eager(calls), "") if proposal.is_given else reference.try_eager(calls)
        if seen is None:
            return why_not
        return Trial(proposal, calls, reference.run_eager, kept=replace(seen, output=None))

    def _keep(self, name: str, trial: Trial | str) -> None:
        if name in self._kept:
            return
        if isinstance(trial, str) or self._has_room(_bytes(trial.eager, trial.calls)):
            self._kept[name] = trial

    def _has_room(self, size: int) -> bool:
        if size >= self._room:
            return False
        self._room -= size
        return True


def _bytes(seen: Observation, calls: Calls | None = None) -> int:
    arguments = [tensor for inputs in (calls.inputs if calls else ()) for tensor in inputs.tensors().values()]
    held = [*seen.values.values(), *seen.effects.values(), *arguments]
    return sum(value.nbytes for value in held if isinstance(value, torch.Tensor) and not value.is_sparse)
