"""One configuration, trained for a few steps with one set of kernels."""

import copy
import time
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from torchparity.hardware import devices
from torchparity.workflows.amp.kernels import Kernels
from torchparity.workflows.amp.levels import Config
from torchparity.workflows.amp.workload import Workload, class_scores

INITIAL_SCALE, GROWTH_INTERVAL = 2.0**16, 2000
_MOST_EXTRA_STEPS = 24


class LossScale:
    """A dynamic scale halves on an overflow, and doubles after a long stretch without one."""

    def __init__(self, static: float | None) -> None:
        self.is_dynamic = static is None
        self.value = INITIAL_SCALE if static is None else static
        self._good_steps = 0

    def update(self, finite: bool) -> None:
        self._good_steps = self._good_steps + 1 if finite else 0
        if self.is_dynamic and not finite:
            self.value /= 2
        elif self.is_dynamic and self._good_steps % GROWTH_INTERVAL == 0:
            self.value *= 2


@dataclass
class Trace:
    losses: list[float] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)  # in force at each step
    skipped: list[int] = field(default_factory=list)  # steps, from 1
    milliseconds: list[float] = field(default_factory=list)
    parameters: dict[str, Tensor] = field(default_factory=dict)  # at the end, with the master weights
    buffers: dict[str, Tensor] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)  # as seen, under the keys of Config.dtypes


class Trainer:
    def __init__(self, module: nn.Module, config: Config, kernels: Kernels, device: torch.device) -> None:
        self.config, self.kernels, self.device = config, kernels, device
        self.module = copy.deepcopy(module).to(device).train()
        self.scale = LossScale(config.static_scale)
        self._input_dtype = getattr(torch, config.dtypes["weights"])
        trained = {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}
        exact = {name: weight.detach() for name, weight in trained.items()}  # They keep their bits through the cast.
        for layer in self.module.modules():
            dtype = getattr(torch, config.dtypes["batchnorm" if isinstance(layer, _BatchNorm) else "weights"])
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.data = tensor.data.to(dtype)
        self._trained = trained
        has_master = [name for name in trained if config.opt_level == "O2" and trained[name].dtype != torch.float32]
        self.masters = {name: exact[name] for name in has_master}
        self._updated: dict[str, Tensor] = {name: self.masters.get(name, weight) for name, weight in trained.items()}
        self.optimizer = kernels.optimizer(list(self._updated.values()))
        self._forward = self.module
        if torch.distributed.is_initialized():
            self._forward = nn.parallel.DistributedDataParallel(self.module, find_unused_parameters=True)
        self._activations: set[torch.dtype] = set()
        for layer in self.module.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.register_forward_hook(lambda _, __, output, seen=self._activations: seen.add(output.dtype))

    def step(self, pixels: Tensor, labels: Tensor) -> tuple[float, bool]:
        """Returns the loss, and whether the weights were updated."""
        with torch.autocast(self.device.type, getattr(torch, self.config.half), self.config.opt_level == "O1"):
            scores = class_scores(self._forward(pixels.to(self._input_dtype, copy=True)))
        loss = nn.functional.cross_entropy(scores.float(), labels)
        torch.autograd.backward(loss * self.scale.value)
        with torch.no_grad():
            finite = self._update()
        self.scale.update(finite)
        self.module.zero_grad()
        self.optimizer.zero_grad()
        return loss.item(), finite

    def _update(self) -> bool:
        gradients = {name: weight.grad for name, weight in self._trained.items() if weight.grad is not None}
        copies = {name: torch.empty_like(master) for name, master in self.masters.items() if name in gradients}
        self.kernels.copy(list(copies.values()), [gradients[name] for name in copies])
        for name, gradient in copies.items():
            self.masters[name].grad = gradient
        finite = self.kernels.unscale(list((gradients | copies).values()), self.scale.value)
        if finite:
            self.optimizer.step()
            self.kernels.copy([self._trained[name] for name in self.masters], list(self.masters.values()))
        return finite

    def seen_dtypes(self) -> dict[str, str]:
        """What the tensors really are. A model without batch norm has no entry for it."""
        found: dict[str, set[torch.dtype]] = defaultdict(set, activations=self._activations)
        for prefix, layer in self.module.named_modules():
            for name, weight in layer.named_parameters(prefix, recurse=False):
                found["batchnorm" if isinstance(layer, _BatchNorm) else "weights"].add(weight.dtype)
                if name in self._updated and not isinstance(layer, _BatchNorm):
                    found["updates"].add(self._updated[name].dtype)
        names = {part: sorted(str(dtype).removeprefix("torch.") for dtype in kinds) for part, kinds in found.items()}
        return {part: "+".join(kinds) for part, kinds in names.items() if kinds}


def train(workload: Workload, config: Config, kernels: Kernels, device: torch.device) -> Trace:
    """A dynamic scale that is still overflowing at the end gets more steps, until one update is made."""
    trainer, trace = Trainer(workload.module, config, kernels, device), Trace()
    torch.manual_seed(workload.seed + workload.rank)
    for step in range(workload.steps + (_MOST_EXTRA_STEPS if trainer.scale.is_dynamic else 0)):
        if step >= workload.steps and len(trace.skipped) < step:
            break
        pixels, labels = (tensor.to(device) for tensor in workload.batch(step))
        trace.scales.append(trainer.scale.value)
        devices.synchronize(device)
        start = time.perf_counter()
        loss, updated = trainer.step(pixels, labels)
        devices.synchronize(device)
        trace.milliseconds.append(1000 * (time.perf_counter() - start))
        trace.losses.append(loss)
        trace.skipped += [] if updated else [step + 1]
    masters = {f"master copy of {name}": master for name, master in trainer.masters.items()}
    weights = dict(trainer.module.named_parameters()) | masters
    trace.parameters = {name: weight.detach().cpu() for name, weight in weights.items()}
    trace.buffers = {name: buffer.cpu() for name, buffer in trainer.module.named_buffers()}
    trace.dtypes = trainer.seen_dtypes()
    return trace
