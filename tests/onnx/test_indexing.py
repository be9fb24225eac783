"""Reading by index, and writing in place."""

import pytest
import torch

from torchparity.backends.registry import EXPORTERS

pytestmark = pytest.mark.parametrize("backend", EXPORTERS)

READS = {
    "stepped_slices": lambda x, i: x[1:, ::2, -3:-1],
    "ellipsis_and_new_axis": lambda x, i: x[..., None, 1],
    "one_index": lambda x, i: x[:, i],
    "negative_indices": lambda x, i: x[-1 - i],
    "separated_indices": lambda x, i: x[i, :, i],
    "broadcast_indices": lambda x, i: x[i[:, None], i],
    "boolean_mask": lambda x, i: x[x > 0],
}


def assign_slice(y, i):
    y[1:3, :, ::2] = y[:2, :, :3] * 2


def assign_index(y, i):
    y[:, i] = y[:, :3] + 1


def assign_mask(y, i):
    y[y < 0] = 0.5


def accumulate_repeats(y, i):
    y.index_put_((i // 2,), y[:3] * 3, accumulate=True)


def add_to_row(y, i):
    y[0] += y[1]


def write_through_transpose(y, i):
    y.transpose(0, 2).mul_(3)


def write_through_chunk(y, i):
    y.chunk(2)[1].zero_()


WRITES = {
    write.__name__: write
    for write in (
        assign_slice,
        assign_index,
        assign_mask,
        accumulate_repeats,
        add_to_row,
        write_through_transpose,
        write_through_chunk,
    )
}


@pytest.mark.parametrize("name", READS)
def test_read(parity, name, backend):
    parity(READS[name], torch.randn(4, 5, 6), torch.tensor([3, 0, 2]), backend=backend)


@pytest.mark.parametrize("name", WRITES)
def test_write(parity, name, backend):
    def model(x, i):
        y = x + 1
        WRITES[name](y, i)
        return y

    parity(model, torch.randn(4, 5, 6), torch.tensor([3, 0, 2]), backend=backend)
