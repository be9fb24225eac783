"""Running the points of a job for real, from the smallest batch up."""

import functools
import gc
import shutil
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from torchparity.backends.base import BaseBackend
from torchparity.check.pipeline import SharedModel, run_check
from torchparity.check.workspace import Workspace
from torchparity.measure import memory, timing
from torchparity.measure.ledger import Trace, Use
from torchparity.measure.step import Step
from torchparity.models.loaded import AUTOCASTS, CASTS
from torchparity.report.sections.sweep import size_text
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.payloads import SweepData
from torchparity.results.record import Case, Performance, Result, Stage, Status
from torchparity.runner import machine
from torchparity.runner.channel import Task
from torchparity.workflows.sweep import budget
from torchparity.workflows.sweep.workload import Source, SweepModel


@dataclass
class _Model:
    sizes: SweepModel
    step: Step

    @property
    def weights(self) -> str | None:
        return self.sizes.loaded.weights


class Runs:
    """The caller has the machine to itself. The model is built when the first point needs it."""

    def __init__(self, source: Source, task: Task, steps: Steps) -> None:
        self._source, self._task, self._steps = source, task, steps
        self._pace = budget.Pace(source.settings.time_budget)
        self._model: _Model | CaseFailed | None = None

    def run(self, case: Case, predicted: Trace) -> Result:
        """Raises ``CaseFailed`` for a point that fails, and with the status ``predicted`` for one not run."""
        assert case.batch_size
        gc.collect()
        backend = self._source.backend
        self._hold_back(self._beyond_memory(predicted, checked=backend is not None))
        dtype = (CASTS | AUTOCASTS).get(case.dtype, torch.float32)
        rate = budget.flops_per_second(self._source.device, dtype)
        self._hold_back(self._pace.beyond_arithmetic(predicted.flops, rate))
        model = self._load()
        self._steps.enter(Stage.EAGER)
        self._hold_back(self._pace.beyond_pilots(case.batch_size, lambda size: self._pilot(model, size)))
        return self._on_backend(case, model, backend) if backend else self._eager(case, model)

    @staticmethod
    def _hold_back(reason: str | None) -> None:
        if reason:
            raise CaseFailed(Status.PREDICTED, Stage.PREDICT, f"not run: {reason}")

    def _beyond_memory(self, predicted: Trace, *, checked: bool) -> str | None:
        device, weights = self._source.device, predicted.breakdown()[Use.PARAMETERS]
        if self._model is None and device.type != "cpu" and weights > (host := machine.free_memory()):
            return f"its weights are built on the host, and take {size_text(weights)} with {size_text(host)} free"
        held = weights if isinstance(self._model, _Model) else 0
        return budget.beyond_free_memory(predicted, budget.free_memory(device) + held, checked=checked)

    def _load(self) -> _Model:
        if self._model is None:
            try:
                with self._steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
                    sizes = self._source.load()
                    self._model = _Model(sizes, self._source.step(sizes.loaded.module))
            except CaseFailed as failure:
                self._model = failure
        if isinstance(self._model, CaseFailed):
            raise self._model
        assert self._model
        return self._model

    def _pilot(self, model: _Model, batch: int) -> float | None:
        with suppress(Exception):  # Nobody asked for this size, so its failure is no result.
            inputs = model.sizes.inputs(batch)
            step = model.step.to_time(lambda: inputs)
            first = timing.seconds(step)
            # The first call at a size also chooses kernels, which weighs on a short step.
            return min(first, timing.seconds(step)) if first * budget.LEAST_STEPS < self._pace.budget else first
        return None

    def _samples(self, step: Callable[[], None], start: float) -> tuple[list[float], float | None]:
        settings, contention = self._source.settings, timing.Contention()
        samples = timing.until(step, settings.repeat, start + settings.time_budget, time.perf_counter)
        return samples, contention.share()

    def _eager(self, case: Case, model: _Model) -> Result:
        assert case.batch_size
        traces: list[Trace] = []
        with self._steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN):
            inputs = model.sizes.inputs(case.batch_size)
            start = time.perf_counter()
            model.step.prime(inputs)
            held = model.step.ledger(inputs).trace().peak
            growth = memory.peak_growth(lambda: traces.append(model.step.trace(inputs)), self._source.device)
            tensors = (traces[0] if traces else model.step.trace(inputs)).peak
        with self._steps.attempt(Stage.TIMING, Status.EAGER_FAIL_TO_RUN):
            samples, waited = self._samples(model.step.to_time(lambda: inputs), start)
        latency = statistics.median(samples)
        self._pace.seen[case.batch_size] = latency / 1000
        process = None if growth is None else held + growth
        timed = Performance(
            threads=self._task.threads,
            eager_samples_ms=samples,
            eager_ms=latency,
            eager_peak_bytes=process,
            contention=waited,
        )
        data = _figures(case.batch_size, latency, tensors, process)
        return case.result(Status.PASS, Stage.TIMING, performance=timed, data=data, weights=model.weights)

    def _on_backend(self, case: Case, model: _Model, backend: BaseBackend) -> Result:
        """The back end is checked at this very batch size, and timed only if it passes."""
        assert case.batch_size
        workspace = Workspace(self._task.scratch / "backend", self._task.threads, self._steps)
        shutil.rmtree(workspace.folder, ignore_errors=True)
        at_size = functools.partial(model.sizes.loaded_at, case.batch_size)
        outcome = run_check(SharedModel(at_size), backend.resolve(), self._source.options, workspace)
        if outcome.status != Status.PASS:
            return outcome.result(case, weights=model.weights)
        inputs, prepared = model.sizes.inputs(case.batch_size), outcome.prepared
        assert prepared
        with self._steps.attempt(Stage.TIMING, Status.FAIL_TO_RUN), prepared.settings():
            step = model.step.to_time(lambda: inputs, prepared.default_call or prepared.call)
            step()  # The verdict also took gradients of the inputs, so a compiler may have a graph to build here.
            start = time.perf_counter()
            samples, waited = self._samples(step, start)
            before = model.step.ledger(inputs).trace().breakdown()
            prepared.release_memory()
            growth = memory.peak_growth(step, self._source.device)
        if cause := prepared.fallback():
            raise CaseFailed(Status.FAIL_TO_RUN, Stage.TIMING, cause.message, cause)
        if prepared.file_bytes:
            before |= {Use.PARAMETERS: prepared.file_bytes, Use.BUFFERS: 0}
        latency, process = statistics.median(samples), None if growth is None else sum(before.values()) + growth
        timed = Performance(
            threads=self._task.threads,
            backend_samples_ms=samples,
            backend_ms=latency,
            backend_peak_bytes=process,
            contention=waited,
        )
        # A back end's own tensors cannot be followed, so the process's figure is all there is.
        data = _figures(case.batch_size, latency, process, process)
        return replace(outcome, stage=Stage.TIMING).result(case, performance=timed, data=data, weights=model.weights)


def _figures(batch: int, latency_ms: float, measured: int | None, process: int | None) -> SweepData:
    throughput = 1000 * batch / latency_ms
    return SweepData(
        measured_peak_bytes=measured, process_peak_bytes=process, latency_ms=latency_ms, throughput=throughput
    )
