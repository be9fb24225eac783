"""The usual comparison: every element of every output, gradient and side effect, within its tolerance."""

import statistics
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind
from torchparity.calls.trial import Proposal, Trial
from torchparity.comparisons import distribution, generation, half_precision, mismatches, padding
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.choices import boundaries
from torchparity.comparisons.choices.alternatives import Alternatives
from torchparity.comparisons.choices.ties import Ties
from torchparity.comparisons.conclusion import GRADIENTS, Conclusion, Finding
from torchparity.comparisons.mismatches import Deviations, Mismatches, wrong
from torchparity.comparisons.random_branches import RandomBranches
from torchparity.comparisons.reference import answers
from torchparity.comparisons.reference.reference import Answer
from torchparity.comparisons.reference.tolerance import Deviation
from torchparity.comparisons.sensitivity import Sensitivity
from torchparity.models.loaded import LoadedModel
from torchparity.results.record import Stage, Status
from torchparity.results.signature import DTYPE, DTYPE_AND_VALUES

_MOST_CURVES, _MOST_LISTED = 8, 32
_TIES_WORK = 1e9  # in the units of `Watch.work`
_FEWEST_TIE_RUNS, _MOST_TIE_RUNS = 24, 600
_SEARCH_TIE_RUNS = 240  # for all generated inputs together


