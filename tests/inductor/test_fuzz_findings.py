"""Programs on which ``torchparity fuzz`` found ``torch.compile`` to be wrong."""

import pytest
import torch
from torch import randint, randn
from torch.nn import functional as F

from torchparity import Target


def write_through_unfold(x):
    x.unfold(-1, 1, 2).neg_()
    return x + 1


def copy_after_indexed_write(x, order):
    x[order] += x * 2
    return torch.empty_like(x).copy_(x)


def scatter_on_constant(index, x):
    return torch.full((8, 8), 0.1, dtype=torch.float64, device=index.device).scatter(1, index, True) + x


# Each has its function, and one that makes its arguments. A fault of a vectorised loop needs a size that is vectorised
# under AVX-512 too.
PROGRAMS = {
    "times_one": (lambda x: x * 1, lambda: (randn(4),)),
    "least_byte": (lambda x: x.amin(), lambda: (randint(200, 256, (64,), dtype=torch.uint8),)),
    "positions_divided_twice": (lambda x: (torch.arange(27) // 7 // 2, x.neg()), lambda: (randn(2),)),
    "positions_as_flags": (
        lambda x: (torch.logical_and(torch.arange(-2, 126, 2), x > -9), x.neg()),
        lambda: (randn(64),),
    ),
    "split_of_mixed_cat": (
        lambda x, y: torch.cat([x, y], 1).split([2, 3], 1)[0],
        lambda: (randn(2, 2).half(), randn(2, 3)),
    ),
    "positions_cast_to_bool": (lambda x: torch.arange(3).bool() * 1.5 + x, lambda: (randn(3),)),
    "negated_byte_positions": (lambda x: torch.arange(3, dtype=torch.uint8).neg() * 1.5 + x, lambda: (randn(3),)),
    "any_of_bytes": (lambda x: x.any(1), lambda: (randint(256, (2, 3), dtype=torch.uint8),)),
    "floats_summed_as_bytes": (lambda x: x.sum(0, dtype=torch.int8), lambda: (3 * randn(64),)),
    "softmax_of_scaled_bytes": (lambda x: (x * 0.01).log_softmax(0), lambda: (randint(256, (4,), dtype=torch.uint8),)),
    "columns_viewed_as_wider_integers": (
        lambda x: (y := x.neg(), y[:, 2:].view(torch.int64)),
        lambda: (randint(9, (2, 4), dtype=torch.int32),),
    ),
    "scatter_on_constant": (scatter_on_constant, lambda: (torch.randperm(8).view(8, 1), randn(8).double())),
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


def test_arguments_that_begin_to_overlap(parity):
    def read_after_write(x, y):
        x.neg_()
        return y + 1

    x = randn(5)
    parity(Target(Model(read_after_write), (randn(5), randn(4)), more_inputs=[(x, x[:-1])], probes=False))


def write_through_detach(x, y):
    detached = y.detach()
    detached.index_copy_(0, torch.zeros(1, dtype=torch.long, device=x.device), x)
    return y, detached


TRAINED = {
    "pool_that_rounds_up": (lambda x: F.avg_pool2d(x, 3, ceil_mode=True), lambda: (randn(1, 4, 4),)),
    "write_through_detach": (write_through_detach, lambda: (randn(1), randn(1))),
}


@pytest.mark.parametrize("name", TRAINED)
def test_gradients(parity, name):
    function, arguments = TRAINED[name]
    parity(Target(Model(function), arguments(), more_inputs=[arguments()], probes=False), training=True)
