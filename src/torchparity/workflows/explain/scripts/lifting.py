"""A submodule as a program made of its own source, for faults that a tape cannot show.

A tape has no branches and no Python numbers that follow a tensor, and those are what a tracer gets
wrong. The user's classes and functions are copied; those of installed packages are imported.
"""

import ast
import enum
import inspect
import sys
import textwrap
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from torchparity.workflows.explain import frames
from torchparity.workflows.explain.parts import Part
from torchparity.workflows.explain.scripts import spelling
from torchparity.workflows.explain.scripts.program import Program
from torchparity.workflows.explain.scripts.spelling import NoSource

_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}
_MOST_OBJECTS = 2000
_HELPERS = '''\
def _restore(kind, attributes, buffers=None):
    """An object as it was in the model, without the arguments that built it."""
    made = kind.__new__(kind)
    if not isinstance(made, torch.nn.Module):
        vars(made).update(attributes)
        return made
    torch.nn.Module.__init__(made)
    for name, value in (buffers or {}).items():
        made.register_buffer(name, value)
    for name, value in attributes.items():
        torch.nn.Module.__setattr__(made, name, value)
    return made


def _tensors(value):
    if isinstance(value, (torch.Tensor, bool, int, float)):
        return (value if isinstance(value, torch.Tensor) else torch.scalar_tensor(value),)
    if not isinstance(value, (tuple, list)):
        value = value.values() if hasattr(value, "keys") else getattr(value, "__dict__", {}).values()
    return tuple(tensor for item in value for tensor in _tensors(item))
'''


def lift(part: Part) -> Program:
    """Raises NoSource for a module that holds something without source."""
    lifter, first = _Lifter(), part.inputs[0]
    repeats = {path: first.tensors()[path].clone() for path in first.repeats()}
    example = first.with_leaves(first.leaves() | repeats | {path: torch.empty(()) for path in _varying_numbers(part)})
    layer = lifter.value(part.module)
    names: dict[str, str] = {}
    for path, tensor in example.tensors().items():
        if id(tensor) not in lifter.arguments:
            names[path] = lifter.arguments[id(tensor)] = spelling.identifier(path, names.values())
    words = [*map(lifter.value, example.args), *(f"{k}={lifter.value(v)}" for k, v in example.kwargs.items())]
    wrapper = f"""\
class Part(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.layer = {layer}
        self.training = self.layer.training

    def forward({", ".join(["self", *names.values()])}):
        return _tensors(self.layer({", ".join(words)}))
"""
    imports = ["\n".join(sorted(lifter.imports))] if lifter.imports else []
    code = "\n\n\n".join([*imports, *lifter.definitions, _HELPERS.strip(), wrapper])
    inputs = [{name: each.leaves()[path] for path, name in names.items()} for each in part.inputs]
    return Program(f"{part.name}, from its source", code, lifter.weights, inputs, sorted(lifter.needs))


def _varying_numbers(part: Part) -> list[str]:
    """These become arguments, where other Python values are written into the source."""
    first, *others = (each.leaves() for each in part.inputs)
    numbers = {path: leaf for path, leaf in first.items() if type(leaf) in (int, float)}
    return [path for path, leaf in numbers.items() if any(other.get(path, leaf) != leaf for other in others)]


def _is_users(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None) or ""
    return frames.is_models(file) and not frames.installed_package(file)


