"""The arguments of one call, with a name for every tensor in them."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchparity.common.errors import UsageError, unknown
from torchparity.models import tree

_MAX_PADDING = 4  # A view into storage this many times its size is copied out of it.


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arg_names: tuple[str, ...]

    @classmethod
    def of(cls, module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Inputs":
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names += [f"arg{index}" for index in range(len(names), len(args))]
        return cls(args, dict(kwargs), tuple(names[: len(args)]))

    def another(self, module: torch.nn.Module, item: Any) -> "Inputs":
        """A further input beside this example, from any of the forms of ``Target.more_inputs``."""
        if isinstance(item, Mapping):
            return self.override(item)
        args = tuple(item) if isinstance(item, tuple | list) else (item,)
        if len(args) == 2 and isinstance(args[0], tuple | list) and isinstance(args[1], Mapping):
            call = Inputs.of(module, tuple(args[0]), args[1])
            may_be_args = len(self.args) == 2 and isinstance(self.args[1], Mapping)  # The model takes such a pair.
            if not may_be_args or call.tensors().keys() == self.tensors().keys():
                return call._passed_like(self)
        return Inputs.of(module, args, self.kwargs)

    def _passed_like(self, example: "Inputs") -> "Inputs":
        """By position and by name as in the example, which is how an export takes them."""
        values = self.by_name()
        if not set(example.arg_names) <= values.keys() or not set(self.arg_names) <= example.by_name().keys():
            return self
        return replace(example, kwargs={}).override(values)

    def by_name(self) -> dict[str, Any]:
        return dict(zip(self.arg_names, self.args, strict=True)) | self.kwargs

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor, named by its parameter and its path there, such as ``batch.ids``."""
        return {path: leaf for path, leaf in self.leaves().items() if isinstance(leaf, torch.Tensor)}

    def repeats(self) -> list[str]:
        """The names under which a tensor is passed once more."""
        tensors = self.tensors()
        first = {id(tensor): name for name, tensor in reversed(tensors.items())}
        return [name for name, tensor in tensors.items() if first[id(tensor)] != name]

    def under(self, key: str | int) -> list[str]:
        """The names of the tensors in one argument, or in one part of it."""
        names = list(self.by_name())
        prefix = names[key] if isinstance(key, int) and key < len(names) else str(key)
        found = [name for name in self.tensors() if name == prefix or name.startswith((f"{prefix}.", f"{prefix}["))]
        if not found:
            raise unknown("tensor input", prefix, self.tensors())
        return found

    def override(self, values: Mapping[str, Any]) -> "Inputs":
        """These inputs with some arguments replaced by name."""
        args = tuple(values.get(name, old) for name, old in zip(self.arg_names, self.args, strict=True))
        kwargs = self.kwargs | {name: value for name, value in values.items() if name not in self.arg_names}
        return replace(self, args=args, kwargs=kwargs)

    def leaves(self) -> dict[str, Any]:
        return {path: leaf for name, value in self.by_name().items() for path, leaf in tree.leaves(value, name).items()}

    def with_leaves(self, new: Mapping[str, Any]) -> "Inputs":
        """These inputs with some tensors or numbers replaced by path."""
        return self.override({name: tree.rebuild(value, name, new.get) for name, value in self.by_name().items()})

    def substitute(self, change: Callable[[str, torch.Tensor], torch.Tensor]) -> "Inputs":
        def leaf(path: str, value: Any) -> Any:
            return change(path, value) if isinstance(value, torch.Tensor) else value

        args = tuple([tree.rebuild(value, name, leaf) for name, value in zip(self.arg_names, self.args, strict=True)])
        kwargs = {name: tree.rebuild(value, name, leaf) for name, value in self.kwargs.items()}
        return Inputs(args, kwargs, self.arg_names)

    def map(self, change: Callable[[str, torch.Tensor], torch.Tensor]) -> "Inputs":
        """Like ``substitute``, but a tensor that is passed twice stays one tensor."""
        done: dict[int, torch.Tensor] = {}

        def once(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in done:
                done[id(tensor)] = change(name, tensor)
            return done[id(tensor)]

        return self.substitute(once)

    def map_values(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Inputs":
        """Apply an element-wise function, keeping strides, which inputs overlap, and of what those are views."""
        distinct = {id(tensor): tensor for tensor in self.tensors().values() if tensor.layout == torch.strided}
        users = Counter(tensor.untyped_storage().data_ptr() for tensor in distinct.values())
        memories: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        copies: dict[int, torch.Tensor] = {}

        def laid_out(tensor: torch.Tensor) -> torch.Tensor:
            storage = tensor.untyped_storage()
            key = (storage.data_ptr(), tensor.dtype)
            if key not in memories:
                whole = tensor.detach().as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
                memories[key] = change(whole)
            if id(tensor) not in copies:
                copies[id(tensor)] = _view_like(tensor, memories[key]).detach()
            return copies[id(tensor)]

        def convert(_: str, tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in distinct or not tensor.numel() or tensor.is_conj():
                return change(tensor.detach())
            storage, base = tensor.untyped_storage(), tensor._base
            if users[storage.data_ptr()] > 1:
                # A compiler treats views of one tensor otherwise than tensors that only share their memory.
                if base is not None and base.dtype == tensor.dtype:
                    return _view_like(tensor, laid_out(base))
                return laid_out(tensor)
            is_view = not tensor.is_contiguous() or tensor.storage_offset() > 0
            if is_view and storage.nbytes() <= _MAX_PADDING * tensor.nbytes:
                return laid_out(tensor)
            return change(tensor.detach())

        return self.map(convert)

    def clone(self) -> "Inputs":
        """A copy for one call, since a model may write to its arguments."""
        return self.map_values(torch.clone)


def _view_like(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


# Given a later call's inputs and the same side's previous output, the inputs to use, as for a recurrent model.
Feedback = Callable[[Inputs, Any], Inputs]


def feeding(links: Mapping[str, str | int], example: Inputs) -> Feedback:
    """``links`` maps arguments, or parts of them, to outputs. The ``out`` at the start of a path may be left out."""
    targets = {name: example.under(name) for name in links}

    def feed(inputs: Inputs, output: Any) -> Inputs:
        nodes, fed = {path: node for path, node, _ in tree.walk(output, "out")}, dict[str, torch.Tensor]()
        for name, link in links.items():
            if (path := next((p for p in (link, f"out.{link}", f"out[{link}]") if p in nodes), None)) is None:
                raise unknown("output", str(link), nodes, "feedback")
            tensors = [leaf for leaf in tree.leaves(nodes[str(path)], "").values() if isinstance(leaf, torch.Tensor)]
            if len(tensors) != len(targets[name]):
                raise UsageError(f"feedback: {path} has {len(tensors)} tensor(s), but {name} {len(targets[name])}")
            fed |= dict(zip(targets[name], tensors, strict=True))
        return inputs.substitute(lambda name, old: fed[name].detach().to(old.device) if name in fed else old)

    return feed


@dataclass(frozen=True)
class Calls:
    """Calls that are made one after another, from the model's start state. Most checks are of single calls."""

    inputs: tuple[Inputs, ...]
    feedback: Feedback | None = None
    loss_on: str | None = None  # in training, the path of the only output that the loss uses
    has_strided_gradients: bool = False  # in training: the outputs' gradients are not contiguous

    @classmethod
    def single(cls, inputs: Inputs) -> "Calls":
        return cls((inputs,))

    def map_values(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Calls":
        return replace(self, inputs=tuple(inputs.map_values(change) for inputs in self.inputs))
