"""Whether a blamed part is the whole cause: the model is checked with eager's results in the place of that part's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchparity.calls.flow import tensors_in
from torchparity.check.outcome import Outcome
from torchparity.models import tree
from torchparity.models.inputs import Inputs
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.parts import Part
from torchparity.workflows.explain.tape import Step


@dataclass
class _Cut:
    """The two ends of the part. What goes in is compared, so that a fault before it still shows."""

    entered: list[torch.Tensor] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    is_recording: bool = True

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.entered += [tensor.clone() for tensor in tensors_in([*args, *kwargs.values()])]

    def leave(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_recording:
            return _copy(self.results.pop(0))
        result = func(*args, **kwargs)
        self.results.append(_copy(result, detached=True))
        return result


def _copy(value: Any, *, detached: bool = False) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if detached else value.clone()
    return tree.rebuild(value, "", lambda _, leaf: _copy(leaf, detached=detached) if torch.is_tensor(leaf) else leaf)


class _AtOperators(TorchFunctionMode):
    def __init__(self, cut: _Cut, first: str, last: str) -> None:
        super().__init__()
        self._cut, self._first, self._last = cut, first, last

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == self._first:
            self._cut.enter(args, kwargs)
        return self._cut.leave(func, args, kwargs) if name == self._last else func(*args, **kwargs)


@contextmanager
def _cut_out(module: torch.nn.Module, steps: Sequence[Step], cut: _Cut) -> Iterator[None]:
    """These operators of the module, or without any the module itself."""
    original, own = module.forward, vars(module).get("forward")

    def forward(*args: Any, **kwargs: Any) -> Any:
        if steps:
            with _AtOperators(cut, steps[0].function, steps[-1].function):
                return original(*args, **kwargs)
        cut.enter(args, kwargs)
        return cut.leave(original, args, kwargs)

    module.forward = forward
    try:
        yield
    finally:
        vars(module).update(forward=own) if own else vars(module).pop("forward")


def _given_results(model: torch.nn.Module, cut: _Cut) -> torch.nn.Module:
    """The cut is held by a closure, where it does not count as the model's state."""

    class GivenResults(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.training = model, model.training

        def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Any]) -> Any:
            cut.entered, cut.results = [], list(results)
            return self.model(*args, **kwargs), list(cut.entered)

    return GivenResults()


def without(root: Part, module: torch.nn.Module, steps: Sequence[Step], checks: Checks) -> Outcome | None:
    """None where the part cannot be taken out: it is all of the model, it writes in place, or it is Python code."""
    if any(step.changes or step.is_escape for step in steps):
        steps = []
    if module is root.module and not steps:
        return None
    cut, inputs = _Cut(), []
    with _cut_out(module, steps, cut):
        for each in root.inputs:
            given, cut.results = each.clone(), []
            with root.running():
                root.module(*given.args, **given.kwargs)
            inputs.append(Inputs((each.args, each.kwargs, cut.results), {}, ("args", "kwargs", "results")))
        cut.is_recording = False
        name = f"{root.name}, with eager's results for the blamed part"
        return checks.of(Part(name, _given_results(root.module, cut), inputs, root.setting))
