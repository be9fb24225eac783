"""Decisions that Python takes on a tensor's value, which a tracer freezes: inputs that flip them, and those left."""

import functools
from collections.abc import Iterator

import torch

from torchparity.calls import device_asserts, state
from torchparity.calls.observe import call_once
from torchparity.calls.trial import Proposal, Trial
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.comparisons.reference.reference import INVALID
from torchparity.hardware import devices
from torchparity.models.inputs import Inputs
from torchparity.probes import forcing
from torchparity.probes.base import Probe, Reach, in_turns
from torchparity.probes.profile import Profile
from torchparity.probes.values import steering
from torchparity.probes.watch import Place, Read, Watch

_FORCING_WORK, _FEWEST_RUNS, _MOST_RUNS = 1e9, 8, 400
_MOST_WATCHED = 64  # inputs of the other probes, and as many of its own. Each costs a slow eager call.
_ITEM = "a decision"
_FROZEN_SILENTLY = ("__contains__", "__array__", "equal", "allclose", "is_nonzero")  # with no warning of the tracer


class Decisions(Probe):
    level = "off"  # It then proposes nothing, and only lists the branches that a graph lacks.

    def __init__(self, profile: Profile, reach: Reach) -> None:
        super().__init__(profile, reach)
        self._invalid: list[Proposal] = []
        self._watched = 0
        self._eager = forcing.Forcing(profile)

    def fewest(self) -> int:
        return 2 if self.loaded.search != "off" and self.profile.watch.decisions else 0

    def budget(self) -> float:
        return 0.6

    def proposals(self) -> Iterator[Proposal]:
        if self.loaded.search == "off":
            return iter(())
        watch, self._watched = self.profile.watch, 0
        lines = (self._undecided[places[0]] for places in self._by_line())
        numbers = in_turns(*(steering.at_numbers(self.example, watch, read) for read in lines))
        return in_turns(steering.proposals(self.example, watch, self._run_with_gradients), numbers)

    def _run_with_gradients(self, inputs: Inputs, watch: Watch) -> None:
        devices.seed(self.loaded.seed)
        with state.restored(self.loaded.module), torch.enable_grad(), device_asserts.as_errors(self.loaded.device):
            call_once(self.loaded.module, self.loaded, inputs, watch)

    @functools.cached_property
    def _undecided(self) -> dict[Place, Read]:
        """The decisions that the back end may have frozen, and that have gone only one way so far."""
        if self.reach.follows_decisions or self.loaded.samples:
            return {}
        return {place: read for place, read in self.profile.watch.decisions.items() if self._may_matter(place, read)}

    def _may_matter(self, place: Place, read: Read) -> bool:
        if place.source.startswith("assert ") or any(text in place.source for text in self.loaded.fixed_decisions):
            return False
        lines = self.reach.frozen_lines
        return lines is None or place[:2] in lines or read.operator in _FROZEN_SILENTLY

    def _is_frozen(self, place: Place) -> bool:
        """For certain. A file without branches has frozen what a trace of the model does."""
        if self.reach.traced_lines is None:
            return self.reach.frozen_lines is not None
        return self._undecided[place].operator in _FROZEN_SILENTLY or place[:2] in self.reach.traced_lines()

    def _by_line(self) -> list[list[Place]]:
        lines: dict[tuple[str, int], list[Place]] = {}
        for place in self._undecided:
            lines.setdefault(place[:2], []).append(place)
        return list(lines.values())

    def saw(self, trial: Trial) -> None:
        """Another number does not show that Python took another branch, so one that is known to be frozen stays."""
        is_known = self.reach.frozen_lines is not None
        waiting = {p: read for p, read in self._undecided.items() if isinstance(read.value, bool) or not is_known}
        if not waiting or not trial.proposal.has_new_values or self._watched >= _MOST_WATCHED:
            return
        self._watched += 1
        reads = self.profile.decisions_on(trial)
        asks_further = bool(reads.keys() - self.profile.watch.decisions.keys())
        lines = {place: tuple(places) for places in self._by_line() for place in places}
        needs_the_number = functools.cache(functools.partial(self._eager.takes_another_side, trial.inputs))
        for place, text in reads.items():
            if place not in waiting or waiting[place].text == text:
                continue
            if isinstance(waiting[place].value, bool):
                # In `if a and b`, an input that meets only the first condition has not taken the branch.
                is_settled = not (asks_further and self._eager.only_leads_on(place))
            else:  # A file may be from a rewritten model, which then shows on an input that needs another number.
                is_settled = not self._is_frozen(place) or needs_the_number(lines[place])
            if is_settled:
                del self._undecided[place]

    def missed(self, proposal: Proposal, why: str) -> None:
        if why == INVALID and self._undecided and not proposal.sizes:
            self._invalid.append(proposal)

    def conclusions(self) -> Iterator[Conclusion]:
        if self.loaded.search != "off" and self.profile.lost_track:
            reason = f"the search could not follow the model to its end: {self.profile.lost_track}"
            yield Conclusion("the search", Finding.LEFT_OUT, reason)
        lines, eager = self._by_line(), self._eager
        if not lines:
            return
        runs = self.profile.runs_within(_FORCING_WORK / len(lines), _FEWEST_RUNS, _MOST_RUNS)
        for places in lines:
            lies = list(forcing.other_sides(self._undecided[places[0]]))
            matters = any(eager.changes_the_answer(places, lie) for lie in lies[:runs])
            if matters or eager.acts_on_a_selection(places[0]):
                if not self._is_ruled_out(eager, places):
                    yield self._lacking(places[0])
            elif len(lies) > runs:
                reason = f"only some other values were tried for what Python reads at {_shown(places[0])}"
                yield Conclusion(_ITEM, Finding.LEFT_OUT, reason)

    def _is_ruled_out(self, eager: forcing.Forcing, places: list[Place]) -> bool:
        """Whether the search did reach the other side, but only with inputs that the target calls invalid."""
        for proposal in self._invalid[::-1][: 2 * _MOST_WATCHED]:  # Its own came late.
            inputs = proposal.make()
            if isinstance(inputs, Inputs) and eager.takes_another_side(inputs, places):
                self.notes.append(f"the target's `valid` rules out the other side of {_shown(places[0])}")
                return True
        return False

    def _lacking(self, place: Place) -> Conclusion:
        reason = f"no input took the other side of the decision at {_shown(place)}, where eager gives another answer"
        if not self._is_frozen(place):
            return Conclusion(_ITEM, Finding.LEFT_OUT, f"{reason}; the back end may have frozen it")
        is_number = not isinstance(self._undecided[place].value, bool)
        if is_number:
            reason = f"Python reads a number at {_shown(place)}, and eager gives another answer for some other numbers"
            remedy = "Keep the number in a tensor, and write any decision on it with torch.where or torch.cond"
            harmless, verdict = "the frozen number is right for all your inputs", "the export froze it"
        else:
            remedy = "Write the decision with torch.where or torch.cond, so that the graph has both sides"
            harmless, verdict = "none of your inputs takes the other side", "the export froze it, and lacks that branch"
        if self.reach.traced_lines:
            harmless += ", or the file is from a model that was rewritten so"
            verdict = "tracing freezes it, and the file has no branch on a value"
        advice = f"{remedy}. If {harmless}, say so with Target(fixed_decisions=[{place.source!r}])."
        finding = Finding.LEFT_OUT if self.loaded.search == "off" and not is_number else Finding.NOT_CHECKED
        return Conclusion(_ITEM, finding, f"{reason}; {verdict}", advice)


def _shown(place: Place) -> str:
    return f"{place} (`{place.source[:80]}`)"
