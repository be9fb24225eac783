"""The proof that a comparison by element could have failed, and the quick test that it allows on further inputs."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from torchparity.calls import chunks
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind, Quantity
from torchparity.calls.trial import Trial
from torchparity.comparisons import mismatches
from torchparity.comparisons.base import Sides
from torchparity.comparisons.conclusion import GRADIENTS, Conclusion, Finding
from torchparity.comparisons.reference.reference import Answer
from torchparity.comparisons.reference.tolerance import Expected

ITEM = "the sensitivity"
_BETTER_EXAMPLE = "Give an example, and weights, for which the outputs are finite and depend on the input."


class Sensitivity:
    """A quantity can fail if it stands above its rounding noise on some input, and is not the same on all."""

    def __init__(self, sides: Sides) -> None:
        self._sides, self._loaded = sides, sides.reference.loaded
        self.example: dict[Quantity, Expected] = {}
        self._best: dict[Quantity, Expected] = {}  # from the typical input on which it is the most sensitive
        self._varies: set[Quantity] = set()
        self._filled: set[Quantity] = set()
        self._finite: set[Quantity] = set()
        self._other_inputs = 0

    def add(self, trial: Trial, answer: Answer) -> None:
        compared = mismatches.compared(self._sides, answer)
        is_other = bool(self.example) and _has_other_values(trial)
        self.example = self.example or compared
        self._other_inputs += is_other
        for name, first in self.example.items():
            other = compared.get(name)
            if is_other and name not in self._varies and _differ(first, other, trial):
                self._varies.add(name)
            if other is None:
                continue
            if trial.proposal.is_typical and other.sensitivity < self._best.setdefault(name, other).sensitivity:
                self._best[name] = other
            if isinstance(other.centre, torch.Tensor) and other.centre.numel() and name not in self._finite:
                self._filled.add(name)
                if chunks.count(torch.isfinite, other.centre):
                    self._finite.add(name)

    def add_screened(self, trial: Trial) -> None:
        """For an input that ``looks_right``, and so got no tolerance of its own."""
        if not _has_other_values(trial):
            return
        self._other_inputs += 1
        values = trial.eager.values | trial.eager.effects
        for name, best in self._best.items():
            if name not in self._varies and name in values and best.tells_apart(values[name]):
                self._varies.add(name)

    def looks_right(self, trial: Trial, got: Observation, settled: Collection[str]) -> bool:
        """By the tolerances so far. Whatever this doubts gets a tolerance of its own. ``settled`` are paths."""
        ours, theirs = (side.with_effects(self._sides.effects) for side in (trial.eager, got))
        if self._sides.unpaired:
            ours, theirs = ({n: v for n, v in side.items() if self._sides.compares(n)} for side in (ours, theirs))
        if ours.keys() != theirs.keys() or trial.eager.containers != got.containers:
            return False
        for name, value in ours.items():
            if name.kind == Kind.OUTPUT and name.path in settled:
                continue
            best = self._best.get(name._replace(call=1))
            if best and name.kind == Kind.GRADIENT:  # Which of its rows are small depends on the input.
                best = replace(best, slices={})
            if best is None or not best.resembles(value, theirs[name], is_generated=trial.proposal.is_generated):
                return False
        return True

    def of_sensitive(self) -> dict[Quantity, float]:
        """The sensitivity of each quantity that can fail."""
        found = {name: best.sensitivity for name, best in self._best.items() if name in self._varies}
        found = {name: value for name, value in found.items() if value < 1}
        if not self._loaded.constants_count:
            return found
        zeros = {name: 0.0 for name, value in self.example.items() if value.is_zero}
        constants = {name: value.sensitivity for name, value in self.example.items() if value.sensitivity < 1}
        return zeros | constants | found

    def least_sensitive_part(self, names: Collection[Quantity], at_least: float) -> dict[str, object]:
        """Fields of the result's ``Accuracy``: the row or column that is the least sensitive at its own scale."""
        best = ((name, self._best.get(name)) for name in names if name.kind == Kind.OUTPUT)
        parts = [(str(name), *expected.least_sensitive_part()) for name, expected in best if expected]
        if not parts:
            return {}
        name, index, sensitivity = max(parts, key=lambda part: part[2])
        return {"least_sensitive_part": name + index, "part_sensitivity": max(sensitivity, at_least)}

    def conclusions(self) -> Iterator[Conclusion]:
        sensitive = self.of_sensitive()
        if not sensitive:
            why, advice = self._why_insensitive()
            yield Conclusion(ITEM, Finding.NOT_CHECKED, f"the check could not have failed: {why}", advice)
        if self._loaded.samples:
            return
        yield from self._gradients_without_a_value()
        for name, first in self.example.items():
            if name.kind == Kind.OUTPUT and isinstance(first.centre, torch.Tensor) and (why := self._why_blind(name)):
                is_chosen = name.path in self._sides.reference.chosen_outputs
                yield Conclusion(
                    name.path, Finding.NOT_CHECKED if is_chosen else Finding.LEFT_OUT, why, _BETTER_EXAMPLE
                )

    def _gradients_without_a_value(self) -> Iterator[Conclusion]:
        """NaN on both sides agrees, but proves nothing."""
        gradients = {name.path: each.centre for name, each in self.example.items() if name.kind == Kind.GRADIENT}
        paths = [path for path, value in gradients.items() if value.numel() and not chunks.count(torch.isfinite, value)]
        if paths:
            others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
            reason = f"on the example, eager has no finite value for the gradient of {paths[0]}{others}"
            yield Conclusion(GRADIENTS, Finding.LEFT_OUT, reason, _BETTER_EXAMPLE)

    def _why_blind(self, name: Quantity) -> str:
        """For an output that the verdict says nothing about, although others beside it may pass."""
        if name not in self._filled:
            return f"{name} was empty on every input"
        if name not in self._finite:
            return f"{name} has no finite value in eager"
        if self._best[name].sensitivity >= 1 and self._best[name].size:
            return f"the rounding noise of {name} is as large as its values"
        return ""

    def _why_insensitive(self) -> tuple[str, str]:
        outputs, loaded = list(self.example.values()), self._loaded
        if not self._filled:
            return "all outputs are empty, or are not numbers", _BETTER_EXAMPLE
        if not self._finite:
            return "every output is NaN or infinite", _BETTER_EXAMPLE
        if all(output.sensitivity >= 1 for output in outputs) and any(output.size for output in outputs):
            return "rounding noise is as large as every output", _BETTER_EXAMPLE
        if loaded.tolerance:
            why = f"no output depends on the input by more than the stated tolerance of {loaded.tolerance.relative:g}"
            return why, "Lower the tolerance. For a quantised model, use --data with --require in its place."
        if self._other_inputs:
            return "no output depends on the input by more than its rounding noise", _BETTER_EXAMPLE
        if loaded.probes or loaded.search != "off":
            why = "the example was the only input, since the model accepts no other"
            return why, "Give a second input with Target(more_inputs=...)."
        why = "the example was the only input, since the search is off"
        return why, "Leave the search on, or give a second input with Target(more_inputs=...)."


def _has_other_values(trial: Trial) -> bool:
    """The example at another size has not."""
    return (trial.proposal.has_new_values and not trial.proposal.sizes) or trial.proposal.is_given


def _differ(first: Expected, other: Expected | None, trial: Trial) -> bool:
    if other is None or first.tells_apart(other.centre) or other.tells_apart(first.centre):
        return True
    shapes = {getattr(each.centre, "shape", None) for each in (first, other)}
    return len(shapes) > 1 and not (trial.proposal.sizes or trial.proposal.batch)  # The values decide its shape.