class Elements(Comparison):
    def __init__(self, sides: Sides) -> None:
        super().__init__(sides)
        self._mismatches, self._sensitivity = Mismatches(sides), Sensitivity(sides)
        self._random_branches = RandomBranches(sides)
        self._undecided: list[Conclusion] = []
        self._worst = 0.0
        self._step_errors: dict[str, list[float]] = {}  # for each input of several calls
        self._widened_sensitivity = self._widened_part = 0.0
        self._tie_runs_left = _SEARCH_TIE_RUNS
        self._is_range_noted = False

    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return not loaded.requirements

    def wants(self, proposal: Proposal, is_thorough: bool) -> bool:
        """The search ends once it has nothing more to find."""
        differing = self._mismatches.settled(proposal)
        if is_thorough or not differing:
            return True
        outputs = set(self.reference.output_paths) - self.sides.lacks
        return all(name.kind == Kind.OUTPUT for name in differing) and not outputs <= {name.path for name in differing}

    def add(self, trial: Trial, got: Observation) -> None:
        if not self.wants(trial.proposal, trial.is_thorough):
            return
        known = self._mismatches.no_news(trial, got)
        settled = {name.path for name in known} | self.sides.lacks
        settled |= distribution.settled_outputs(self.sides, got)
        if not trial.is_thorough and self._sensitivity.looks_right(trial, got, settled):
            self._sensitivity.add_screened(trial)
            return
        with self.sides.steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN, f"on input '{trial.name}'"):
            if not trial.is_thorough and not trial.proposal.extreme and self._hides_a_new_nan(trial):
                return
            answer = answers.of(self.reference, trial)
        self.sides.steps.enter(Stage.COMPARE)
        self._sensitivity.add(trial, answer)
        deviations = self._random_branches.without_other_draws(trial, self._deviations(answer, got))
        is_new = any(name not in known for name in wrong(deviations))
        if is_new:
            deviations = self._second_look(trial, answer, got, deviations)
        if is_new and wrong(deviations) and self._is_beyond_half_precision(trial, answer):
            return
        self._record(trial, deviations)

    def _is_beyond_half_precision(self, trial: Trial, answer: Answer) -> bool:
        if not half_precision.is_beyond_the_range(
            self.sides, trial, lambda got: not wrong(self._deviations(answer, got))
        ):
            return False
        if not self._is_range_noted:
            self.notes[f"the generated input '{trial.name}' is beyond half precision, so it does not count"] = None
        self._is_range_noted = True
        return True

    def _hides_a_new_nan(self, trial: Trial) -> bool:
        """Whether eager made a NaN on the way that an operator such as argmax then hid. That is not ordinary use."""
        if not trial.proposal.is_generated:
            return False
        return self.reference.orders_nan(trial.calls) and not self.reference.orders_nan(self.reference.trials[0].calls)

    def _deviations(self, answer: Answer, got: Observation) -> Deviations:
        found = mismatches.measure(self.sides, answer, got)
        for name, deviation in wrong(found).items():
            if distribution.is_other_draw(self.sides, name, deviation):
                found[name] = Deviation(0.0)
        return found

    def _second_look(self, trial: Trial, answer: Answer, got: Observation, deviations: Deviations) -> Deviations:
        """More than one answer may be right. Finding the others costs eager runs, so only a mismatch pays for that."""
        mended, note = padding.without_padding(self.reference, trial, got), padding.NOTE
        if not mended and self.sides.is_handwritten:
            mended, note = padding.without_leading_padding(trial, got), padding.LEADING_NOTE
        if mended:
            got, deviations = mended, self._deviations(answer, mended)
            if not wrong(deviations):
                self.notes[note] = None
                return deviations
        if cached := generation.answer_with_cache(self.reference, answer):
            self.notes[f"on '{trial.name}' the reference is eager with its cache, because {generation.RESCALED}"] = None
            answer, deviations = cached, self._deviations(cached, got)
            if not wrong(deviations):
                return deviations
        if not cached and any(deviation.is_by_slice for deviation in wrong(deviations).values()):
            answer = answers.derive(self.reference, trial, is_careful=True)
            deviations = self._deviations(answer, got)
        with suppress(Exception):  # A model that cannot be run in these ways gets no allowance.
            if wrong(deviations) and not self.loaded.samples:
                deviations = self._on_boundaries(answer, got) or deviations
            if wrong(deviations):
                deviations = self._at_ties(trial, answer, got, deviations)
        return deviations

    def _on_boundaries(self, answer: Answer, got: Observation) -> Deviations | None:
        widened = boundaries.widened_answer(self.reference, answer)
        if widened is None:
            return None
        deviations = self._deviations(widened, got)
        if not wrong(deviations):
            self.notes["values on a quantisation boundary were allowed to round either way"] = None
            for each in widened.values.values():
                if each.rms_limit is not None and each.sensitivity < 1:
                    self._widened_sensitivity = max(self._widened_sensitivity, each.sensitivity)
                    self._widened_part = max(self._widened_part, each.least_sensitive_part()[1])
        return deviations

    def _at_ties(self, trial: Trial, answer: Answer, got: Observation, deviations: Deviations) -> Deviations:
        compared = mismatches.compared(self.sides, answer)
        compared = {name: each for name, each in compared.items() if not self.sides.own_draws.get(name.path)}
        most = max(self._tie_runs_left // 2, _FEWEST_TIE_RUNS) if trial.proposal.is_generated else _MOST_TIE_RUNS
        budget = self.sides.runs_within(_TIES_WORK, _FEWEST_TIE_RUNS, most)
        alternatives = Alternatives(self.reference, trial, compared, got, budget)
        ties = Ties(alternatives)
        matching = ties.matching_answer() if ties.exist else None
        if trial.proposal.is_generated:
            self._tie_runs_left -= budget - alternatives.budget
        if matching is None:
            return deviations
        remaining = self._deviations(matching, got)
        if not wrong(remaining):
            self.notes["at a tie the back end chose otherwise than eager, and was right for its choice"] = None
            return remaining
        kinds = {deviation.kind for deviation in wrong(remaining).values()}
        if kinds & {DTYPE, DTYPE_AND_VALUES, "structure", "not finite"} or not ties.are_undecided(
            is_generated=trial.proposal.is_generated
        ):
            return remaining
        names = ", ".join(list(map(str, wrong(remaining)))[:3])
        reason = f"{names} was not checked on '{trial.name}', where it depends on more ties than can be tried"
        self._undecided.append(Conclusion("the ties", Finding.LEFT_OUT, reason))
        return {name: deviation for name, deviation in remaining.items() if deviation.ratio <= 1}

    def _record(self, trial: Trial, deviations: Deviations) -> None:
        self._mismatches.add(trial, deviations)
        self._worst = max([self._worst, *(deviation.ratio for deviation in deviations.values())])
        steps = max((name.call for name in deviations), default=1)
        if steps > 1 and len(self._step_errors) < _MOST_CURVES:
            errors = self._step_errors[trial.name] = [0.0] * steps
            for name, deviation in deviations.items():
                errors[name.call - 1] = max(errors[name.call - 1], float(f"{deviation.ratio:.3g}"))

    def conclusions(self) -> Iterator[Conclusion]:
        yield from self._mismatches.conclusions()
        yield from self._sensitivity.conclusions()
        yield from self._undecided
        yield from self._random_branches.conclusions()
        self.notes |= self._random_branches.notes
        for name in self._sensitivity.example:
            if name.kind in (Kind.OUTPUT, Kind.GRADIENT) and name not in self._mismatches.kinds:
                yield Conclusion(name.path if name.kind == Kind.OUTPUT else GRADIENTS, Finding.HELD)

    def record(self) -> dict[str, Any]:
        compared, sensitive = self._sensitivity.example, self._sensitivity.of_sensitive()
        by_value = {name: value for name, value in sensitive.items() if not self.sides.own_draws.get(name.path)}
        forward = [value for name, value in by_value.items() if name.kind == Kind.OUTPUT]
        gradients = [value for name, value in sensitive.items() if name.kind == Kind.GRADIENT]
        sensitivity = max(forward or by_value.values(), default=None)
        example = answers.of(self.reference, self.reference.trials[0])
        return {
            "reference": "float64" if self.reference.has_float64 else "eager",
            "outputs": len(compared),
            "blind_outputs": [str(name) for name in compared if name not in sensitive][:_MOST_LISTED],
            "sensitivity": None if sensitivity is None else max(sensitivity, self._widened_sensitivity),
            **self._sensitivity.least_sensitive_part(by_value, self._widened_part),
            "gradient_sensitivity": statistics.median(gradients) if gradients else None,
            "worst_error": self._worst if self._worst < float("inf") else None,
            "precision": str(example.precision).removeprefix("torch."),
            "sample": example.sample(),
            "step_errors": self._step_errors,
        }


def is_right(sides: Sides, trial: Trial, got: Observation) -> bool:
    """The rule for one input alone."""
    (elements := Elements(sides)).add(trial, got)
    return not any(each.finding == Finding.DIFFERS for each in elements.conclusions())
