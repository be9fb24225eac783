"""What follows a call in training: a loss, its gradients, and one step of SGD that is then undone."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from torchparity.calls.flow import Monitor
from torchparity.calls.quantity import OUTPUT
from torchparity.common.errors import unknown
from torchparity.models import tree
from torchparity.models.inputs import Calls
from torchparity.models.loaded import LoadedModel

OWN_LOSS = f"{OUTPUT}.loss"
_STEP_SHARE = 1e-3  # The optimizer step moves the weights by this share of their norm.
_FLOAT16_LOSS_SCALE = 256.0


def _with_strided_gradient(output: torch.Tensor) -> torch.Tensor:
    """As after a transpose or a plain sum. The gradient has the same values, in every second place of its memory."""
    view = output.view_as(output)
    view.register_hook(lambda gradient: torch.stack([gradient, torch.zeros_like(gradient)], -1)[..., 0])
    return view


def _loss(loaded: LoadedModel, output: Any, calls: Calls) -> torch.Tensor | None:
    """The model's own loss, or else its outputs weighted at random. With ``loss_on``, only those count.

    A plain sum would not do: after a softmax or a normalisation, its gradient is zero.
    """
    only = [calls.loss_on] if calls.loss_on else loaded.loss_on
    floats = {
        path: torch.view_as_real(leaf) if leaf.is_complex() else leaf
        for path, leaf in tree.leaves(output, OUTPUT).items()
        if isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())
    }
    for path in loaded.loss_on:
        if path not in floats:
            raise unknown("output", path, floats, "loss_on")
    if not only and OWN_LOSS in floats and floats[OWN_LOSS].requires_grad:
        loss = floats[OWN_LOSS].mean()
        # A mean over many tokens has gradients that underflow in float16.
        return loss * _FLOAT16_LOSS_SCALE if loaded.precision == torch.float16 else loss
    generator = torch.Generator().manual_seed(loaded.seed)
    total = None
    for path, leaf in floats.items():
        # Every output draws its weights, so that one without a gradient does not change those of the others.
        weights = torch.randn(leaf.shape, generator=generator, dtype=torch.float32).to(leaf.device)
        if leaf.requires_grad and (not only or path in only):
            if calls.has_strided_gradients and leaf.layout == torch.strided:
                leaf = _with_strided_gradient(leaf)
            term = (leaf * weights).sum() / max(leaf.numel(), 1) ** 0.5
            total = term if total is None else total + term
    return total


def gradients(
    loaded: LoadedModel, output: Any, calls: Calls, wanted: Mapping[str, torch.Tensor], monitor: Monitor | None
) -> dict[str, torch.Tensor | None]:
    """None for each of the wanted tensors that the loss does not reach."""
    loss = _loss(loaded, output, calls)
    if loss is None or not wanted:
        return dict.fromkeys(wanted)
    with _gradients_aside(wanted), monitor.differentiating() if monitor else nullcontext():
        loss.backward()
        return {name: value.grad for name, value in wanted.items()}


@contextmanager
def _gradients_aside(tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    before = [(tensor, tensor.grad) for tensor in tensors.values()]
    try:
        for tensor, _ in before:
            tensor.grad = None
        yield
    finally:
        for tensor, gradient in before:
            tensor.grad = gradient if gradient is None or gradient.dtype == tensor.dtype else None


def _norm(tensors: Iterable[torch.Tensor]) -> float:
    return float(sum(float(tensor.detach().double().norm()) ** 2 for tensor in tensors) ** 0.5)


@contextmanager
def stepped(parameters: Mapping[str, torch.Tensor], found: Mapping[str, torch.Tensor | None]) -> Iterator[None]:
    """SGD, because Adam would blow the noise of a zero gradient up to a full step.

    All parameters count for the step's size, so that it is the same whether a gradient is None or zeros.
    """
    given = {name: gradient for name, gradient in found.items() if name in parameters and gradient is not None}
    steps = {name: gradient.to_dense().nan_to_num(0, 0, 0) for name, gradient in given.items()}
    saved = {name: parameters[name].detach().clone() for name in steps}
    step_norm = _norm(steps.values())
    rate = min(1.0, _STEP_SHARE * _norm(parameters.values()) / step_norm) if step_norm else 0.0
    try:
        with torch.no_grad():
            for name, step in steps.items():
                parameters[name].sub_(step, alpha=rate)
        yield
    finally:
        with torch.no_grad():
            for name, values in saved.items():
                parameters[name].copy_(values)
