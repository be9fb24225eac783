"""Programs on which ``torchparity fuzz`` found ``torch.compile`` to be wrong."""

import pytest
import torch
from torch import randint, randn

from torchparity import Target


def write_through_unfold(x):
    x.unfold(-1, 1, 2).neg_()
    return x + 1


def copy_after_indexed_write(x, order):
    x[order] += x * 2
    return torch.empty_like(x).copy_(x)


# Each has its function, and one that makes its arguments.
PROGRAMS = {
    "times_one": (lambda x: x * 1, lambda: (randn(4),)),
    "least_byte": (lambda x: x.amin(), lambda: (randint(1, 256, (64,), dtype=torch.uint8),)),
    "positions_divided_twice": (lambda x: (torch.arange(27) // 7 // 2, x.neg()), lambda: (randn(2),)),
    "positions_as_flags": (lambda x: (torch.logical_and(torch.arange(-2, 1, 2), x > -9), x.neg()), lambda: (randn(2),)),
    "write_through_unfold": (write_through_unfold, lambda: (randn(4),)),
    "copy_after_indexed_write": (copy_after_indexed_write, lambda: (randn(4), torch.randperm(4))),
}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(parity, name):
    function, arguments = PROGRAMS[name]
    parity(Target(Model(function), arguments(), more_inputs=[arguments()], probes=False))
