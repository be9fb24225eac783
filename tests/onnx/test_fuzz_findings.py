"""Programs on which ``torchparity fuzz`` found an exporter or ONNX Runtime to be wrong."""

import pytest
import torch
from torch import randn, tensor
from torch.nn import functional as F

from torchparity import Axis, Target
from torchparity.backends.registry import EXPORTERS

pytestmark = pytest.mark.parametrize("backend", EXPORTERS)


def assign_by_scalar_mask(x, mask):
    y = x.clone()
    y[mask] = 0.5
    return y


def assign_columns_of_argument(x, columns):
    x[:, columns] = -3
    return x


def flags():
    return tensor([True, False, True, False]), tensor([True, True, False, False])


# Each has its function, and one that makes its arguments.
PROGRAMS = {
    "copy_broadcasts": (lambda x, row: x.clone().copy_(row), lambda: (randn(3, 4), randn(4))),
    "label_smoothing": (
        lambda x, y: F.cross_entropy(x, y, label_smoothing=0.25),
        lambda: (randn(3, 4), tensor([0, 3, 1])),
    ),
    "add_flags_with_alpha": (lambda a, b: torch.add(a, b, alpha=3), flags),
    "assign_by_scalar_mask": (assign_by_scalar_mask, lambda: (randn(3), tensor(True))),
    "assign_columns_of_argument": (assign_columns_of_argument, lambda: (randn(3, 4), tensor([0, 2]))),
    "clamp_integers_to_floats": (lambda x: x.clamp(-0.5, 2.5), lambda: (tensor([-2, 1, 4]),)),
    "narrow_to_the_end": (lambda x: x.narrow(0, -2, 2), lambda: (randn(4, 3),)),
    "roll_past_the_size": (lambda x: x.roll(5, -1), lambda: (randn(2, 3),)),
    "cosine_of_vectors": (lambda a, b: F.cosine_similarity(a, b, 0), lambda: (randn(4), randn(4))),
    "shape_of_a_pool_that_rounds_up": (
        lambda x: torch.ones_like(F.avg_pool2d(x, 2, 3, ceil_mode=True)) * x.sum(),
        lambda: (randn(1, 1, 3, 3),),
    ),
    "log1p_of_tiny_values": (lambda x: (x * 1e-9).log1p(), lambda: (randn(4),)),
    "transposed_matrix_times_vector": (lambda x, v: x.permute(1, 0) @ v, lambda: (randn(3, 3), randn(3))),
    "negative_dim_after_repeat_interleave": (
        lambda x, y: (x.repeat_interleave(2, -2), y.transpose(3, -2)),
        lambda: (randn(2, 3), randn(2, 3, 4, 5)),
    ),
    "aminmax_of_bfloat16": (lambda x: x.bfloat16().aminmax(dim=1), lambda: (randn(2, 3),)),
    "infinity_floor_divided": (lambda x: x // -3, lambda: (tensor([torch.inf, 4.0, -5.0]),)),
    "positions_times_a_fraction": (lambda x: (torch.arange(x.shape[0]) * 1.5, x.neg()), lambda: (randn(3),)),
    "short_positions": (lambda x: (torch.arange(x.shape[0], dtype=torch.int16), x.neg()), lambda: (randn(3),)),
    "softshrink_of_nan": (F.softshrink, lambda: (tensor([torch.nan, 2.0]),)),
    "bucket_of_nan": (lambda x: torch.bucketize(x, tensor([-1.0, 1.0])), lambda: (tensor([torch.nan, 0.5, -2.0]),)),
    "unfold_the_last_dim": (lambda x: x.unfold(-1, 2, 3), lambda: (randn(8),)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(parity, name, backend):
    function, arguments = PROGRAMS[name]
    parity(function, *arguments(), backend=backend)


class Dynamic(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


DYNAMIC = {
    "last_piece_of_a_split": lambda x: x.split(7)[-1],
    "first_half_by_tensor_split": lambda x: x.tensor_split(2)[0],
    "roll_by_its_length": lambda x: x.roll(x.shape[0], 0),
    "sort_after_squeeze": lambda x: (y := x.squeeze(), y.sort(dim=-3).values),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic(parity, name, backend):
    axis = Axis("rows", {"x": 0}, sizes=[10])
    parity(Target(Dynamic(DYNAMIC[name]), (randn(7, 2, 2),), dynamic_axes=[axis]), backend=backend)
