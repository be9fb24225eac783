"""A sequence of calls of a model, and everything about it that can be compared."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchparity.calls import chunks, sharing, state, training
from torchparity.calls.flow import Monitor
from torchparity.calls.quantity import OUTPUT, Kind, Quantity
from torchparity.hardware import devices
from torchparity.models import tree
from torchparity.models.inputs import Calls, Inputs
from torchparity.models.loaded import LoadedModel


@dataclass
class Observation:
    values: dict[Quantity, Any] = field(default_factory=dict)  # outputs and gradients
    containers: dict[Quantity, str] = field(default_factory=dict)  # the kind of container at each path
    effects: dict[Quantity, torch.Tensor] = field(default_factory=dict)  # arguments and buffers that changed
    output: Any = None  # of the last call
    aliases: dict[Quantity, str] = field(default_factory=dict)  # the argument or buffer whose memory an output shares
    overlaps: set[tuple[Quantity, str]] = field(default_factory=set)  # each output with an earlier one in its memory
    overwritten: set[Quantity] = field(default_factory=set)  # the outputs that a later call has changed
    with_gradient: set[Quantity] = field(default_factory=set)  # outputs that require one; gradients that are not None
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
    with loaded.autocast(), monitor.calling(given) if monitor else nullcontext():
        return function(*given.args, **given.kwargs)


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
    returned: dict[Quantity, Any] = {}  # the very tensors that the caller got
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
        leaves = {Quantity(Kind.OUTPUT, path, call): leaf for path, leaf in tree.leaves(output, OUTPUT).items()}
        buffers = dict(loaded.module.named_buffers())
        seen.aliases |= sharing.aliases(leaves, given, buffers)
        seen.overlaps |= sharing.overlaps(leaves)
        seen.with_gradient |= {name for name, leaf in leaves.items() if getattr(leaf, "requires_grad", False)}
        if loaded.training or call < len(calls.inputs):
            returned |= leaves
        seen.changes += [before_call.changes()] if before_call else []
        if monitor:
            for quantity, leaf in leaves.items():
                monitor.returned(quantity, leaf)
        seen.output = tree.rebuild(output, OUTPUT, lambda path, _: seen.values[Quantity(Kind.OUTPUT, path, call)])  # noqa: B023
        before = inputs.tensors()
        for name, tensor in given.tensors().items():
            if name in before and not state.identical(tensor.detach(), before[name]):
                seen.effects[Quantity(Kind.ARGUMENT, name, call)] = _kept(tensor)
        if loaded.training:
            parameters = {name: value for name, value in loaded.module.named_parameters() if value.requires_grad}
            gradients = training.gradients(loaded, output, calls, parameters | sources, monitor)
            buffers = dict(loaded.module.named_buffers())  # With checkpointing, the backward pass updates them too.
        for name, tensor in start.changed_buffers(buffers).items():
            seen.effects[Quantity(Kind.BUFFER, name, call)] = _kept(tensor)
        if loaded.training:
            _record_gradients(seen, gradients, parameters | sources, call)
            if monitor:
                for path, gradient in gradients.items():
                    monitor.returned(Quantity(Kind.GRADIENT, path, call), gradient)
            with training.stepped(parameters, gradients), torch.enable_grad():
                if parameters:  # Weights that a back end has frozen show here.
                    given, _ = fresh(inputs, grad_inputs)
                    seen.record(call_once(function, loaded, given, monitor), Kind.OUTPUT_AFTER_STEP, call)
    seen.overwritten = {name for name, leaf in returned.items() if _has_changed(leaf, seen.values[name])}
    return seen


def fresh(inputs: Inputs, grad_inputs: frozenset[str]) -> tuple[Inputs, dict[str, torch.Tensor]]:
    """A copy of the inputs, and the leaves that their gradients will reach."""
    sources: dict[str, torch.Tensor] = {}

    def track(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in grad_inputs:
            return tensor
        sources[f"input {name}"] = tensor.requires_grad_()
        return _writable(tensor)

    return inputs.clone().map(track), sources


def _writable(leaf: torch.Tensor) -> torch.Tensor:
    """Unlike a leaf, a copy may be written to in place. An expanded tensor may not be in any case."""
    copy = leaf.clone()
    if leaf.layout != torch.strided or copy.stride() == leaf.stride():
        return copy
    if 0 in leaf.stride():
        return leaf
    memory = leaf.new_zeros(leaf.untyped_storage().nbytes() // leaf.element_size())
    return memory.as_strided(leaf.shape, leaf.stride(), leaf.storage_offset()).detach().copy_(leaf)


def _record_gradients(
    seen: Observation, found: Mapping[str, torch.Tensor | None], like: Mapping[str, torch.Tensor], call: int
) -> None:
    """What the loss does not reach has no gradient in eager, and may have zeros when compiled. Both count as zeros."""
    for path, gradient in found.items():
        name = Quantity(Kind.GRADIENT, path, call)
        seen.values[name] = _kept(torch.zeros_like(like[path]) if gradient is None else gradient)
        if gradient is not None:
            seen.with_gradient.add(name)


def _has_changed(leaf: Any, kept: Any) -> bool:
    try:
        return isinstance(kept, torch.Tensor) and not state.identical(_kept(leaf), kept)
    except RuntimeError:  # CUDA graphs refuse to give an overwritten output, so it cannot be used by mistake.
        return False
