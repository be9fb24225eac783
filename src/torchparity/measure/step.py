"""The work that is timed, and whose memory is predicted."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from torchparity.hardware import devices
from torchparity.measure.ledger import Ledger, Trace, Use, constants
from torchparity.models import tree
from torchparity.models.inputs import Inputs


class Step:
    """A forward pass; in training also a backward pass and a step of the optimizer."""

    def __init__(
        self,
        module: torch.nn.Module,
        device: torch.device,
        training: bool,
        autocast: torch.dtype | None,
        optimizer: str = "sgd",
    ) -> None:
        self._module, self._device, self._training, self._autocast = module, device, training, autocast
        self._trained = [value for value in module.parameters() if value.requires_grad and training]
        self._optimizer = self._make_optimizer(optimizer)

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

    def __call__(self, inputs: Inputs, call: Callable[..., Any] | None = None, ledger: Ledger | None = None) -> Any:
        autocast = torch.autocast(self._device.type, self._autocast) if self._autocast else nullcontext()
        with torch.set_grad_enabled(self._training), autocast:
            output = (self._module if call is None else call)(*inputs.args, **inputs.kwargs)
        if not self._training:
            return output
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
        return output

    def to_time(self, inputs: Callable[[], Inputs], call: Callable[..., Any] | None = None) -> Callable[[], Any]:
        """One step of the module, or of what a back end made of it, that waits for its device."""

        def step() -> Any:
            output = self(inputs(), call)
            devices.synchronize(self._device)
            return output

        return step

    def ledger(self, inputs: Inputs) -> Ledger:
        """A ledger that knows of everything which exists before a step."""
        ledger = Ledger(self._device)
        states = self._optimizer.state.values() if self._optimizer else ()
        ledger.declare(inputs.tensors().values(), Use.ACTIVATIONS)
        ledger.declare(constants(self._module), Use.BUFFERS)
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
