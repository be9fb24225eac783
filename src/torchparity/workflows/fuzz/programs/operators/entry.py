"""An entry of the table of operators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torchparity.workflows.fuzz.programs.draw import Domain, Draw
from torchparity.workflows.fuzz.programs.program import Dtype

Form = Callable[[Draw], str]

FLOAT: tuple[Dtype, ...] = ("float32",)
INTEGER: tuple[Dtype, ...] = ("int64", "int64", "int32")
NUMBER: tuple[Dtype, ...] = (*FLOAT * 12, *INTEGER)
ANY: tuple[Dtype, ...] = (*NUMBER, "bool")


@dataclass(frozen=True)
class Operator:
    """``dtypes``, ``ranks`` and ``domain`` say what a new input for it looks like. Eager decides what is valid."""

    name: str
    kind: str
    form: Form
    dtypes: tuple[Dtype, ...] = FLOAT
    ranks: tuple[int, ...] = (1, 2, 2, 2, 3, 3, 3, 4, 4)
    domain: Domain = "any"
    writes: bool = False
    may_copy: bool = False  # Whether its result shares memory with its operand depends on strides, which are open.
    needs_distinct: bool = False  # Which of two equal values it picks is open.


def group(kind: str, forms: Mapping[str, Form], **traits: Any) -> list[Operator]:
    return [Operator(name, kind, form, **traits) for name, form in forms.items()]


def calls(namespace: str, names: str, arguments: Callable[[Draw], object] | None = None) -> dict[str, Form]:
    """Forms for functions of ``namespace`` that all take the value and then the same arguments."""

    def form(name: str) -> Form:
        return lambda d: f"{namespace}.{name}({d.x}{f', {arguments(d)}' if arguments else ''})"

    return {name: form(name) for name in names.split()}


def methods(names: str, arguments: Callable[[Draw], object] = lambda d: "") -> dict[str, Form]:
    def form(name: str) -> Form:
        return lambda d: f"{d.x}.{name}({arguments(d)})"

    return {name: form(name) for name in names.split()}
