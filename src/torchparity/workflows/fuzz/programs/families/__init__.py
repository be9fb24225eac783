"""The families of programs that aim at where compilers go wrong. Each function writes one random program."""

from collections.abc import Callable
from typing import NamedTuple

from torchparity.workflows.fuzz.programs.builder import Builder
from torchparity.workflows.fuzz.programs.families import calls, memory, rewrites, values


class Family(NamedTuple):
    write: Callable[[Builder], None]
    # How many turns it has among the programs at fixed shapes, those with a dynamic size, and those with gradients.
    turns: tuple[int, int, int]


FAMILIES = {
    "integers": Family(values.integers, (4, 2, 0)),
    "half precision": Family(values.half_precision, (2, 1, 1)),
    "NaN and infinities": Family(values.not_finite, (3, 1, 0)),
    "reductions": Family(values.reductions, (4, 3, 2)),
    "index arithmetic": Family(values.index_arithmetic, (3, 2, 0)),
    "views and writes": Family(memory.views_and_writes, (4, 2, 3)),
    "shared arguments": Family(memory.shared_arguments, (1, 0, 0)),
    "neutral operations": Family(memory.neutral, (2, 1, 1)),
    "rewritten subgraphs": Family(rewrites.subgraph, (8, 2, 2)),
    "later calls": Family(calls.later_calls, (1, 0, 0)),
    "a partial loss": Family(calls.partial_loss, (0, 0, 2)),
}
