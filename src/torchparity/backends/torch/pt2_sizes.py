"""The fixed and the dynamic sizes of each tensor that a ``.pt2`` file takes, in order."""

import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchparity.backends.existing import FreeDim

if TYPE_CHECKING:
    import torch

Shape = list[int | FreeDim]

_WRAPPER = re.compile(r"/aotinductor/model/[^/]*wrapper\.cpp$")
_TERM = re.compile(r"(?:(\d+)\*)?(s\d+)|(-?\d+)")


def _free_dim(formula: str, least: int, most: int | None) -> FreeDim:
    """A size is a symbol, a sum such as ``2*s0 + s1 - 1`` in Python or C++, or any other formula."""
    least = least if least > 2 else 1  # torch writes 2 where nobody has given one, and then takes a size of 1 too.
    parts = re.sub(r"[ ()]|(?<=\d)L+", "", formula).replace("-", "+-").lstrip("+").split("+")
    terms = [match.groups() for part in parts if (match := _TERM.fullmatch(part))]
    if len(terms) < len(parts):
        return FreeDim(formula, least, most, may_be_refused=True)
    factors = {symbol: int(factor or 1) for factor, symbol, _ in terms if symbol}
    at_one = sum(factors.values()) + sum(int(number) for _, _, number in terms if number)
    symbol = next(iter(factors)) if len(factors) == 1 else ""
    least = max(least, at_one)
    least += (at_one - least) % (math.gcd(*factors.values()) or 1)
    return FreeDim(symbol, least, most, factors, may_be_refused=True)


def of_program(program: "torch.export.ExportedProgram") -> dict[str, Shape]:
    import torch

    def read(size: Any) -> int | FreeDim:
        if isinstance(size, int) or size.node.expr not in program.range_constraints:
            return int(size)
        bounds = program.range_constraints[size.node.expr]
        return _free_dim(str(size.node.expr), int(bounds.lower), int(bounds.upper) if bounds.upper < 2**31 else None)

    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    return {
        name: [read(size) for size in value.shape]
        for name, value in values.items()
        if name in program.graph_signature.user_inputs and isinstance(value, torch.Tensor)
    }


def of_package(path: Path) -> Iterator[Shape]:
    """An AOTInductor package states them only in the C++ source of the checks of its inputs."""
    with zipfile.ZipFile(path) as archive:
        source = "".join(archive.read(name).decode() for name in archive.namelist() if _WRAPPER.search(name))
    for index in range(max(map(int, re.findall(r'"input_handles\[(\d+)\]: ', source)), default=-1) + 1):
        checks = "\n".join(re.findall(rf'input_handles\[{index}\]: ([^"]*"[^"]*"[^"]*)', source))
        fixed, least, most = (
            {int(dim): int(size) for dim, size in re.findall(rf"{words} at (\d+),\D*(\d+)", checks)}
            for words in ("unmatched dim value", "too small", "too large")
        )
        formulas = _formulas(source, index)
        rank = max([len(formulas) - 1, *map(int, re.findall(r" at (\d+),", checks))]) + 1
        yield [
            fixed[dim] if dim in fixed else _free_dim(formulas.get(dim, ""), least.get(dim, 1), most.get(dim))
            for dim in range(rank)
        ]


def _formulas(source: str, index: int) -> dict[int, str]:
    """The sizes of one input, such as ``4L*s6``, if the source states them without calling a function."""
    name = re.search(rf"(\w+) = std::move\(inputs\[{index}\]\)", source)
    shape = name and re.search(rf"assert_size_stride\({name[1]}, \{{([^}}:]+)\}}", source)
    return dict(enumerate(shape[1].rstrip(", ").split(", "))) if shape else {}
