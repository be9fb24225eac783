"""The user's data, one batch after another."""

from collections.abc import Iterator

from torchparity.calls.trial import Proposal, Trial
from torchparity.comparisons.conclusion import DATA, Conclusion, Finding
from torchparity.models.examples import Batch
from torchparity.models.inputs import Calls, Inputs
from torchparity.probes import later_calls
from torchparity.probes.base import Probe
from torchparity.results.failure import Steps
from torchparity.results.record import Stage, Status

_BATCHES_IN_A_ROW = 4


class RealData(Probe):
    level = "off"
    _proposed = _ran = 0
    _is_read = False

    def proposals(self) -> Iterator[Proposal]:
        if not self.loaded.data:
            return
        batches, first = self.loaded.data.batches(), list[Inputs]()
        while batch := _next(batches):
            self._proposed += 1
            first += [batch.inputs][: _BATCHES_IN_A_ROW - len(first)]
            yield _proposal(batch)
        self._is_read = True
        self.notes += self.loaded.data.notes()
        if self._proposed == 1:  # The one batch may be the example itself.
            yield Proposal("the data with its rows in reverse order", lambda: _reversed(first[0]), is_real=True)
        if self.reference.state or self.loaded.feedback:
            count = later_calls.many(self) if self.reference.state else _BATCHES_IN_A_ROW
            calls = Calls(later_calls.taking_turns(first, count), self.loaded.feedback)
            yield Proposal(f"{count} batches of the data in a row", lambda: calls, is_real=True)

    def saw(self, trial: Trial) -> None:
        self._ran += trial.proposal.batch is not None

    def conclusions(self) -> Iterator[Conclusion]:
        if self._is_read and self._ran == self._proposed:
            yield Conclusion(DATA, Finding.HELD)


def _next(batches: Iterator[Batch]) -> Batch | None:
    with Steps().attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
        return next(batches, None)


def _proposal(batch: Batch) -> Proposal:
    return Proposal(batch.name, lambda: batch.inputs, is_given=True, is_generated=False, is_real=True, batch=batch)


def _reversed(inputs: Inputs) -> Inputs:
    rows = next((len(tensor) for tensor in inputs.tensors().values() if tensor.dim()), 0)
    return inputs.map(lambda _, tensor: tensor.flip(0) if tensor.shape[:1] == (rows,) else tensor)
