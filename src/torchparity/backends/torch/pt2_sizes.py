"""The dynamic dimensions of a ``.pt2`` file, for each tensor that it takes, in order."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchparity.backends.existing import FreeDim

if TYPE_CHECKING:
    import torch

_WRAPPER = re.compile(r"/aotinductor/model/[^/]*wrapper\.cpp$")


def _free_dim(symbol: str, least: int, most: int | None, step: int = 1) -> FreeDim:
    """torch writes 2 for the least size where nobody has given one, and then takes a size of 1 too."""
    return FreeDim(symbol, max(least if least > 2 else 1, step), most, step, may_be_refused=True)


def of_program(program: "torch.export.ExportedProgram") -> Iterator[dict[int, FreeDim]]:
    import torch

    for node in program.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if node.name in program.graph_signature.user_inputs and isinstance(value, torch.Tensor):
            shape: Sequence[Any] = value.shape
            sizes = {dim: size.node.expr for dim, size in enumerate(shape) if isinstance(size, torch.SymInt)}
            ranges = program.range_constraints
            yield {dim: _of_expression(size, ranges[size]) for dim, size in sizes.items() if size in ranges}


def _of_expression(size: Any, bounds: Any) -> FreeDim:
    """A size is a symbol, a multiple of one, or a formula such as ``s0 + 1``."""
    step, factor = size.as_coeff_Mul()
    symbol = "" if step > 1 and factor.is_Symbol else str(size)
    return _free_dim(symbol, int(bounds.lower), int(bounds.upper) if bounds.upper < 2**31 else None, int(step))


def of_package(path: Path, ranks: Sequence[int]) -> Iterator[dict[int, FreeDim]]:
    """An AOTInductor package states them only in the C++ source of the checks of its inputs."""
    with zipfile.ZipFile(path) as archive:
        source = "".join(archive.read(name).decode() for name in archive.namelist() if _WRAPPER.search(name))
    for index, rank in enumerate(ranks):
        checks = "\n".join(re.findall(rf'input_handles\[{index}\]: ([^"]*"[^"]*"[^"]*)', source))
        fixed = {int(dim) for dim in re.findall(r"unmatched dim value at (\d+)", checks)}
        least, most = (
            {int(dim): int(size) for dim, size in re.findall(rf"too {word} at (\d+),[^=]*= (\d+)", checks)}
            for word in ("small", "large")
        )
        free = [dim for dim in range(rank) if checks and dim not in fixed]
        yield {dim: _free_dim("", least.get(dim, 1), most.get(dim)) for dim in free}
