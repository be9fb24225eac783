"""The inputs that come with the model: its example, a saved input, ``more_inputs``, and the prompts of generation."""

from collections.abc import Iterator
from pathlib import Path

from torchparity.calls import saved
from torchparity.calls.trial import EXAMPLE, Proposal
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.models.inputs import Calls
from torchparity.probes import sizes
from torchparity.probes.base import Probe
from torchparity.results.failure import Steps
from torchparity.results.record import Stage, Status


class Given(Probe):
    level = "off"
    is_thorough = True

    def proposals(self) -> Iterator[Proposal]:
        loaded = self.loaded
        yield self._proposal(EXAMPLE, Calls.single(self.example), is_real=False)  # It is often a dummy.
        if loaded.saved_input:
            with Steps().attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
                name, calls = saved.load(Path(loaded.saved_input), loaded)
            yield self._proposal(name, calls, is_real=True, is_generated=True)
        for number, inputs in enumerate(loaded.more_inputs, 2):
            yield self._proposal(f"input {number}", Calls.single(inputs), is_real=not loaded.has_made_up_inputs)
        for name, calls in loaded.sequences.items():
            yield self._proposal(name, calls, is_real=True)

    def _proposal(self, name: str, calls: Calls, *, is_real: bool, is_generated: bool = False) -> Proposal:
        resized = sizes.changed(self.loaded, calls.inputs[0])
        return Proposal(name, lambda: calls, resized, is_given=True, is_generated=is_generated, is_real=is_real)

    def conclusions(self) -> Iterator[Conclusion]:
        for reason in self.loaded.left_out:
            yield Conclusion("the given inputs", Finding.LEFT_OUT, reason)
