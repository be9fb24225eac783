"""Training and evaluation on Accelerate. One module serves every arm and seed, so it is compiled once."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from torchparity.hardware import devices
from torchparity.models import loading
from torchparity.models.loaded import AUTOCASTS
from torchparity.workflows.finetune import metrics
from torchparity.workflows.finetune.metrics import IGNORED
from torchparity.workflows.finetune.problem import Problem
from torchparity.workflows.finetune.tasks import TEXT
from torchparity.workflows.finetune.verdict import Curve

_WARM_UP_SHARE, _LARGEST_NORM = 0.1, 1.0
_INITIAL_SCALE = 2.0**10  # Low enough that the first steps, which are compared, seldom overflow.

Forward = Callable[..., Tensor]
Batch = tuple[dict[str, Tensor], Tensor]


@dataclass
class Arm:
    """One way to call the model, and what its first steps were like."""

    forward: Forward
    train_first_ms: float | None = None
    eval_first_ms: float | None = None
    output_dtype: torch.dtype | None = None


def make_accelerator(device: torch.device) -> Accelerator:
    """One that neither casts nor compiles, whatever `accelerate launch` asked for: the arms decide that.

    Autocast and the gradient scaler are applied here, since on a CPU Accelerate takes fp16 for float32.
    """
    for name in list(os.environ):
        if name.startswith(("ACCELERATE_DYNAMO_", "ACCELERATE_MIXED_", "ACCELERATE_GRADIENT_", "ACCELERATE_USE_CPU")):
            del os.environ[name]
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    return Accelerator(cpu=device.type == "cpu", mixed_precision="no", dynamo_backend="no")


class Trainer:
    def __init__(self, problem: Problem, dtype: str, accelerator: Accelerator, clock: Callable[[], float]) -> None:
        self.problem, self.accelerator, self._clock = problem, accelerator, clock
        self.device, self.half = accelerator.device, AUTOCASTS.get(dtype)
        self._schedule = problem.setup.schedule
        self._seed = 1
        self.module, self.weights = self._build()
        self._start = {name: value.clone() for name, value in self.module.state_dict().items()}
        self.module.to(self.device)
        optimizer = torch.optim.AdamW(self.module.parameters(), self._schedule.learning_rate, foreach=True)
        self.model, self._optimizer = accelerator.prepare(self.module, optimizer)
        self._reset()

    def _build(self) -> tuple[nn.Module, str]:
        loading.seed_everything(self._seed)
        return self.problem.family.build(self.problem.classes)

    def start_from(self, seed: int) -> None:
        """Choose the weights, data order and dropout masks of the runs that follow."""
        if seed != self._seed:
            self._seed = seed
            self._start = self._build()[0].state_dict()
        self._reset()

    def _reset(self) -> None:
        self.module.load_state_dict(self._start)
        self._optimizer.state.clear()
        self._scaler = torch.GradScaler(self.device.type, _INITIAL_SCALE, enabled=self.half == torch.float16)

    def _on_device(self, batch: Batch) -> Batch:
        return {name: tensor.to(self.device) for name, tensor in batch[0].items()}, batch[1].to(self.device)

    def batches(self) -> Iterator[Batch]:
        """This process's share of an endless run of shuffled epochs."""
        generator, split = torch.Generator().manual_seed(self._seed), self.problem.train
        epochs = (torch.randperm(split.size, generator=generator).tolist() for _ in itertools.count())
        order = itertools.chain.from_iterable(epochs)
        own = itertools.islice(order, self.accelerator.process_index, None, self.accelerator.num_processes)
        while True:
            yield self._on_device(split.batch(list(itertools.islice(own, self._schedule.batch_size))))

    def logits(self, arm: Arm, inputs: dict[str, Tensor]) -> Tensor:
        with torch.autocast(self.device.type, self.half, enabled=self.half is not None):
            output = arm.forward(**inputs)
        arm.output_dtype = output.dtype
        return output.float().flatten(0, -2)

    def step(self, arm: Arm, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the loss, and the gradient's norm before clipping. An overflow leaves the weights alone."""
        loss = nn.functional.cross_entropy(self.logits(arm, batch[0]), batch[1].flatten())
        self.accelerator.backward(self._scaler.scale(loss))
        self._scaler.unscale_(self._optimizer)
        norm = self.accelerator.clip_grad_norm_(self.module.parameters(), _LARGEST_NORM)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        devices.synchronize(self.device)
        return loss.detach(), norm

    def train(self, arm: Arm, steps: int | None = None, jitter: Callable[[Tensor], Any] | None = None) -> Curve:
        """The schedule, or its first ``steps``, from the start. ``jitter`` may disturb each weight first."""
        self._reset()
        self.model.train()
        with torch.no_grad():
            for weight in self.module.parameters() if jitter else ():
                jitter(weight)  # type: ignore[misc]
        total, curve = self._schedule.steps, Curve([], [])
        rising = max(1, round(total * _WARM_UP_SHARE))
        for step, batch in enumerate(itertools.islice(self.batches(), steps or total)):
            for group in self._optimizer.param_groups:
                share = min((step + 1) / rising, (total - step) / (total - rising + 1))
                group["lr"] = self._schedule.learning_rate * share
            torch.manual_seed(hash((self._seed, step, self.accelerator.process_index)) % 2**32)
            start = self._clock()
            loss, norm = self.step(arm, batch)
            arm.train_first_ms = arm.train_first_ms or 1000 * (self._clock() - start)
            curve.losses.append(self.accelerator.reduce(loss, "mean").item())
            curve.gradient_norms.append(norm.item())
        return curve

    def held_out_batches(self) -> Iterator[Batch]:
        size, split = self._schedule.batch_size, self.problem.held_out
        for start in range(0, split.size, size * self.accelerator.num_processes):
            own = start + size * self.accelerator.process_index
            yield self._on_device(split.batch(range(own, own + size)))

    @torch.no_grad()
    def infer(self, arm: Arm, batch: Batch) -> Tensor:
        logits = self.logits(arm, batch[0])
        devices.synchronize(self.device)
        return logits

    def evaluate(self, arm: Arm) -> dict[str, float]:
        """The task's metrics on the held-out examples, and their mean ``loss``."""
        self.model.eval()
        classes = self.problem.classes
        sums, counts = torch.zeros(2, device=self.device), torch.zeros(3, classes, device=self.device)
        for batch in self.held_out_batches():
            start = self._clock()
            logits, labels = self.infer(arm, batch), batch[1].flatten()
            arm.eval_first_ms = arm.eval_first_ms or 1000 * (self._clock() - start)
            sums += torch.stack(
                [nn.functional.cross_entropy(logits, labels, reduction="sum"), labels.ne(IGNORED).sum()]
            )
            if classes:
                counts += metrics.count(logits.argmax(-1), labels, classes)
        total, number = self.accelerator.reduce(sums, "sum").tolist()
        loss = total / number
        if not classes:
            return {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}
        counts = self.accelerator.reduce(counts, "sum")
        return {"loss": loss} | metrics.of_classes(counts, with_f1=self.problem.setup.task == TEXT)

    def computes_in(self) -> set[torch.dtype]:
        """The dtypes that the layers with weights give in eager mode."""
        seen = set()

        def note(layer: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.is_floating_point():
                seen.add(output.dtype)

        layers = [layer for layer in self.module.modules() if list(layer.parameters(recurse=False))]
        hooks = [layer.register_forward_hook(note) for layer in layers]
        self.module.eval()
        self.infer(Arm(self.module), next(self.held_out_batches()))
        for hook in hooks:
            hook.remove()
        return seen
