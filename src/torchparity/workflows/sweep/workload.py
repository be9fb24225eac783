"""The work of one point. Prediction and the real run both do it with this code, so they cannot drift apart."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from torchparity.backends.base import BaseBackend
from torchparity.check import pipeline
from torchparity.measure import fake
from torchparity.measure.step import Step
from torchparity.models import dynamic
from torchparity.models.case_options import CaseOptions
from torchparity.models.dynamic import BoundAxis
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import AUTOCASTS, LoadedModel
from torchparity.models.suites import sweep_models
from torchparity.models.target import Target
from torchparity.results import provenance
from torchparity.results.record import Case
from torchparity.workflows.sweep.plan import Settings, library

SEQUENCE = "sequence"
SMALL_BATCH = 2  # the least that batch norm can train on, and that no kernel treats as a special case


@dataclass(frozen=True)
class Source:
    """Where the model of a job comes from. ``case`` is any of the job's cases."""

    case: Case
    settings: Settings
    device: torch.device
    modules_before: set[str] = field(default_factory=lambda: set(sys.modules))

    @property
    def name(self) -> str:
        return self.settings.target(self.case.model).target

    @property
    def is_users(self) -> bool:
        return library(self.name) is None

    @property
    def options(self) -> CaseOptions:
        return replace(CaseOptions.of(self.case, str(self.device)), batch_size=SMALL_BATCH)

    @property
    def backend(self) -> BaseBackend | None:
        return self.settings.backend(self.case.backend)

    def step(self, module: torch.nn.Module) -> Step:
        optimizer = str(self.case.variant.get("optimizer", "sgd"))
        return Step(module, self.device, self.options.training, AUTOCASTS.get(self.case.dtype), optimizer)

    def axes(self, target: Target, example: Inputs) -> tuple[BoundAxis, BoundAxis | None]:
        """The batch axis, and the sequence axis if there is one to set."""
        declared = {axis.name: axis for axis in self.settings.target(self.case.model).applied_to(target).dynamic_axes}
        batch = dynamic.bind(declared.get(dynamic.BATCH) or dynamic.batch_axis(example), example)
        return batch, dynamic.bind(declared[SEQUENCE], example) if SEQUENCE in declared else None

    def load(self) -> "SweepModel":
        """The model with real weights, on its device."""
        if self.is_users and fake.any_left():
            # A cache in the user's code may hold tensors without values, so that code is imported afresh.
            for name in set(sys.modules) - self.modules_before:
                file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
                if file and Path(file).is_file() and provenance.is_users(file):
                    del sys.modules[name]
        built = sweep_models.build(self.name, self.options)
        # Each point has one size, so no axis is dynamic.
        target = replace(self.settings.target(self.case.model).applied_to(built.target), dynamic_axes=())
        ready = pipeline.load(replace(built, target=target), self.backend or BaseBackend(base=""), self.options)
        ready = replace(ready, search="off")  # At a large batch it would take the time of the sweep itself.
        batch, sequence = self.axes(built.target, ready.example)
        if sequence and (length := self.options.seq_len):
            example, *more = (sequence.resize(inputs, length) for inputs in (ready.example, *ready.more_inputs))
            ready = replace(ready, example=example, more_inputs=more)
        return SweepModel(ready, batch, built.target)


@dataclass(frozen=True)
class SweepModel:
    loaded: LoadedModel
    batch: BoundAxis
    target: Target

    def inputs(self, batch_size: int) -> Inputs:
        return self.batch.resize(self.loaded.example, batch_size)

    def loaded_at(self, batch_size: int) -> LoadedModel:
        more = [self.batch.resize(inputs, batch_size) for inputs in self.loaded.more_inputs]
        return replace(self.loaded, example=self.inputs(batch_size), more_inputs=more)
