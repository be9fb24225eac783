"""The results of one call, operator by operator: of the eager model, and of an exported program."""

import itertools
import linecache
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from torchparity.calls.flow import Monitor, name_of, tensors_in
from torchparity.calls.observe import call_once
from torchparity.common import private_api
from torchparity.workflows.explain import frames

_SAMPLE = 64
_GUARDS = "_guards_fn"
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n? *((?!File ").*)')


class Frame(NamedTuple):
    file: str
    number: int
    function: str
    text: str
    owner: str = ""  # the module whose method it is, where that is known

    @property
    def key(self) -> tuple[str, ...]:
        """It stays the same on another machine, and when lines are added above."""
        return Path(self.file).name, self.function, self.text


@dataclass(eq=False)
class Operation:
    """An operator that has several results counts once for each."""

    operator: str
    call: str  # with the arguments that are no tensors
    module: str
    stack: list[Frame]  # of the model's own lines, from the outside in
    value: Tensor
    after: list["Operation"]  # those whose results it reads
    number: int
    is_view: bool

    @property
    def may_be_a_mask(self) -> bool:
        return not (self.value.is_floating_point() and len(self.value.float().unique()) > 2)

    def is_at(self, other: "Operation") -> bool:
        """A program does not know of a module whose ``forward`` was called directly, and may have no lines."""
        lines = [[frame.key for frame in each.stack] for each in (self, other)]
        return is_inside(self.module, other.module) and (lines[0] == lines[1] or not all(lines))


class Trace:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self._makers: dict[int, tuple[Tensor, Operation]] = {}  # It holds the tensor, so that no id is used twice.
        self._writers: dict[int, Operation] = {}  # in place, by storage
        self._by_size: dict[int, tuple[list[Tensor], Tensor]] = {}

    def run(
        self, function: Any, args: Any, kwargs: Mapping[str, Any], place: Callable[[], tuple[str, str, list[Frame]]]
    ) -> Any:
        """``place`` gives the operator, the module and the stack."""
        read = [each for each in tensors_in([*args, *kwargs.values()]) if each.layout == torch.strided]
        after, versions = self.makers(read), list(map(_version, read))
        result = function(*args, **kwargs)
        made = [each for each in tensors_in(result) if each.layout == torch.strided]
        changed = [each for each, old in zip(read, versions, strict=True) if _version(each) != old]
        made = [each for each in made if not any(each is other for other in read)]
        if not (made or changed):
            return result
        operator, module, stack = place()
        if made and "empty" in operator:  # Its values would be like no others.
            made[0].zero_()
        is_view = not changed and {*map(_storage, made)} <= {*map(_storage, read)}
        shown = [*map(_shown, args), *(f"{name}={_shown(value)}" for name, value in kwargs.items())]
        call = f"{operator}({', '.join(shown)})"

        def add(tensor: Tensor) -> Operation:
            value = tensor.detach().cpu().flatten().clone()
            self.operations.append(
                Operation(operator, call, module, [*stack], value, after, len(self.operations), is_view)
            )
            return self.operations[-1]

        self._makers |= {id(each): (each, add(each)) for each in made}
        self._writers |= {_storage(each): add(each if each._base is None else each._base) for each in changed}
        return result

    def makers(self, tensors: Iterable[Tensor]) -> list[Operation]:
        found = []
        for tensor in tensors:
            both = (self._makers.get(id(tensor), (None, None))[1], self._writers.get(_storage(tensor)))
            found += sorted(filter(None, both), key=lambda each: each.number)[-1:]
        return found

    def distance(self, value: Tensor) -> float:
        """From the most similar result, as a share of the largest magnitude."""
        if not self._by_size:
            sized = defaultdict[int, list[Tensor]](list)
            for operation in self.operations:
                sized[operation.value.numel()].append(operation.value)
            self._by_size = {n: (alike, torch.stack(list(map(_sample, alike)))) for n, alike in sized.items() if n}
        if value.numel() not in self._by_size:
            return 1.0 if value.numel() else 0.0
        alike, samples = self._by_size[value.numel()]
        rough, ours = (samples - _sample(value)).abs().amax(1), _finite(value)
        closest = (alike[index] for index in (rough <= 2 * rough.min()).nonzero().flatten().tolist())
        return min(float((_finite(each) - ours).abs().max() / ours.abs().max().clamp(min=1e-30)) for each in closest)

    def repeats(self, operation: Operation) -> bool:
        """As in a loop."""
        earlier = self.operations[: operation.number]
        return any(each.is_at(operation) and each.operator == operation.operator for each in earlier)

    def lines(self, module: str = "") -> set[tuple[str, ...]]:
        """Of the lines that have run inside this module."""
        return {frame.key for each in self.operations if is_inside(each.module, module) for frame in each.stack}


def is_inside(inner: str, outer: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def align_stacks(eager: Trace, program: Trace) -> None:
    """Leave out the frames that only one side can have: an export drops some, and may have been made in a wrapper."""
    in_program, in_eager = {key[:2] for key in program.lines()}, eager.lines()
    for operation in eager.operations if in_program else ():
        inner = itertools.dropwhile(lambda frame: frame.function != "forward", operation.stack)
        kept = [frame for frame in inner if frame.function == "forward" or frame.key[:2] in in_program]
        operation.stack = kept or operation.stack
    placed = [each for each in program.operations if each.stack]
    while placed and all(each.stack[1:] and each.stack[0].key == placed[0].stack[0].key for each in placed):
        if placed[0].stack[0].key in in_eager and placed[0].stack[0].function == "forward":
            break
        for operation in placed:
            del operation.stack[0]


def first_apart(last: Iterable[Operation], other: Trace, noise: float) -> list[Operation]:
    """In their order, the operations that lead to these through results that the other side does not have.

    So a step that the other side has fused or split does not count, if the two agree again after it.
    """
    waiting, seen, apart = list(last), set[Operation](), []
    while waiting:
        operation = waiting.pop()
        if operation not in seen and other.distance(operation.value) > noise:
            apart.append(operation)
            waiting += operation.after
        seen.add(operation)
    return sorted(apart, key=lambda each: each.number)


class EagerRecorder(Monitor):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.trace, self._paths = Trace(), {id(module): path for path, module in model.named_modules()}

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def place() -> tuple[str, str, list[Frame]]:
            paths, stack = list[str](), list[Frame]()
            for frame, number in traceback.walk_stack(sys._getframe()):
                code = frame.f_code
                owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
                paths += [self._paths[id(owner)]] if id(owner) in self._paths else []
                text = linecache.getline(code.co_filename, number).strip()
                stack.insert(0, Frame(code.co_filename, number, code.co_name, text, self._paths.get(id(owner), "")))
                if code is call_once.__code__:
                    break
            return name_of(func), next(iter(paths), ""), _of_the_model(stack)

        return self.trace.run(func, args, kwargs, place)


class ProgramRecorder(fx.Interpreter):
    """Called like the program. It leaves out the guards on the inputs, to see what the graph would make of them."""

    def __init__(self, program: torch.export.ExportedProgram, model: nn.Module) -> None:
        super().__init__(program.module())
        self.extra_traceback = False
        self._spec, first_paths = program.call_spec.in_spec, {each: path for path, each in model.named_modules()}
        self._known = {path: first_paths[each] for path, each in model.named_modules(remove_duplicate=False)}
        self.trace, self.last = Trace(), list[Operation]()
        self.raised: Operation | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        flat = private_api.get("torch.fx._pytree:tree_flatten_spec")((args, kwargs), self._spec)
        self.trace = Trace()
        outputs = self.run(*flat, enable_io_processing=False)
        self.last = self.trace.makers(tensors_in([outputs, flat]))
        return self.graph.process_outputs(outputs)

    def unread_inputs(self) -> list[str]:
        tensors = (node for node in self.graph.find_nodes(op="placeholder") if torch.is_tensor(node.meta.get("val")))
        return [node.name for node in tensors if all(user.target == _GUARDS for user in node.users)]

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "call_module" and n.target == _GUARDS:
            return None
        if n.op != "call_function":
            return super().run_node(n)

        def place() -> tuple[str, str, list[Frame]]:
            operator = str(getattr(n.target, "overloadpacket", "") or name_of(n.target))
            modules = [path for path, _ in n.meta.get("nn_module_stack", {}).values()] or [""]
            found = _FRAME.findall(n.meta.get("stack_trace") or "")
            stack = [Frame(file, int(number), function, text.strip()) for file, number, function, text in found]
            return operator, self._known[next(endings(modules[-1], self._known), "")], _of_the_model(stack)

        try:
            return self.trace.run(n.target, *self.fetch_args_kwargs_from_env(n), place)
        except Exception:
            operator, module, stack = place()
            self.raised = Operation(
                operator, operator, module, stack, torch.empty(0), [], len(self.trace.operations), False
            )
            raise


def endings(path: str, known: Mapping[str, Any]) -> Iterator[str]:
    """The names in a program begin with those of the wrappers that it was exported in."""
    parts = re.sub(r"@\d+", "", path).split(".")
    return (ending for start in range(len(parts)) if (ending := ".".join(parts[start:])) in known)


def _of_the_model(stack: list[Frame]) -> list[Frame]:
    """Or, for a model that has no code of its own, the line of torch's layer."""
    own = [each for each in stack if frames.is_models(each.file) and frames.installed_package(each.file) != "torch"]
    layers = (each for each in stack if Path(each.file).parent.parts[-2:] == ("nn", "modules"))
    return own or [each for each in layers if Path(each.file).name != "module.py"][-1:]


def _shown(value: Any) -> str:
    return "tensor" if tensors_in(value) else repr(value)[:40]


def _finite(value: Tensor) -> Tensor:
    """The values of a mask would make any error look small beside them."""
    real = (value.abs() + value.angle() if value.is_complex() else value).double()
    return real.where(real.abs() < 1e30, real.sign().nan_to_num(0.5))


def _sample(value: Tensor) -> Tensor:
    return _finite(value[torch.linspace(0, len(value) - 1, _SAMPLE, dtype=torch.float64).long()])


def _storage(tensor: Tensor) -> int:
    return (tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0) or id(tensor)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
