"""What a check does to Triton kernels on a GPU, as far as the interpreter can show it. The rest is in tests/gpu."""

from contextlib import ExitStack

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from torchparity.backends.candidate import autotuner, kernel_memory
from torchparity.backends.candidate.tuning import Tuning
from torchparity.backends.protocol import OutOfBounds


@InterpretedFunction
def copy(x, out, reads, writes, shift, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out + index + shift, tl.load(x + index, mask=index < reads, other=0.0), mask=index < writes)


def launch(x, out, reads, writes, shift=0):
    kernel_memory.within_margins(
        "copy", copy[(1,)], (x,), {"out": out, "reads": reads, "writes": writes, "shift": shift, "BLOCK": 8}
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_margins_show_a_kernel_that_leaves_its_tensors(dtype):
    x, out = torch.arange(5, dtype=dtype), torch.zeros(8, dtype=dtype)
    launch(x, out, 8, 8)
    assert torch.equal(out[:5], x) and out[5:].isnan().all()
    for reads, writes, shift in ((5, 6, 0), (8, 8, 0), (5, 5, -1)):
        with pytest.raises(OutOfBounds, match="copy writes outside"):
            launch(x, torch.zeros_like(x), reads, writes, shift)


def test_views_of_one_tensor_stay_so_within_margins():
    both = torch.arange(9.0)
    launch(both[1:4], both[5:], 3, 3)
    assert both.tolist() == [0, 1, 2, 3, 4, 1, 2, 3, 8]


def test_on_a_gpu_the_autotuner_chooses_first_and_then_each_config_has_its_turn():
    times = iter([[3], [1], [2]])
    configs = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in ((2, 4), (4, 4), (4, 8))]
    tuned = triton.autotune(configs, key=[], do_bench=lambda call, quantiles: next(times))(copy)
    tuning, used = Tuning(is_on_gpu=True), []
    with ExitStack() as stack:
        autotuner.take_turns(stack, tuning)
        for turn in (0, 1, 2, 3, 0):
            tuning.choose(turn)
            tuned[(1,)](torch.ones(4), torch.zeros(4), 4, 4, 0)
            used.append(configs.index(tuned.best_config))
    assert used == [1, 0, 1, 2, 1]
    assert [name.split(", num_stages")[0] for name in tuning.later_turns()] == [
        f"with BLOCK={each.kwargs['BLOCK']}, num_warps={each.num_warps}" for each in configs
    ]
