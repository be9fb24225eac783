"""The predicted memory of each point of a job."""

import itertools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from torchparity.errors import describe
from torchparity.experiments.sweep.grid import MAX_BATCH_SIZE
from torchparity.experiments.sweep.workload import SMALL_BATCH, Loaded, Source, Step
from torchparity.measure import fake, prediction
from torchparity.measure.ledger import Trace
from torchparity.measure.prediction import Line
from torchparity.models import subject, sweep_models
from torchparity.models.inputs import Inputs
from torchparity.models.target import Target
from torchparity.results.failure import CaseFailed, Steps, is_out_of_memory
from torchparity.results.record import Stage, Status

# How a prediction was made
TRACED, SCALED, SMALL_RUN = "traced", "scaled", "small_run"
_LARGEST_SMALL_RUN = 2 * SMALL_BATCH


@dataclass(frozen=True)
class Forecast:
    trace: Trace
    method: str


class _FakeModel:
    """A model that runs on shapes alone."""

    def __init__(self, target: Target, source: Source) -> None:
        self._faker = fake.Faker(source.device, subject.CASTS.get(source.case.dtype))
        self._example = Inputs.of(target.module, target.args, target.kwargs)
        self._batch, self._sequence = source.axes(target, self._example)
        self._seq_len = source.recipe.seq_len
        module = self._faker.module(target.module).train(source.recipe.training)
        self._step = Step(module, source)
        self.own_batch = self._batch.size(self._example)
        self.weight_bytes = sum(parameter.nbytes for parameter in module.parameters())

    def trace(self, batch: int) -> Trace:
        def resized(name: str, tensor: torch.Tensor) -> torch.Tensor:
            shape = list(tensor.shape)
            for axis, size in ((self._batch, batch), (self._sequence, self._seq_len)):
                if axis and size and name in axis.dims:
                    shape[axis.dims[name]] += size - axis.size(self._example)
            return self._faker.tensor(tensor, shape)

        inputs = self._example.map(resized)
        with self._faker.active():
            return self._step.trace(inputs)


class Forecaster:
    """Traces with fake tensors. A model that needs its tensors' values is really run, at small batches only."""

    def __init__(self, source: Source, batches: Sequence[int], steps: Steps, room: int) -> None:
        self._source, self._batches, self._steps, self._room = source, sorted(batches), steps, room
        self._traces: dict[int, Trace | str] = {}  # or why there is none
        self._loaded: Loaded | None = None
        self._real = self._needs_values = False
        self._weight_bytes = 0
        self._own_batch = SMALL_BATCH
        self._trace: Callable[[int], Trace]
        try:
            self._use_fake(sweep_models.outline(source.name, source.recipe))
        except (Exception, SystemExit) as error:
            print(f"The model cannot be built without values ({describe(error)}), so its weights are allocated.")
            loaded = self._load()
            try:
                self._use_fake(loaded.target)
            except Exception as second:
                self._use_real(describe(second))

    @property
    def allocated(self) -> bool:
        """Whether predicting took real weights."""
        return self._loaded is not None

    def at(self, batch: int) -> Forecast:
        """Raises ``CaseFailed``: ``skipped`` if the model rejects this batch, and a failure if it runs at none."""
        low, high = self._anchors()
        # A user's code may do anything at one size, so each of its points is traced.
        if not self._real and not self._source.is_users and low < batch < high and (line := self._line()):
            return Forecast(line.at(batch), SCALED)
        if self._real and batch > self._small_run_limit() and (line := self._line()):
            return Forecast(line.at(batch), SMALL_RUN)
        outcome = self._attempt(min(batch, self._small_run_limit()) if self._real else batch)
        if isinstance(outcome, Trace):
            return Forecast(outcome, SMALL_RUN if self._real else TRACED)
        if not self._needs_values and self._runs_at_all():
            raise CaseFailed(Status.SKIPPED, Stage.PREDICT, f"the model rejects this batch size: {outcome}")
        if self._real:
            raise CaseFailed(Status.EAGER_FAIL_TO_RUN, Stage.PREDICT, outcome)
        self._use_real(outcome)  # Only real tensors can tell a broken model from one that cannot be traced.
        return self.at(batch)

    def largest_batch(self, budget: int) -> int | None:
        """Of all sizes, swept or not. None where memory is not linear in the batch."""
        line = self._line()
        if line is None:
            return None
        if (largest := line.largest_batch(budget, MAX_BATCH_SIZE)) >= SMALL_BATCH:
            return largest
        single = self._attempt(1)
        return int(isinstance(single, Trace) and single.peak <= budget)

    def _use_fake(self, target: Target) -> None:
        model = _FakeModel(target, self._source)
        self._trace, self._own_batch, self._weight_bytes = model.trace, model.own_batch, model.weight_bytes

    def _use_real(self, why: str) -> None:
        needed = self._weight_bytes * (4 if self._source.recipe.training else 1)
        if needed > self._room:
            detail = f"the model cannot be traced without values, and is too large to run for a prediction: {why}"
            raise CaseFailed(Status.EAGER_FAIL_TO_RUN, Stage.PREDICT, detail)
        print(f"The model cannot be traced without values ({why}), so it is run at small batch sizes.")
        loaded = self._load()
        step = Step(loaded.subject.module, self._source)
        self._trace = lambda batch: step.trace(loaded.inputs(batch))
        self._own_batch, self._real, self._traces = loaded.batch.size(loaded.subject.example), True, {}
        self._needs_values = False

    def _load(self) -> Loaded:
        if self._loaded is None:
            with self._steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
                self._loaded = self._source.load()
            self._steps.enter(Stage.PREDICT)
        return self._loaded

    def _attempt(self, batch: int) -> Trace | str:
        if batch not in self._traces:
            try:
                self._traces[batch] = self._trace(batch)
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                if self._real and is_out_of_memory(error):
                    raise CaseFailed(Status.OOM, Stage.PREDICT, describe(error)) from None
                self._traces[batch] = describe(error)
                self._needs_values |= fake.needs_values(error)
        return self._traces[batch]

    def _small_run_limit(self) -> int:
        return max(_LARGEST_SMALL_RUN, self._own_batch)

    def _anchors(self) -> tuple[int, int]:
        """The two batch sizes that the line goes through."""
        if self._real:
            return SMALL_BATCH, self._small_run_limit()
        sizes = [batch for batch in self._batches if batch > 1] or [SMALL_BATCH]
        if len(sizes) == 1:
            sizes = sorted([sizes[0], 2 * SMALL_BATCH if sizes[0] == SMALL_BATCH else SMALL_BATCH])
        return sizes[0], sizes[-1]

    def _line(self) -> Line | None:
        low, high = self._anchors()
        first, second = self._attempt(low), self._attempt(high)
        if isinstance(second, str):
            return prediction.rough(low, first) if self._real and isinstance(first, Trace) else None
        line = prediction.fit(low, first, high, second) if isinstance(first, Trace) else None
        if self._real:
            return line or prediction.rough(high, second)
        between = (item for item in self._traces.items() if item[0] > 1)
        agrees = line and all(isinstance(seen, Trace) and seen.peak == line.at(size).peak for size, seen in between)
        return line if agrees else None

    def _runs_at_all(self) -> bool:
        tried = (self._attempt(batch) for batch in (self._own_batch, *self._anchors()))
        return any(isinstance(outcome, Trace) for outcome in itertools.chain(list(self._traces.values()), tried))
