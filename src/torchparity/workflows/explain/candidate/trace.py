"""The float values inside one call: those that pass from layer to layer, and perhaps those of every operator."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchparity.calls.flow import Flow, Labels, name_of, tensors_in
from torchparity.calls.operators import is_plain
from torchparity.calls.state import identical
from torchparity.models import tree

_MOST_OPERATOR_BYTES = 2**30


@dataclass(eq=False)
class Value:
    number: int  # in the order in which they were seen
    tensor: Tensor
    owner: "Call | None"  # whose own code computed it
    ancestors: Labels  # the numbers of the values that it was computed from
    gradient: Tensor | None = None
    made_by: list["Call"] = field(default_factory=list)  # those that return it, the innermost first
    taken_by: list["Call"] = field(default_factory=list)  # the outermost first

    @property
    def is_between_layers(self) -> bool:
        return bool(self.made_by or self.taken_by)


@dataclass(eq=False)
class Call:
    layer: Any
    path: str
    occurrence: int  # among the calls of that layer
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


class Trace(Flow):
    """As a monitor it also learns each value's ancestors. Of several calls, it keeps the ``wanted`` one."""

    def __init__(self, paths: Mapping[nn.Module, str], wanted: int, *, with_operators: bool = False) -> None:
        super().__init__()
        self._paths, self._wanted = paths, wanted
        self._room = _MOST_OPERATOR_BYTES if with_operators else 0
        self._known, self._counts = WeakIdKeyDictionary(), Counter[Any]()
        self._is_on = False
        self.values: list[Value] = []
        self.calls: list[Call] = []
        self.stack: list[Call] = []  # After an error it holds the layers that were running.

    def following(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def followed(*args: Any, **kwargs: Any) -> Any:
            self._wanted -= 1
            if self._wanted:
                return function(*args, **kwargs)
            with self._hooks():
                self._enter(followed, args, kwargs)
                output = function(*args, **kwargs)
                self._leave(followed, args, output)
            return output

        return followed

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in (each for each in self._paths if not isinstance(each, torch.jit.ScriptModule)):
                hooks.enter_context(layer.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(self._leave))
            self._is_on = True
            hooks.callback(setattr, self, "_is_on", False)
            yield

    def _enter(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Call(layer, self._paths.get(layer, ""), self._counts[layer])
        self._counts[layer] += 1
        call.inputs = self._keep(tensors_in([*args, *kwargs.values()]))
        for value in call.inputs:
            value.taken_by.append(call)
        self.calls.append(call)
        self.stack.append(call)

    def _leave(self, layer: Any, args: Any, output: Any) -> None:
        call = self.stack[-1]
        with suppress(ValueError):  # an output that holds itself
            call.outputs = self._keep(tensors_in(list(tree.leaves(output, "").values())))
        for value in call.outputs:
            value.made_by.append(call)
        self.stack.pop()

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Labels) -> tuple[Any, Labels]:
        """An operator's arguments count too: a kernel that torch does not see may have written them."""
        is_kept = self._is_on and self._room > 0 and name_of(func) not in ("__get__", "size", "stride", "data_ptr")
        known = len(self.values)
        if is_kept:
            self._keep(tensors_in([*args, *kwargs.values()]))
        result = func(*args, **kwargs)
        if is_kept and "empty" not in name_of(func):
            self._keep(tensors_in(result))
        self._room -= sum(value.tensor.nbytes for value in self.values[known:])
        return result, labels

    def _keep(self, tensors: list[Tensor]) -> list[Value]:
        was_on, self._is_on = self._is_on, False
        try:
            floats = (each for each in tensors if is_plain(each) and each.is_floating_point() and each.numel())
            return [self._value(each) for each in floats if not isinstance(each, nn.Parameter)]
        finally:
            self._is_on = was_on

    def _value(self, tensor: Tensor) -> Value:
        copy = tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True)
        known: Value | None = self._known.get(tensor)
        if known and identical(known.tensor, copy):
            return known
        value = Value(len(self.values), copy, self.stack[-1] if self.stack else None, self.labels(tensor))
        self.values.append(value)
        self._known[tensor] = value
        self.add(tensor, frozenset([value.number]))
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient: _keep_gradient(value, gradient))
        return value


def _keep_gradient(value: Value, gradient: Tensor | None) -> None:
    if gradient is not None:
        value.gradient = gradient.detach().to_dense().to(value.tensor, copy=True)
