"""Running every probe's calls on a prepared back end, past every comparison, and ticking off the checklist."""

from collections.abc import Collection, Iterable
from typing import Any

from torchparity.calls.quantity import Kind
from torchparity.calls.trial import Proposal, Trial
from torchparity.check import items
from torchparity.check.backend_calls import BackendCalls
from torchparity.check.checklist import Checklist
from torchparity.check.search import Search
from torchparity.comparisons.base import Sides
from torchparity.comparisons.conclusion import BACK_END, Conclusion, Finding
from torchparity.comparisons.registry import comparisons_for
from torchparity.probes.registry import probes_for
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Accuracy, Compilation, Stage, Status

_MOST_ERRORS, _MOST_LISTED = 3, 32
_MOST_NEW_GRAPHS = 12  # that the search may make a compiler build


class Judging:
    def __init__(self, search: Search, calls: BackendCalls, effects: Collection[Kind], level: str = "") -> None:
        """``level`` is that of the search, where it is not the model's."""
        self.effects = effects
        self.search, self.calls, self._steps = search, calls, calls.workspace.steps
        sides = Sides(search.reference, calls, effects, calls.prepared.lacks, self._steps, search.profile.runs_within)
        sides.is_handwritten = calls.backend.is_handwritten
        sides.unpaired, sides.extra_parameters = calls.prepared.unpaired, calls.prepared.extra_parameters
        sides.unfrozen = calls.prepared.unfrozen
        self.sides, self._comparisons = sides, comparisons_for(sides)
        self._probes = probes_for(search.profile, calls.reach(), level)
        self._inputs: list[str] = []
        self._searched = self._count = 0
        self._notes: dict[str, None] = {}
        self.compilation: Compilation | None = None

    def run(self, *, strict: bool) -> Checklist:
        calls = self.calls
        checklist = items.checklist_for(self.search.reference, calls.prepared.lacks, strict=strict)
        thorough = self.search.thorough_trials(self._probes)
        self._run(trial for trial in thorough if self._is_wanted(trial.proposal, is_thorough=True))
        # The search makes a compiler build further graphs, which say nothing about the model as it was given.
        self.compilation, fallback = calls.prepared.compilation(), calls.prepared.fallback()
        with self._steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN, "searching for inputs"):
            self._run(self.search.other_trials(self._probes, self._is_worth_a_call, self._steps))
        with self._steps.attempt(Stage.COMPARE, Status.FAIL_TO_RUN, "comparing the outputs"):
            for comparison in self._comparisons:
                checklist.add(map(self._reworded, comparison.conclusions()))
            for probe in self._probes:
                checklist.add(probe.conclusions())
        checklist.add([*calls.errors, *calls.refusals])
        for reason, advice in calls.prepared.unchecked.items():
            checklist.add([Conclusion(BACK_END, Finding.LEFT_OUT, reason, advice)])
        fallback = fallback or calls.recompiles.fallback()
        if fallback:
            failure = CaseFailed(Status.FAIL_TO_RUN, Stage.COMPILE, fallback.message, fallback)
            checklist.add([Conclusion.of(failure, finding=Finding.FELL_BACK)])
        return checklist

    def _is_wanted(self, proposal: Proposal, *, is_thorough: bool) -> bool:
        return any(comparison.wants(proposal, is_thorough) for comparison in self._comparisons)

    def _is_worth_a_call(self, proposal: Proposal) -> bool:
        assert self.compilation
        if len(self.calls.errors) >= _MOST_ERRORS or not self._is_wanted(proposal, is_thorough=False):
            return False
        now = self.calls.prepared.compilation()
        graphs = now.stats.get("unique_graphs", 0) - self.compilation.stats.get("unique_graphs", 0)
        if graphs >= _MOST_NEW_GRAPHS and not (proposal.required or proposal.is_given):
            self._notes[f"the search stopped early, once it had caused {_MOST_NEW_GRAPHS} recompilations"] = None
            return False
        return True

    def _run(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            if trial.is_thorough:
                self._inputs.append(trial.name)
            elif not trial.proposal.batch:
                self._searched += 1
            self._count += 1
            self.calls.workspace.count_inputs(self._count, len(self.search.reference.trials))
            for probe in self._probes:
                probe.saw(trial)
            got = self.calls.observe(trial)
            if got:
                with self._steps.attempt(Stage.COMPARE, Status.FAIL_TO_RUN, "comparing the outputs"):
                    for comparison in self._comparisons:
                        comparison.add(trial, got)
            self._steps.current = Stage.REFERENCE
            if len(self.calls.errors) >= _MOST_ERRORS:
                return

    def _reworded(self, conclusion: Conclusion) -> Conclusion:
        if conclusion.finding == Finding.DIFFERS:
            for comparison in reversed(self._comparisons):
                conclusion = comparison.reword(conclusion)
        return conclusion

    def accuracy(self, checklist: Checklist) -> Accuracy:
        reference, deciding = self.search.reference, checklist.deciding()
        loaded, notes = reference.loaded, [*reference.notes, *self._notes, *self.calls.prepared.notes]
        notes += self.calls.prepared.later_notes()
        fields: dict[str, Any] = {"reference": "eager", "outputs": len(reference.output_paths)}
        fields["precision"] = str(loaded.precision).removeprefix("torch.")
        for comparison in self._comparisons:
            fields |= comparison.record()
            notes += comparison.notes
        for probe in self._probes:
            fields |= probe.record()
            notes += probe.notes
        return Accuracy(
            inputs=self._inputs,
            searched=self._searched,
            dropped_inputs=reference.dropped,
            failed_input=deciding.trial.name if deciding and deciding.trial else None,
            failed_output=str(deciding.quantities[0]) if deciding and deciding.quantities else None,
            tolerance=loaded.tolerance.relative if loaded.tolerance else None,
            tolerance_reason=loaded.tolerance.reason if loaded.tolerance else None,
            fingerprint=reference.fingerprint,
            notes=list(dict.fromkeys(notes)),
            unchecked=checklist.left_out[:_MOST_LISTED],
            **fields,
        )
