"""Workarounds that edit the model before it is exported or compiled, written out as source."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchparity.backends.workaround import Change
from torchparity.common import private_api
from torchparity.workflows.explain.tape import Step
from torchparity.workflows.explain.workarounds import decompositions, wrappers

EVERYWHERE = ("",)
_USAGE = ("import workaround", "workaround.rewrite(model)  # before you export or compile it")
_FUNCTIONS = {
    name: value
    for home in (decompositions, wrappers)
    for name, value in vars(home).items()
    if inspect.isfunction(value)
}
_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.bool, torch.int32), torch.int64),
    torch.float32: torch.float64,
}


@dataclass(frozen=True)
class Rewrite:
    summary: str  # with a place for the modules
    statement: str  # about `module`
    modules: Sequence[str] | None = None  # where these are not the blamed one

    def change(self, modules: Sequence[str]) -> Change:
        place = "the model" if modules == EVERYWHERE else " and ".join(modules)
        rewrite = (
            f"def rewrite(model, modules={list(modules)}):\n"
            '    """Edit the model in place. Its weights and their names stay as they are."""\n'
            f"    for module in map(model.get_submodule, modules):\n        {self.statement}\n    return model"
        )
        body = "\n\n\n".join([*_sources(self.statement).values(), rewrite])
        imports = [f"import {name}" for name in ("functools", "inspect", "math", "types") if f"{name}." in body]
        head = "\n".join([*imports, "from typing import Any", "", "import torch"])
        return Change(self.summary.replace("{}", place), _USAGE, code=f"{head}\n\n\n{body}")


def _sources(code: str) -> dict[str, str]:
    """Of the functions that this code calls or passes on, and of those that they call."""
    found: dict[str, str] = {}
    waiting = re.findall(r"(?<![\w.'])(\w+)[()]", code)
    for name in waiting:
        if name in _FUNCTIONS and name not in found:
            source = inspect.getsource(_FUNCTIONS[name]).strip()
            found[name] = source[source.index("def ") :]
            waiting += re.findall(r"(?<![\w.])(\w+)\(", found[name])
    return found


def _replacing(step: Step, how: str, replacement: str) -> Rewrite:
    name = step.operator.removeprefix("aten.").removeprefix("torch.")
    return Rewrite(f"in {{}}, {how.replace('{}', name)}", f"replace_calls(module, {[step.function]}, {replacement})")


def _described(function: Callable[..., Any]) -> str:
    words = (function.__doc__ or "").rstrip(".")
    return words[0].lower() + words[1:]


def together(parts: Sequence[Rewrite]) -> Rewrite:
    summaries = [parts[0].summary, *(each.summary.removeprefix("in {}, ") for each in parts[1:])]
    return Rewrite(", and ".join(summaries), "\n        ".join(each.statement for each in parts))


def decomposing(steps: Sequence[Step]) -> Iterator[Rewrite]:
    """For the calls that back ends are known to get wrong."""
    for step in steps:
        own, result = decompositions.BY_FUNCTION.get(step.function), step.dtypes[1]
        if own and not (own.__name__ in decompositions.FOR_INTEGERS and result and result.is_floating_point):
            yield _replacing(step, f"replace {{}} with {_described(own)}", own.__name__)


def of_operators(steps: Sequence[Step]) -> Iterator[Rewrite]:
    """Other operators or another dtype in the place of these calls, the likeliest first."""
    yield from decomposing(steps)
    known = {str(operator) for operator in private_api.get("torch._decomp:decomposition_table")}
    for step in steps:
        if step.overload in known and step.overload.startswith(f"aten.{step.function}.") and not step.changes:
            yield _replacing(
                step, "replace {} with torch's decomposition of it", f"decomposed(torch.ops.{step.overload})"
            )
    for step in steps:
        narrow, result = step.dtypes
        if narrow in _WIDER and result and not (step.changes or step.is_view):
            wide = _WIDER[narrow]
            how = f"compute {{}} in {str(wide).removeprefix('torch.')}"
            yield _replacing(step, how, f"widened({narrow}, {wide}, {result})")
    for step in steps:
        if step.reads_strides and not step.changes:
            yield _replacing(step, "give {} contiguous copies of its operands", "on_copies")
        if step.function == "__len__":
            yield Rewrite("in {}, read x.shape[0] in place of len(x)", "trace_len(module)")


def outside_the_graph(steps: Sequence[Step]) -> Iterator[Rewrite]:
    for step in steps:
        yield _replacing(step, "run {} in eager, between two compiled graphs", "in_eager()")


def without_gradients() -> Rewrite:
    """Some operators, such as attention with a learned bias, take another path for weights that need gradients."""
    return Rewrite("export {} with gradients turned off for its weights", "module.requires_grad_(False)", EVERYWHERE)


def uncompiled(path: str) -> Rewrite:
    return Rewrite("leave {} uncompiled", "leave_uncompiled(module)", [path])


def zeroing_padding(encoders: Sequence[str]) -> Rewrite:
    return Rewrite("fill the padded positions of {} as eager's fast path does", "zero_padding(module)", encoders)
