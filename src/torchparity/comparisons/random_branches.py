"""Inputs on which a model draws random numbers although it draws none on its example, as on a branch of its own."""

from collections.abc import Iterator
from dataclasses import replace

from torchparity.calls.quantity import Kind
from torchparity.calls.trial import Trial
from torchparity.comparisons import distribution
from torchparity.comparisons.base import Sides
from torchparity.comparisons.conclusion import Conclusion
from torchparity.comparisons.mismatches import Deviations, wrong
from torchparity.comparisons.reference import randomness
from torchparity.comparisons.reference.tolerance import Deviation
from torchparity.hardware import devices
from torchparity.models.inputs import Calls

_MOST_SAMPLED = 2  # inputs, as for a model that always draws


class RandomBranches:
    """Such an input is judged as if it were the example of a random model."""

    def __init__(self, sides: Sides) -> None:
        self._sides = sides
        self._sampled: list[tuple[Sides, Trial]] = []
        self.notes: dict[str, None] = {}

    def without_other_draws(self, trial: Trial, deviations: Deviations) -> Deviations:
        """Leaves out the differences which mean only that the back end draws its own numbers."""
        reference, remaining = self._sides.reference, dict(deviations)
        if reference.loaded.training and reference.random_state:  # The back end was asked for eager's draws.
            return deviations
        suspects = {name: each for name, each in wrong(deviations).items() if name.path not in reference.random}
        for call, inputs in enumerate(trial.calls.inputs, 1):
            of_call = {name: each for name, each in suspects.items() if name.call == call}
            alone = replace(trial, calls=Calls.single(inputs), kept=None)
            if not of_call or not self._draws(alone):
                continue
            sides = self._with_example(alone)
            others = [name for name, each in of_call.items() if distribution.is_other_draw(sides, name, each)]
            if others and reference.loaded.training:  # Gradients follow the draws, and so does all after the step.
                others += [name for name in of_call if name.kind in (Kind.GRADIENT, Kind.OUTPUT_AFTER_STEP)]
            remaining |= dict.fromkeys(others, Deviation(0.0))
            if others and len(self._sampled) < _MOST_SAMPLED and len(trial.calls.inputs) == 1:
                self._sampled.append((sides, trial))
        return remaining

    def _draws(self, trial: Trial) -> bool:
        loaded = self._sides.reference.loaded
        trial.kept = self._sides.reference.run_eager(trial.calls)
        after = devices.torch_random_state(loaded.device)
        devices.seed(loaded.seed)
        return after != devices.torch_random_state(loaded.device)

    def _with_example(self, trial: Trial) -> Sides:
        usual = self._sides.reference
        example = replace(trial, proposal=replace(trial.proposal, is_generated=False))
        reference = replace(usual, loaded=replace(usual.loaded, example=trial.inputs), trials=[example], answers={})
        randomness.find_random_outputs(reference, trial.eager)
        return replace(self._sides, reference=reference, own_draws={})

    def conclusions(self) -> Iterator[Conclusion]:
        for sides, trial in self._sampled:
            comparison = distribution.Distribution(sides)
            yield from comparison.on([trial])
            self.notes |= comparison.notes
