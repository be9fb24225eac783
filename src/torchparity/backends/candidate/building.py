"""From what the user has named to a module or a function that is called as the model is."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from torchparity.calls import state
from torchparity.calls.observe import Observation, observe
from torchparity.common.errors import UsageError, describe
from torchparity.comparisons.reference import determinism
from torchparity.comparisons.reference.reference import Reference
from torchparity.hardware import devices
from torchparity.models.inputs import Calls

_FORMS = "a candidate's function takes a copy of the model, or no argument, and returns a module or a function"
_TENSOR_NAME = re.compile(r"[a-lo-z]|inputs?|tensor|data")  # `lambda x: x` is no function of the model
_BUILD_IT = "let the candidate's function take no argument, and build the model itself"
_MOST_DEPTH = 3  # of functions that hold functions


@dataclass
class Implementation:
    function: Callable[..., Any]
    copy: nn.Module | None = None  # of the model, if it was made from one
    # For each layer and tensor of that copy, its name in the model. The candidate may have moved it since.
    origins: dict[Any, str] = field(default_factory=dict)

    @functools.cached_property
    def own(self) -> nn.ModuleList:
        """The candidate itself, or the modules and tensors that its function holds."""
        if isinstance(self.function, nn.Module):
            return nn.ModuleList([self.function])
        held, loose = list(_held_by(self.function)), nn.Module()
        for name, tensor in held:
            name = name.replace(".", "_")
            while hasattr(loose, name):
                name += "_"
            if isinstance(tensor, nn.Parameter):
                loose.register_parameter(name, tensor)
            elif isinstance(tensor, torch.Tensor):
                loose.register_buffer(name, tensor)
        return nn.ModuleList([*(value for _, value in held if isinstance(value, nn.Module)), loose])

    @functools.cached_property
    def layers(self) -> nn.ModuleList:
        """With the copy of the model, which the candidate may reach in ways that cannot be seen."""
        return nn.ModuleList([*self.own, *([] if self.copy is None else [self.copy])])

    def observe(self, reference: Reference) -> Observation:
        """Its answer to the example. The gradients and buffers are those of ``layers``."""
        loaded = replace(reference.loaded, module=self.layers)
        return observe(self.function, loaded, Calls.single(loaded.example), reference.grad_inputs)


def own_name(path: str) -> str:
    """Of a member of ``Implementation.layers``, as the candidate's author knows it."""
    return path.partition(".")[2]


