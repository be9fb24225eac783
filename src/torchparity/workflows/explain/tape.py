"""One eager call of a part, written down as straight-line Python.

The calls are those that the model made, above autograd and any decomposition, so that an exporter
or compiler meets the same operators, views and writes in place as it does in the model.
"""

import sys
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchparity.calls.state import identical
from torchparity.common import private_api
from torchparity.models import tree
from torchparity.models.inputs import Inputs
from torchparity.workflows.explain import frames
from torchparity.workflows.explain.parts import Part
from torchparity.workflows.explain.scripts import spelling

WEIGHT = "self."
# These hand a tensor's contents or length to Python, where no tracer can follow.
_ESCAPES = frozenset(
    {"__bool__", "__int__", "__float__", "__index__", "__len__", "__array__", "__contains__"}
    | {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
)


@dataclass(frozen=True)
class Step:
    code: str  # a statement; for an escape, the call and what it gave
    operator: str
    module: str  # the path of the module whose code made the call
    line: frames.Line | None
    reads: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    changes: frozenset[int] = frozenset()  # the storages that it writes to
    is_view: bool = False
    is_escape: bool = False
    function: str = ""  # the name under which a TorchFunctionMode sees the call
    overload: str = ""  # the ATen operator behind it, if that is only one
    dtypes: tuple[torch.dtype | None, torch.dtype | None] = (None, None)  # of its first operand and its first result
    reads_strides: bool = False  # An operand is not contiguous, or it reads memory by strides of its own.


@dataclass
class Tape:
    events: list[Step] = field(default_factory=list)
    start: dict[str, torch.Tensor] = field(default_factory=dict)  # inputs and weights, before the first step
    parameters: set[str] = field(default_factory=set)  # the weights that take gradients
    outputs: list[str] = field(default_factory=list)
    storage: dict[str, int] = field(default_factory=dict)  # Variables that overlap in memory have the same.

    @property
    def steps(self) -> list[Step]:
        return [event for event in self.events if not event.is_escape]


def record(part: Part, inputs: Inputs, paths: dict[int, str]) -> Tape:
    given = inputs.clone()
    recorder = _Recorder(part.module, paths)
    for (path, tensor), kept in zip(given.tensors().items(), inputs.tensors().values(), strict=True):
        if id(tensor) not in recorder.names:
            recorder.tape.start[recorder.bind(tensor, path)] = kept
    with part.running(), recorder:
        output = part.module(*given.args, **given.kwargs)
    returned = [leaf for leaf in tree.leaves(output, "").values() if isinstance(leaf, torch.Tensor)]
    recorder.tape.outputs = [recorder.names[id(leaf)] for leaf in returned if id(leaf) in recorder.names]
    return recorder.tape


class _Operators(private_api.get("torch.utils._python_dispatch:TorchDispatchMode")):  # type: ignore[misc]
    """The ATen operators behind one call."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(func)
        return func(*args, **kwargs or {})


class _Recorder(TorchFunctionMode):
    def __init__(self, module: torch.nn.Module, paths: dict[int, str]) -> None:
        super().__init__()
        self.tape = Tape()
        self.names: dict[int, str] = {}
        self._module, self._paths = module, paths
        self._weight_names = {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}
        self._taken: set[str] = set()
        self._alive: list[torch.Tensor] = []  # so that no id or address is used twice

    def bind(self, tensor: torch.Tensor, hint: str, prefix: str = "") -> str:
        self._taken.add(name := spelling.identifier(hint, self._taken))
        self._alive.append(tensor)
        self.names[id(tensor)] = name = prefix + name
        self.tape.storage[name] = _storage(tensor)
        return name

    def _variable(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            raise spelling.NoSource(f"an argument of type {type(value).__name__}")
        if id(value) not in self.names:
            name = self.bind(value, self._weight_names.get(id(value), "constant"), WEIGHT)
            self.tape.start[name] = value.detach().clone()
            if isinstance(value, torch.nn.Parameter) and value.requires_grad:
                self.tape.parameters.add(name)
        return self.names[id(value)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, read = spelling.function_name(func), {}

        def variable(value: Any) -> str:
            read[self._variable(value)] = value
            return self.names[id(value)]

        try:
            code = spelling.call(name, args, kwargs or {}, variable)
        except spelling.NoSource:
            # Its result enters the tape as a constant, and the tape then may not show the fault.
            return func(*args, **kwargs or {})
        versions = [_version(tensor) for tensor in read.values()]
        with _Operators() as operators:
            result = func(*args, **kwargs or {})
        changes = frozenset(_storage(t) for t, old in zip(read.values(), versions, strict=True) if _version(t) != old)
        short = name.removesuffix(".__get__").rpartition(".")[2]
        items = list(result) if isinstance(result, tuple | list) else [result]
        if changes or any(isinstance(item, torch.Tensor) for item in items):
            hint = f"{short.strip('_')}_{len(self.tape.events)}"
            targets = [self.bind(item, hint) if isinstance(item, torch.Tensor) else "_" for item in items]
            results = tuple(target for target in targets if target != "_")
            if results:
                code = f"{', '.join(targets)}{',' if len(items) == 1 and items[0] is not result else ''} = {code}"
            working = list(dict.fromkeys(str(op.overloadpacket) for op in operators.seen if not op.is_view))
            operator = working[0] if len(working) == 1 else name.removesuffix(".__get__")
            step = Step(code, operator, *self._place(), tuple(read), results, changes, not working)
            self.tape.events.append(_with_call(step, func, operators.seen, list(read.values()), items))
        elif short in _ESCAPES:
            self.tape.events.append(Step(f"{code} is {result!r}", name, *self._place(), is_escape=True, function=short))
        return result

    def _place(self) -> tuple[str, frames.Line | None]:
        """Read from the stack, since hooks would miss a submodule whose ``forward`` is called directly."""
        owners: list[str] = []
        lines = []
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_code is not record.__code__:
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            if frame.f_code.co_argcount and not owners:
                first = frame.f_locals.get(frame.f_code.co_varnames[0])
                owners += [self._paths[id(first)]] if id(first) in self._paths else []
            frame = frame.f_back
        return owners[0] if owners else self._paths[id(self._module)], frames.innermost(lines)


def _with_call(step: Step, func: Any, operators: list[Any], operands: list[torch.Tensor], results: list[Any]) -> Step:
    overloads = {str(operator) for operator in operators if not operator.is_view}
    first = [next((x.dtype for x in values if isinstance(x, torch.Tensor)), None) for values in (operands, results)]
    function = getattr(func, "__name__", "")
    is_strided = any(x.layout == torch.strided and not x.is_contiguous() for x in operands)
    return replace(
        step,
        function=function,
        overload=overloads.pop() if len(overloads) == 1 else "",
        dtypes=(first[0], first[1]),
        reads_strides=is_strided or "strided" in function,
    )


def _storage(tensor: torch.Tensor) -> int:
    return (tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0) or id(tensor)


def _version(tensor: torch.Tensor) -> int:
    """Torch's private count of the writes to a tensor's memory."""
    return 0 if tensor.is_inference() else tensor._version


def first_difference(one: Tape, other: Tape) -> Step | None:
    """Where ``other`` first does something that ``one`` does not. An escape counts if it had an effect."""
    if [step.code for step in one.steps] == [step.code for step in other.steps] and same_weights(one, other):
        return None
    for ours, theirs in zip(one.events, other.events, strict=False):
        if ours.code != theirs.code:
            return theirs
    longer = max(one.events, other.events, key=len)
    return next(iter(longer[min(len(one.events), len(other.events)) :]), None)


def same_weights(one: Tape, other: Tape) -> bool:
    weights = [name for name in one.start if name.startswith(WEIGHT)]
    return all(name in other.start and identical(one.start[name], other.start[name]) for name in weights)