class _Lifter:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.needs: set[str] = set()
        self.definitions: list[str] = []
        self.weights: dict[str, torch.Tensor] = {}
        self.arguments: dict[int, str] = {}
        self._bound: dict[str, Any] = {"torch": torch, "Part": None}  # the script's global names
        self._copied: dict[int, str] = {}
        self._open: list[int] = []
        self._count = 0

    def value(self, value: Any) -> str:
        return spelling.literal(value, self._object)

    def _object(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self.arguments.get(id(value)) or self._weight(value)
        if isinstance(value, enum.Enum):
            return f"{self._object(type(value))}.{value.name}"
        if isinstance(value, ModuleType):
            return self._import(value.__name__)
        if inspect.isclass(value) or inspect.isroutine(value):
            return self._definition(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return f"{self._definition(type(value))}(*{self.value(list(value))})"
        if isinstance(value, dict):
            return f"{self._definition(type(value))}({self.value(dict(value))})"
        self._count += 1
        if id(value) in self._open or self._count > _MOST_OBJECTS or not hasattr(value, "__dict__"):
            raise NoSource(f"it holds a {type(value).__name__} that cannot be written as source")
        self._open.append(id(value))
        attributes, buffers = dict(vars(value)), ""
        if isinstance(value, torch.nn.Module):
            attributes = {key: item for key, item in attributes.items() if key not in _BOOKKEEPING}
            attributes |= vars(value)["_parameters"] | vars(value)["_modules"]
            buffers = f", {self.value(dict(vars(value)['_buffers']))}" if vars(value)["_buffers"] else ""
        text = f"_restore({self._definition(type(value))}, {self.value(attributes)}{buffers})"
        self._open.pop()
        return text

    def _weight(self, tensor: torch.Tensor) -> str:
        self.weights[name := f"w{len(self.weights)}"] = tensor.detach()
        if isinstance(tensor, torch.nn.Parameter):
            return f'torch.nn.Parameter(weights["{name}"], {tensor.requires_grad})'
        return f'weights["{name}"]'

    def _import(self, name: str, alias: str | None = None) -> str:
        top = name.partition(".")[0]
        if top not in sys.stdlib_module_names and top not in ("torch", "numpy"):
            self.needs.add(top)
        if alias and alias != name:
            self.imports.add(f"import {name} as {alias}")
        elif top != "torch":
            self.imports.add(f"import {name}")
        return name

    def _definition(self, value: Any) -> str:
        """The script's name for a class or a function."""
        if inspect.ismethod(value):
            raise NoSource(f"it holds the bound method {value.__qualname__}")
        home = sys.modules.get(getattr(value, "__module__", None) or "")
        name: str = value.__name__
        if not _is_users(home):
            if getattr(torch.nn, name, None) is value:
                return f"torch.nn.{name}"
            if home is None or getattr(home, name, None) is not value:
                raise NoSource(f"{value.__qualname__} cannot be imported")
            return f"{self._import(home.__name__)}.{name}"
        if id(value) not in self._copied:
            self._copied[id(value)] = name
            self._claim(name, value)
            source, scope = _source(value), vars(home) | _enclosed(value)
            if "<locals>" in value.__qualname__:
                scope = {base.__name__: base for base in getattr(value, "__bases__", ())} | scope
            self._bring(ast.parse(source), scope)
            self.definitions.append(source.strip())
        return self._copied[id(value)]

    def _claim(self, name: str, value: Any) -> None:
        if self._bound.setdefault(name, value) is not value:
            raise NoSource(f"two things in it are named {name}")

    def _bring(self, tree: ast.AST, scope: dict[str, Any]) -> None:
        """Define the global names that a piece of source reads."""
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        own = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
        own |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        for name in dict.fromkeys(node.id for node in names if node.id in scope and node.id not in own):
            value = scope[name]
            if name in self._bound and self._bound[name] is value:
                continue
            self._claim(name, value)
            if isinstance(value, ModuleType):
                self._import(value.__name__, name)
            elif statements := _defining_statements(name, value, scope):
                for statement in statements:
                    self._bring(statement, scope)
                    self.definitions.append(ast.unparse(statement))
            elif (text := self._global(name, value)) != name:
                self.definitions.append(f"{name} = {text}")

    def _global(self, name: str, value: Any) -> str:
        if type(value).__module__ == "typing":
            return f"{self._import('typing')}.{name}"
        before = len(self.weights)
        text = self.value(value)
        if len(self.weights) > before or "_restore(" in text:
            raise NoSource(f"it reads {name}, an object outside the model")
        return text


def _source(value: Any) -> str:
    try:
        if value.__name__ != "<lambda>":
            return textwrap.dedent(inspect.getsource(value))
    except (OSError, TypeError):
        pass
    raise NoSource(f"{value.__qualname__} has no source of its own")


def _enclosed(value: Any) -> dict[str, Any]:
    """What a function, or a class's methods, take from the function that they were defined in."""
    members = vars(value).values() if inspect.isclass(value) else [value]
    functions = [getattr(member, "__func__", member) for member in members]
    found: dict[str, Any] = {}
    for function in functions:
        if isinstance(function, FunctionType):
            found |= inspect.getclosurevars(inspect.unwrap(function)).nonlocals
    return found


def _defining_statements(name: str, value: Any, scope: dict[str, Any]) -> list[ast.stmt]:
    """For a function that a decorator has made into an object, as ``custom_op`` does: it and its registrations."""
    if inspect.isclass(value) or inspect.isroutine(value) or not callable(value):
        return []
    body = ast.parse(Path(scope["__file__"]).read_bytes()).body
    if not any(isinstance(statement, ast.FunctionDef) and statement.name == name for statement in body):
        return []

    def is_about(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.FunctionDef):
            return statement.name == name or any(
                ast.unparse(d).startswith(f"{name}.") for d in statement.decorator_list
            )
        return isinstance(statement, ast.Expr) and ast.unparse(statement).startswith(f"{name}.")

    return [statement for statement in body if is_about(statement)]
