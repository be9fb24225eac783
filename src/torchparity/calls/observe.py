"""A sequence of calls of a model, and everything about it that can be compared."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchparity.calls import chunks, state
from torchparity.calls.flow import Monitor
from torchparity.calls.quantity import OUTPUT, Kind, Quantity
from torchparity.hardware import devices
from torchparity.models import tree
from torchparity.models.inputs import Calls, Inputs
from torchparity.models.loaded import LoadedModel

_STEP_SHARE = 1e-3  # The optimizer step moves the weights by this share of their norm.
_FLOAT16_LOSS_SCALE = 256.0


@dataclass
class Observation:
    values: dict[Quantity, Any] = field(default_factory=dict)  # outputs and gradients
    containers: dict[Quantity, str] = field(default_factory=dict)  # the kind of container at each path
    effects: dict[Quantity, torch.Tensor] = field(default_factory=dict)  # arguments and buffers that changed
    output: Any = None  # of the last call
    aliases: dict[Quantity, str] = field(default_factory=dict)  # the argument or buffer whose memory an output shares
    changes: list[list[str]] = field(default_factory=list)  # on request: for each call, what it changed in the module

    def with_effects(self, kinds: Collection[Kind]) -> dict[Quantity, Any]:
        """The outputs and gradients, and these kinds of side effect."""
        return self.values | {name: value for name, value in self.effects.items() if name.kind in kinds}

    def record(self, output: Any, kind: Kind, call: int) -> None:
        for path, node, is_leaf in tree.walk(output, OUTPUT):
            if is_leaf:
                self.values[Quantity(kind, path, call)] = _kept(node)
            else:
                self.containers[Quantity(kind, path, call)] = _kind(node)


def _kind(node: Any) -> str:
    if isinstance(node, tuple | list):
        return f"{'list' if isinstance(node, list) else 'tuple'} of {len(node)}"
    return "mapping" if isinstance(node, Mapping) else type(node).__name__


def _kept(value: Any) -> Any:
    """A leaf in a form that later calls cannot change."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value.copy())
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense() if value.layout != torch.strided else value.detach()
        plain = (dense.dequantize() if dense.is_quantized else dense).resolve_conj()
        return chunks.computed(lambda chunk: chunk.to("cpu", copy=True), plain)
    return value


def observe(
    function: Callable[..., Any],
    loaded: LoadedModel,
    calls: Calls,
    grad_inputs: frozenset[str] = frozenset(),
    monitor: Monitor | None = None,
    *,
    with_changes: bool = False,
) -> Observation:
    """Call the module, or what a back end made of it, from the module's start state and a fixed seed."""
    devices.seed(loaded.seed)
    with state.restored(loaded.module) as start:
        return _observe(function, loaded, calls, grad_inputs, monitor, start, with_changes)


def call_once(function: Callable[..., Any], loaded: LoadedModel, given: Inputs, monitor: Monitor | None = None) -> Any:
    padding = unnested(loaded) if function is loaded.module else nullcontext()
    with loaded.autocast(), padding, monitor.calling(given) if monitor else nullcontext():
        return function(*given.args, **given.kwargs)


def _aliases(output: Any, given: Inputs, module: torch.nn.Module, call: int) -> dict[Quantity, str]:
    def address(value: Any) -> int:
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and value.numel()
        return value.untyped_storage().data_ptr() if is_dense and type(value) is torch.Tensor else 0

    owners = {address(tensor): f"buffer {name}" for name, tensor in module.named_buffers()}
    owners |= {address(tensor): f"argument {name}" for name, tensor in given.tensors().items()}
    addresses = {path: address(leaf) for path, leaf in tree.leaves(output, OUTPUT).items()}
    return {Quantity(Kind.ALIAS, path, call): owners[at] for path, at in addresses.items() if at and at in owners}


def _observe(
    function: Callable[..., Any],
    loaded: LoadedModel,
    calls: Calls,
    grad_inputs: frozenset[str],
    monitor: Monitor | None,
    start: state.Snapshot,
    with_changes: bool,
) -> Observation:
    seen, output = Observation(), None
    for call, inputs in enumerate(calls.inputs, 1):
        if calls.feedback and call > 1:
            inputs = calls.feedback(inputs, output)
        given, sources = fresh(inputs, grad_inputs)
        before_call = state.Snapshot(loaded.module) if with_changes else None
        with torch.set_grad_enabled(loaded.training):
            output = call_once(function, loaded, given, monitor)
        if loaded.generation:  # Each step counts as a call.
            for step, logits in enumerate(output.unbind(1), 1):
                seen.record({"logits": logits}, Kind.OUTPUT, step)
            return seen
        seen.record(output, Kind.OUTPUT, call)
        seen.aliases |= _aliases(output, given, loaded.module, call)
        seen.changes += [before_call.changes()] if before_call else []
        if monitor:
            for path, leaf in tree.leaves(output, OUTPUT).items():
                monitor.returned(Quantity(Kind.OUTPUT, path, call), leaf)
        seen.output = tree.rebuild(output, OUTPUT, lambda path, _: seen.values[Quantity(Kind.OUTPUT, path, call)])  # noqa: B023
        before = inputs.tensors()
        for name, tensor in given.tensors().items():
            if name in before and not state.identical(tensor.detach(), before[name]):
                seen.effects[Quantity(Kind.ARGUMENT, name, call)] = _kept(tensor)
        for name, tensor in start.changed_buffers().items():
            seen.effects[Quantity(Kind.BUFFER, name, call)] = _kept(tensor)
        if loaded.training:
            with _after_a_step(loaded, output, sources, seen, call, monitor) as moved, torch.enable_grad():
                if moved:  # Weights that a back end has frozen show here.
                    given, _ = fresh(inputs, grad_inputs)
                    seen.record(call_once(function, loaded, given, monitor), Kind.OUTPUT_AFTER_STEP, call)
    return seen