def _held_by(value: Any, name: str = "held", depth: int = 0) -> Iterator[tuple[str, nn.Module | torch.Tensor]]:
    inside: dict[Any, Any] = {}
    if isinstance(value, nn.Module | torch.Tensor):
        yield name, value
    elif inspect.isfunction(value):
        variables = inspect.getclosurevars(value)
        inside = {**variables.globals, **variables.nonlocals, **dict(enumerate(value.__defaults__ or ()))}
    elif inspect.ismethod(value):
        inside = {"self": value.__self__}
    elif isinstance(value, functools.partial):
        inside = {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
    elif isinstance(value, dict):
        inside = value
    elif isinstance(value, list | tuple):
        inside = {f"{name}[{index}]": item for index, item in enumerate(value)}
    elif depth <= 1 and callable(value) and not inspect.isclass(value):
        inside = getattr(value, "__dict__", {})
    for key, item in inside.items() if depth < _MOST_DEPTH else ():
        yield from _held_by(item, str(key) or name, depth + 1)


def build(value: Any, reference: Reference) -> Implementation:
    """The random generators are seeded as they were for the model, so a model that is built alike gets its weights."""
    loaded = reference.loaded
    devices.seed(loaded.seed)
    if isinstance(value, nn.Module):
        made = Implementation(value)
    elif inspect.isclass(value) and issubclass(value, nn.Module) and loaded.construct:
        module = loaded.construct(value).to(device=loaded.device, dtype=loaded.cast)
        return _with_the_models_weights(Implementation(module), reference)
    elif _takes_the_inputs(value, reference):
        return _in_the_right_dtype(Implementation(value), reference)
    else:
        made = _from_function(value, reference)
    if not callable(made.function):
        raise UsageError(f"{_FORMS}, but this one returned {type(made.function).__name__}")
    return _placed(made, reference)


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # A built-in function has no signature.
        return count == 1
    return True


def _takes_the_inputs(function: Callable[..., Any], reference: Reference) -> bool:
    """Then it is the implementation itself, and does not make one."""
    if function is copy.deepcopy or inspect.isclass(function):
        return False
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return False
    for first in list(inspect.signature(function).parameters.values())[:1]:
        is_tensor = first.annotation in (torch.Tensor, "Tensor", "torch.Tensor") or _TENSOR_NAME.fullmatch(first.name)
        if is_tensor or first.name in reference.loaded.example.by_name():
            return True
    return not (_takes(function, 0) or _takes(function, 1))


def _from_function(function: Callable[..., Any], reference: Reference) -> Implementation:
    loaded = reference.loaded
    if _takes(function, 0) and not (_takes(function, 1) and _first_is_a_model(function)):
        return Implementation(loaded.construct(lambda *_: function()) if loaded.construct else function())
    if inspect.isclass(function) and not _takes(function, 1):
        raise UsageError(f"{_FORMS}. {function.__name__} needs other arguments, as only a kernelbench:FILE gives them")
    twin = copy_of(loaded.generation.given if loaded.generation else loaded.module)
    named = [*twin.named_modules(), *twin.named_parameters(), *twin.named_buffers()]
    origins = {member: name for name, member in named}
    itself = Implementation(function)
    try:
        made = function(twin)
    except Exception:
        if not inspect.isclass(function) and _runs(itself, reference):
            return itself
        raise
    if not callable(made) and made is not None and _runs(itself, reference):
        return itself
    return Implementation(made, twin, origins)


def _first_is_a_model(function: Callable[..., Any]) -> bool:
    """Of a function that could take an argument or do without. ``def build(width=8)`` wants none."""
    first = next(iter(inspect.signature(function).parameters.values()))
    if first.kind == first.VAR_POSITIONAL:
        return not inspect.isclass(function)
    return first.name in ("model", "module")


def copy_of(module: nn.Module, purpose: str = "for the candidate", advice: str = _BUILD_IT) -> nn.Module:
    """``deepcopy`` refuses a tensor that was computed from parameters, as the weight of ``weight_norm`` is.

    It also refuses an extension and a Triton kernel, which both copies can share.
    """
    plain = [value for layer in module.modules() for value in vars(layer).values()]
    code = {id(each): each for each in plain if inspect.ismodule(each) or type(each).__module__.startswith("triton.")}
    computed = {id(each): each.detach().clone() for each in plain if torch.is_tensor(each) and not each.is_leaf}
    try:
        return copy.deepcopy(module, computed | code)
    except Exception as error:
        raise UsageError(f"the model cannot be copied {purpose} ({describe(error, 120)}); {advice}") from None


def _runs(made: Implementation, reference: Reference) -> bool:
    try:
        made.observe(reference)
    except Exception:
        return False
    return True


def _in_the_right_dtype(made: Implementation, reference: Reference) -> Implementation:
    """A function cannot be cast, since the weights that it holds are the caller's own."""
    cast = reference.loaded.cast
    if cast and any(weight.dtype != cast for weight in made.own.parameters()) and not _runs(made, reference):
        raise UsageError(
            f"the candidate raises an error, and holds weights that are not {str(cast).removeprefix('torch.')}. "
            "A function is not cast as the model is. Pass a module, or a function that takes the model and returns one"
        )
    return made


def _placed(made: Implementation, reference: Reference) -> Implementation:
    """Moved and cast as the model was. What was made from a copy keeps the dtypes that it chose, if it runs so."""
    loaded, module = reference.loaded, made.function
    if not isinstance(module, nn.Module):
        return made
    if any(tensor.device.type != loaded.device.type for tensor in (*module.parameters(), *module.buffers())):
        module.to(loaded.device)
    if loaded.cast and made.copy is None:
        return Implementation(copy_of(module).to(loaded.cast))  # The original may be the caller's own.
    if loaded.cast and not loaded.generation and not _runs(made, reference):
        module.to(loaded.cast)
    return made


def _with_the_models_weights(made: Implementation, reference: Reference) -> Implementation:
    """A class that draws its weights as the model does has them already, even if it then transposes or scales them."""
    module, model = made.function, reference.loaded.module
    assert isinstance(module, nn.Module)
    pairs = _pairs(module.state_dict(), model.state_dict())
    other = [(own, theirs) for own, theirs in pairs if not state.identical(own, theirs)]
    if other and not _agrees(made, reference):
        for own, theirs in other:
            own.copy_(theirs)
    return made


def _pairs(own: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """By name. The rest by the last part of the name and the shape, and then by the shape alone, each in order."""
    pairs, own, theirs = [], dict(own), dict(theirs)
    for part in (lambda name: name, lambda name: name.replace("_", ".").rpartition(".")[2], lambda name: ""):
        for name, tensor in list(own.items()):
            fitting = (key for key, each in theirs.items() if part(key) == part(name) and each.shape == tensor.shape)
            if (key := next(fitting, None)) is not None:
                pairs.append((own.pop(name), theirs.pop(key)))
    return pairs


def _agrees(made: Implementation, reference: Reference) -> bool:
    """Roughly, as with the same weights."""
    loaded = replace(reference.loaded, training=False)
    made.layers.train(reference.loaded.training)
    try:
        eager = observe(loaded.module, loaded, Calls.single(loaded.example))
        got = made.observe(replace(reference, loaded=loaded, grad_inputs=frozenset()))
    except Exception:
        return False
    return not determinism.difference(eager, got, torch.bfloat16)
