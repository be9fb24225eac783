"""A piece of a model, with the inputs that it gets when the whole model runs in eager."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from torchparity.calls import state
from torchparity.calls.flow import Monitor
from torchparity.check.pipeline import SharedModel
from torchparity.comparisons.reference.reference import Reference
from torchparity.hardware import devices
from torchparity.models import tree
from torchparity.models.axis import Axis
from torchparity.models.dynamic import BoundAxis
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Status

WHOLE = "the model"


@dataclass
class Part:
    """It is exported or compiled on the first of ``inputs``, and checked on them all."""

    name: str  # unique in a search
    module: torch.nn.Module
    inputs: list[Inputs]
    setting: LoadedModel  # for the device, precision, mode and seed
    origins: Sequence[int] = ()  # for each input, which of its parent's it came from
    occurrence: int = 0  # among the parent's calls of this module
    loss_on: Sequence[str] = ()  # the outputs that the loss uses, if not all

    @cached_property
    def loaded(self) -> LoadedModel:
        example, *more = self.inputs
        fixed = {"probes": False, "grad_inputs": frozenset(), "axes": _axes(self.inputs), "sequences": {}}
        fixed |= {"loss_on": list(self.loss_on)}
        fixed |= {"search": "off", "saved_input": None, "valid": None, "original": None, "feedback": None}
        fixed |= {"generation": None, "data": None, "requirements": (), "outputs": (), "left_out": (), "notes": ()}
        return replace(self.setting, module=self.module, example=example, more_inputs=more, **fixed)  # type: ignore[arg-type]

    @cached_property
    def model(self) -> SharedModel:
        model = SharedModel(lambda: self.loaded)
        try:
            model.reference(Steps(verbose=False))
        except CaseFailed as failure:
            # A part that has no gradient, such as one that computes indices, can still be wrong.
            if self.loaded.training and failure.status == Status.INCONCLUSIVE:
                return SharedModel(lambda: replace(self.loaded, training=False))
        return model

    @property
    def reference(self) -> Reference:
        return self.model.reference(Steps(verbose=False))

    def forget_reference(self) -> None:
        vars(self).pop("model", None)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The conditions of an eager call, with the module put back afterwards."""
        devices.seed(self.setting.seed)
        setting = self.setting
        with state.restored(self.module), torch.set_grad_enabled(setting.training), setting.autocast():
            yield


def _axes(inputs: Sequence[Inputs]) -> list[BoundAxis]:
    """Dimensions whose size changes from input to input are dynamic. Those that change alike are one axis."""
    tensors = [each.tensors() for each in inputs]
    groups: dict[tuple[int, ...], list[dict[str, int]]] = defaultdict(list)
    for name, first in tensors[0].items():
        for dim in range(first.dim()):
            sizes = tuple(each[name].shape[dim] for each in tensors if name in each and each[name].dim() > dim)
            if len(set(sizes)) > 1:
                free = next((dims for dims in groups[sizes] if name not in dims), None)
                if free is None:
                    groups[sizes].append({name: dim})
                else:
                    free[name] = dim
    # Giving the example's size as the only one stops the reference from making inputs of its own.
    return [
        BoundAxis(Axis(f"size{number}", dims, sizes=sizes[:1]), {name: (dim,) for name, dim in dims.items()})
        for number, (sizes, group) in enumerate(groups.items())
        for dims in group
    ]


def _form(inputs: Inputs) -> list[tuple[str, object]]:
    """All about a call that an export takes as fixed."""

    def form(leaf: Any) -> object:
        if isinstance(leaf, torch.Tensor):
            return leaf.dtype, leaf.dim()
        return leaf if isinstance(leaf, bool | int | float | str | None) else type(leaf)

    return [(path, form(leaf)) for path, leaf in tree.leaves(inputs.by_name(), "").items()]


@contextmanager
def outermost_calls(
    parent: torch.nn.Module,
    before: Callable[[torch.nn.Module, int, Inputs], None] = lambda module, occurrence, inputs: None,
    after: Callable[[torch.nn.Module, int], Any] = lambda module, occurrence: None,
) -> Iterator[None]:
    """Watch the submodules that ``parent`` itself calls. ``after`` may return another output for one."""
    depth, counts = 0, Counter[int]()

    def enter(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            before(module, counts[id(module)], Inputs.of(module, args, kwargs))

    def leave(module: torch.nn.Module, *_: Any) -> Any:
        nonlocal depth
        depth -= 1
        if depth:
            return None
        counts[id(module)] += 1
        return after(module, counts[id(module)] - 1)

    with ExitStack() as hooks:
        if any(isinstance(module, torch.nn.TransformerEncoder) for module in parent.modules()):
            hooks.enter_context(Monitor())  # Its layers then get plain tensors, and not nested ones.
        for module in parent.modules():
            if module is not parent and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def children(parent: Part, paths: dict[int, str]) -> list[Part]:
    """A part for each call that ``parent`` makes of a submodule, in the order of the calls."""
    found: dict[tuple[int, int], Part] = {}
    device = parent.setting.device.type

    def keep(origin: int, module: torch.nn.Module, occurrence: int, given: Inputs) -> None:
        with suppress(ValueError):  # Arguments that hold themselves: the search goes on among the operators.
            given = given.clone()
            known = found.get((id(module), occurrence))
            if known and _form(given) == _form(known.inputs[0]):
                known.inputs.append(given)
                known.origins = [*known.origins, origin]
            elif not known or origin == 1:  # One export cannot serve both calls; input 1 is the one that fails.
                name = f"{parent.name} > {paths.get(id(module))}" + (f" (call {occurrence + 1})" if occurrence else "")
                autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
                setting = replace(parent.setting, autocast_dtype=autocast)
                found[id(module), occurrence] = Part(name, module, [given], setting, [origin], occurrence)

    for origin, inputs in enumerate(parent.inputs):
        given = inputs.clone()
        with parent.running(), outermost_calls(parent.module, lambda *call: keep(origin, *call)):  # noqa: B023
            parent.module(*given.args, **given.kwargs)
    return list(found.values())


class _SideBySide(torch.nn.Module):
    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(modules)
        self.training = self.parts.training = modules[0].training

    def forward(self, calls: list[tuple[tuple[Any, ...], dict[str, Any]]]) -> list[Any]:
        return [part(*args, **kwargs) for part, (args, kwargs) in zip(self.parts, calls, strict=True)]


def side_by_side(parts: Sequence[Part]) -> Part:
    """Several parts as one model in which none feeds another, so that one export clears them all."""
    inputs = []
    for index in range(max(len(part.inputs) for part in parts)):
        each = [part.inputs[min(index, len(part.inputs) - 1)] for part in parts]
        inputs.append(Inputs(([(given.args, given.kwargs) for given in each],), {}, ("calls",)))
    name = f"{parts[0].name} and the next {len(parts) - 1}, side by side"
    return Part(name, _SideBySide([part.module for part in parts]), inputs, parts[0].setting)


def common_path(paths: Sequence[str]) -> str:
    """The innermost module that holds all of these.

    Example:
        >>> common_path(["encoder.1.conv", "encoder.1.norm", "encoder.1"])
        'encoder.1'
    """
    shared = []
    for names in zip(*(path.split(".") for path in paths), strict=False):
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return ".".join(shared)
