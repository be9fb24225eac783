"""The work of one point. Prediction and the real run both do it with this code, so they cannot drift apart."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from torchparity.experiments.sweep.plan import Settings, library
from torchparity.measure import fake
from torchparity.measure.ledger import Ledger, Trace, Use
from torchparity.models import dynamic, loading, subject, sweep_models, tree
from torchparity.models.dynamic import BoundAxis
from torchparity.models.inputs import Inputs
from torchparity.models.recipe import Recipe
from torchparity.models.subject import Subject
from torchparity.models.target import Target
from torchparity.results.record import Case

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
    def recipe(self) -> Recipe:
        return Recipe(
            batch_size=SMALL_BATCH,
            seq_len=int(self.case.variant.get("seq_len", 0)) or None,
            training=self.case.mode == "training",
            seed=int(self.case.variant.get("seed", 0)),
        )

    def axes(self, target: Target, example: Inputs) -> tuple[BoundAxis, BoundAxis | None]:
        """The batch axis, and the sequence axis if there is one to set."""
        declared = {axis.name: axis for axis in self.settings.target(self.case.model).applied_to(target).dynamic_axes}
        batch = dynamic.bind(declared.get(dynamic.BATCH) or dynamic.batch_axis(example), example)
        return batch, dynamic.bind(declared[SEQUENCE], example) if SEQUENCE in declared else None

    def local_files(self) -> dict[str, str]:
        """Hashes of the user's files that building the model has imported."""
        return loading.local_sources(self.modules_before) if self.is_users else {}

    def load(self) -> "Loaded":
        """The model with real weights, on its device."""
        if self.is_users and fake.any_left():
            # A cache in the user's code may hold tensors without values, so that code is imported afresh.
            files = {str(Path(name).absolute()) for name in self.local_files()}
            for name in set(sys.modules) - self.modules_before:
                if sys.modules[name] and vars(sys.modules[name]).get("__file__") in files:
                    del sys.modules[name]
        built, spec = sweep_models.build(self.name, self.recipe), self.settings.backend(self.case.backend)
        target = replace(built.target, dynamic_axes=())
        if tolerance := spec.tolerance or self.settings.target(self.case.model).tolerance:
            target = tolerance.applied_to(target)
        ready = subject.prepare(
            target,
            dtype=self.case.dtype,
            device=str(self.device),
            training=self.recipe.training,
            precision=spec.precision,
            seed=self.recipe.seed,
        )
        batch, sequence = self.axes(built.target, ready.example)
        if sequence and (length := self.recipe.seq_len):
            example, *more = (sequence.resize(inputs, length) for inputs in (ready.example, *ready.more_inputs))
            ready = replace(ready, example=example, more_inputs=more)
        return Loaded(ready, batch, built.weights, built.target)


@dataclass(frozen=True)
class Loaded:
    subject: Subject
    batch: BoundAxis
    weights: str
    target: Target

    def inputs(self, batch_size: int) -> Inputs:
        return self.batch.resize(self.subject.example, batch_size)

    def subject_at(self, batch_size: int) -> Subject:
        more = [self.batch.resize(inputs, batch_size) for inputs in self.subject.more_inputs]
        return replace(self.subject, example=self.inputs(batch_size), more_inputs=more)


class Step:
    """A forward pass; in training also a backward pass and a step of the optimizer."""

    def __init__(self, module: torch.nn.Module, source: Source) -> None:
        self._module, self._device, self._training = module, source.device, source.recipe.training
        self._autocast = subject.AUTOCASTS.get(source.case.dtype)
        self._trained = [value for value in module.parameters() if value.requires_grad and self._training]
        self._optimizer = self._make_optimizer(str(source.case.variant.get("optimizer", "sgd")))

    def _make_optimizer(self, name: str) -> torch.optim.Optimizer | None:
        if not self._trained:
            return None
        # A rate of zero does the same work as any other. `foreach` is spelt out as torch would choose it,
        # since it chooses otherwise for fake tensors.
        options: dict[str, Any] = {"lr": 0.0, "foreach": self._device.type in ("cuda", "xpu")}
        if name == "sgd":
            return torch.optim.SGD(self._trained, **options)
        if name == "adam":
            return torch.optim.Adam(self._trained, **options)
        return torch.optim.SGD(self._trained, momentum=0.9, **options)

    def prime(self, inputs: Inputs) -> None:
        """An optimizer makes its state in its first step, so only later steps show the real peak."""
        optimizer = self._optimizer
        if optimizer and not optimizer.state and optimizer.defaults.get("momentum") != 0:
            self(inputs)

    def __call__(self, inputs: Inputs, call: Callable[..., Any] | None = None, ledger: Ledger | None = None) -> None:
        autocast = torch.autocast(self._device.type, self._autocast) if self._autocast else nullcontext()
        with torch.set_grad_enabled(self._training), autocast:
            output = (self._module if call is None else call)(*inputs.args, **inputs.kwargs)
        if not self._training:
            return
        try:
            _loss(output).backward()
            if ledger:
                ledger.declare((value.grad for value in self._trained if value.grad is not None), Use.GRADIENTS)
                ledger.new_use = Use.OPTIMIZER_STATE
            if self._optimizer:
                self._optimizer.step()
        finally:
            for value in self._trained:
                value.grad = None

    def ledger(self, inputs: Inputs) -> Ledger:
        """A ledger that knows of everything which exists before a step."""
        ledger = Ledger(self._device)
        states = self._optimizer.state.values() if self._optimizer else ()
        ledger.declare(inputs.tensors().values(), Use.ACTIVATIONS)
        ledger.declare(fake.constants(self._module), Use.BUFFERS)
        ledger.declare(self._module.parameters(), Use.PARAMETERS)
        ledger.declare((v for state in states for v in state.values() if torch.is_tensor(v)), Use.OPTIMIZER_STATE)
        return ledger

    def trace(self, inputs: Inputs) -> Trace:
        self.prime(inputs)
        ledger = self.ledger(inputs)
        with ledger.following():
            self(inputs, ledger=ledger)
        return ledger.trace()


def _loss(output: Any) -> torch.Tensor:
    """The model's own loss, or else the mean of its outputs, which adds next to nothing to time or memory."""
    leaves = tree.leaves(output, "out")
    live = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, torch.Tensor) and leaf.requires_grad}
    if not live:
        raise ValueError("no output has a gradient, so there is nothing to train")
    terms = [live["out.loss"]] if "out.loss" in live else live.values()
    return torch.stack([term.mean().real.float() for term in terms]).sum()