def nesting_encoders(loaded: LoadedModel) -> list[torch.nn.TransformerEncoder]:
    """Given a padding mask and no gradients, these return zeros at padded positions, but only in eager."""
    layers = () if loaded.training else loaded.module.modules()
    encoders = [layer for layer in layers if isinstance(layer, torch.nn.TransformerEncoder)]
    return [encoder for encoder in encoders if getattr(encoder, "use_nested_tensor", False)]


@contextmanager
def unnested(loaded: LoadedModel) -> Iterator[None]:
    encoders = nesting_encoders(loaded)
    try:
        for encoder in encoders:
            encoder.use_nested_tensor = False
        yield
    finally:
        for encoder in encoders:
            encoder.use_nested_tensor = True


def fresh(inputs: Inputs, grad_inputs: frozenset[str]) -> tuple[Inputs, dict[str, torch.Tensor]]:
    """A copy of the inputs, and the leaves that their gradients will reach."""
    sources: dict[str, torch.Tensor] = {}

    def track(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in grad_inputs:
            return tensor
        sources[f"input {name}"] = tensor.requires_grad_()
        return tensor.clone()  # Unlike a leaf, this may be written to in place.

    return inputs.clone().map(track), sources


def loss_of(output: Any, seed: int) -> torch.Tensor | None:
    """The model's own loss, or else its outputs weighted at random.

    A plain sum would not do: after a softmax or a normalisation, its gradient is zero.
    """
    live = {
        path: torch.view_as_real(leaf) if leaf.is_complex() else leaf
        for path, leaf in tree.leaves(output, OUTPUT).items()
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    }
    if f"{OUTPUT}.loss" in live:
        return live[f"{OUTPUT}.loss"].mean()
    generator = torch.Generator().manual_seed(seed)
    total = None
    for leaf in live.values():
        weights = torch.randn(leaf.shape, generator=generator, dtype=torch.float32).to(leaf.device)
        term = (leaf * weights).sum() / max(leaf.numel(), 1) ** 0.5
        total = term if total is None else total + term
    return total


@contextmanager
def _after_a_step(
    loaded: LoadedModel,
    output: Any,
    sources: dict[str, torch.Tensor],
    seen: Observation,
    call: int,
    monitor: Monitor | None,
) -> Iterator[bool]:
    """Record the gradients, and take one step of SGD for the time being. Yields whether any weight has a gradient."""
    parameters = {name: value for name, value in loaded.module.named_parameters() if value.requires_grad}
    loss, wanted = loss_of(output, loaded.seed), parameters | sources
    if loss is None or not wanted:
        yield False
        return
    if loaded.precision == torch.float16 and Quantity(Kind.OUTPUT, f"{OUTPUT}.loss", call) in seen.values:
        loss = loss * _FLOAT16_LOSS_SCALE  # A mean over many tokens has gradients that underflow.
    with _gradients_aside(wanted), monitor.differentiating() if monitor else nullcontext():
        loss.backward()
        gradients = {name: value.grad for name, value in wanted.items()}
    # An unused input has no gradient in eager and may have zeros when compiled. Both mean the same.
    for name, gradient in gradients.items():
        value = torch.zeros_like(wanted[name]) if gradient is None else gradient
        seen.values[Quantity(Kind.GRADIENT, name, call)] = _kept(value)
    moved = [
        (value, gradient.to_dense()) for name, value in parameters.items() if (gradient := gradients[name]) is not None
    ]
    with _stepped(moved):
        yield bool(moved)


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


@contextmanager
def _stepped(moved: list[tuple[torch.nn.Parameter, torch.Tensor]]) -> Iterator[None]:
    """SGD, because Adam would blow the noise of a zero gradient up to a full step."""
    saved = [parameter.detach().clone() for parameter, _ in moved]
    steps = [gradient.nan_to_num(0, 0, 0) for _, gradient in moved]
    weight_norm, step_norm = (sum(float(t.double().norm()) ** 2 for t in group) ** 0.5 for group in (saved, steps))
    try:
        with torch.no_grad():
            for (parameter, _), step in zip(moved, steps, strict=True):
                parameter.sub_(step, alpha=min(1.0, _STEP_SHARE * weight_norm / step_norm) if step_norm else 0.0)
        yield
    finally:
        with torch.no_grad():
            for (parameter, _), values in zip(moved, saved, strict=True):
                parameter.copy_(values)
