"""The names of the things that are compared. This module does not import torch."""

from enum import StrEnum
from typing import NamedTuple

OUTPUT = "out"  # the root of the outputs' paths


class Kind(StrEnum):
    """Each value is the form in which results name a quantity of that kind."""

    OUTPUT = "{}"
    GRADIENT = "gradient of {}"
    OUTPUT_AFTER_STEP = "after a step, {}"
    ARGUMENT = "argument {} after the call"
    BUFFER = "buffer {}"
    ALIAS = "the memory of {}"


class Quantity(NamedTuple):
    """One value that a call gives or leaves behind.

    Example:
        >>> print(Quantity(Kind.GRADIENT, "0.bias"), Quantity(Kind.OUTPUT, "out[1]", call=3), sep="; ")
        gradient of 0.bias; in call 3, out[1]
    """

    kind: Kind
    path: str
    call: int = 1  # in a sequence of calls

    def __str__(self) -> str:
        return (f"in call {self.call}, " if self.call > 1 else "") + self.kind.format(self.path)
