"""The predicted memory of each point of a job."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from torchparity.common.axes import MAX_BATCH_SIZE
from torchparity.common.errors import describe
from torchparity.measure import fake, prediction
from torchparity.measure.ledger import Trace
from torchparity.measure.prediction import Line
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import CASTS
from torchparity.models.suites import sweep_models
from torchparity.models.target import Target
from torchparity.results.failure import CaseFailed, Steps, is_out_of_memory
from torchparity.results.record import Stage, Status
from torchparity.workflows.sweep.workload import SMALL_BATCH, Source, SweepModel

_LARGEST_SMALL_RUN = 4
_TRAINING_COPIES = 4  # of the weights: themselves, their gradients and Adam's two averages


@dataclass(frozen=True)
class Forecast:
    trace: Trace
    method: Literal["traced", "scaled", "small_run"]


class _FakeModel:
    """A model that runs on shapes alone."""

    def __init__(self, target: Target, source: Source) -> None:
        self._faker = fake.Faker(source.device, CASTS.get(source.case.dtype))
        self._example = Inputs.of(target.module, target.args, target.kwargs)
        self._batch, self._sequence = source.axes(target, self._example)
        self._seq_len = source.options.seq_len
        module = self._faker.module(target.module).train(source.options.training)
        self._step = source.step(module)
        self.own_batch = self._batch.size(self._example)
        self.weight_bytes = sum(parameter.nbytes for parameter in module.parameters())

    def trace(self, batch: int) -> Trace:
        def resized(name: str, tensor: torch.Tensor) -> torch.Tensor:
            shape = list(tensor.shape)
            for axis, size in ((self._batch, batch), (self._sequence, self._seq_len)):
                if axis and size and name in axis.dims:
                    for dim in axis.dims[name]:
                        shape[dim] += size - axis.size(self._example)
            return self._faker.tensor(tensor, shape)

        inputs = self._example.map(resized)
        with self._faker.active():
            return self._step.trace(inputs)


class Forecaster:
    """Traces with fake tensors. A model that needs its tensors' values is really run, at small batches only."""

    def __init__(self, source: Source, batches: Sequence[int], steps: Steps, room: int) -> None:
        self._source, self._batches, self._steps, self._room = source, batches, steps, room
        self._traces: dict[int, Trace | str] = {}  # or why there is none
        self._loaded: SweepModel | None = None
        self._needs_values = False
        self._fake = self._faked(lambda: sweep_models.outline(source.name, source.options))
        if self._fake is None:
            target = self._load().target
            self._fake = self._faked(lambda: target)

    @property
    def allocated(self) -> bool:
        """Whether predicting took real weights."""
        return self._loaded is not None

    def at(self, batch: int) -> Forecast:
        """Raises ``CaseFailed``: ``skipped`` if the model rejects this batch, and a failure if it runs at none."""
        real, anchors = self._fake is None, self._anchors()
        if real and batch > anchors[-1]:
            if line := self._line():
                return Forecast(line.at(batch), "small_run")
            raise CaseFailed(
                Status.EAGER_FAIL_TO_RUN, Stage.PREDICT, f"at batch {anchors[0]}: {self._attempt(anchors[0])}"
            )
        # A user's code may do anything at one size, so each of its points is traced.
        if not real and not self._source.is_users and anchors[0] < batch < anchors[-1] and (line := self._line()):
            return Forecast(line.at(batch), "scaled")
        outcome = self._attempt(batch)
        if isinstance(outcome, Trace):
            return Forecast(outcome, "small_run" if real else "traced")
        if not self._needs_values and self._runs_at_all():
            raise CaseFailed(Status.SKIPPED, Stage.PREDICT, f"the model rejects this batch size: {outcome}")
        if real:
            raise CaseFailed(Status.EAGER_FAIL_TO_RUN, Stage.PREDICT, outcome)
        self._go_real(outcome)  # Only real tensors can tell a broken model from one that cannot be traced.
        return self.at(batch)

    def largest_batch(self, budget: int) -> int | None:
        """Of all sizes, swept or not. None where memory is not known to be linear in the batch."""
        line = self._line()
        if line is None:
            return None
        if (largest := line.largest_batch(budget, MAX_BATCH_SIZE)) >= SMALL_BATCH:
            return largest
        single = self._attempt(1)
        return int(isinstance(single, Trace) and single.peak <= budget)

    def _faked(self, target: Callable[[], Target]) -> _FakeModel | None:
        try:
            return _FakeModel(target(), self._source)
        except (Exception, SystemExit) as error:
            print(f"Real tensors are needed, since building the model without values gave {describe(error)}")
            return None

    def _go_real(self, why: str) -> None:
        assert self._fake
        if self._fake.weight_bytes * (_TRAINING_COPIES if self._source.options.training else 1) > self._room:
            detail = f"the model cannot be traced without values, and is too large to run for a prediction: {why}"
            raise CaseFailed(Status.EAGER_FAIL_TO_RUN, Stage.PREDICT, detail)
        print(f"The model is run at small batch sizes, since tracing it without values gave {why}")
        self._fake, self._traces, self._needs_values = None, {}, False

    def _load(self) -> SweepModel:
        if self._loaded is None:
            with self._steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
                self._loaded = self._source.load()
            self._steps.enter(Stage.PREDICT)
        return self._loaded

    def _attempt(self, batch: int) -> Trace | str:
        if batch not in self._traces:
            model = self._fake or self._load()
            try:
                if isinstance(model, SweepModel):
                    self._traces[batch] = self._source.step(model.loaded.module).trace(model.inputs(batch))
                else:
                    self._traces[batch] = model.trace(batch)
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                if is_out_of_memory(error):
                    raise CaseFailed(Status.OOM, Stage.PREDICT, describe(error)) from None
                self._traces[batch] = describe(error)
                self._needs_values |= fake.needs_values(error)
        return self._traces[batch]

    def _own_batch(self) -> int:
        return self._fake.own_batch if self._fake else self._load().batch.size(self._load().loaded.example)

    def _anchors(self) -> list[int]:
        """The sizes that a line can be drawn from, in order.

        A user's code sees a size that nobody asked for only where a point cannot be predicted otherwise:
        a crash there would be blamed on an innocent point.
        """
        own = self._own_batch()
        limit = MAX_BATCH_SIZE if self._fake else max(_LARGEST_SMALL_RUN, own)
        sizes = {batch for batch in self._batches if batch <= limit} | ({own} if self._source.is_users else set())
        if not self._source.is_users or max(self._batches) > limit:
            for spare in (SMALL_BATCH, SMALL_BATCH + 1):
                sizes |= {spare} if len(sizes - {1}) < 2 else set()
        return sorted(sizes - {1} if len(sizes) > 2 else sizes)  # Kernels treat a batch of 1 as a special case.

    def _line(self) -> Line | None:
        anchors = self._anchors()
        low, high = anchors[0], anchors[-1]
        ends = {size: trace for size in (low, high) if isinstance(trace := self._attempt(size), Trace)}
        line = prediction.fit(low, ends[low], high, ends[high]) if len(ends) == 2 else None
        traced = {size: trace for size, trace in self._traces.items() if isinstance(trace, Trace)}
        if self._fake is None:
            return line or (prediction.rough(max(traced), traced[max(traced)]) if traced else None)
        agrees = line and all(trace.peak == line.at(size).peak for size, trace in traced.items() if size > 1)
        return line if agrees else None

    def _runs_at_all(self) -> bool:
        sizes = [*self._traces, self._own_batch(), *self._anchors()]
        return any(isinstance(self._attempt(size), Trace) for size in sizes)
