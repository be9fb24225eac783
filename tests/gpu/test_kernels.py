"""Triton kernels on a real GPU. Each wrong one must fail, and its right twin pass."""

import pytest
import torch
import triton
import triton.language as tl
from torch import nn, randn


@triton.jit
def double(x, out, count, MASKS_LOAD: tl.constexpr, MASKS_STORE: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 4)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + index, mask=(index < count) | (not MASKS_LOAD))
    tl.store(out + index, 2 * values, mask=(index < count) | (not MASKS_STORE))


@pytest.mark.parametrize("masks", [True, False])
def test_a_store_without_a_mask_fails(check, masks):
    def launch(x):
        double[(triton.cdiv(len(x), 16),)](x.contiguous(), out := x.new_empty(len(x)), len(x), masks, masks, 16)
        return out

    outcome = check(lambda x: 2 * x, randn(32), backend=launch)
    assert outcome.status == ("pass" if masks else "fail_to_run"), outcome.detail
    assert masks or "double writes outside its tensors" in outcome.detail


@pytest.mark.parametrize("masks", [True, False])
def test_a_sum_that_reads_past_the_end_fails(check, masks):
    @triton.jit
    def total(x, out, count, MASKS: tl.constexpr):
        index = tl.arange(0, 64)
        values = tl.load(x + index, mask=(index < count) | (not MASKS), other=0.0)
        tl.store(out, tl.sum(values * (index < count)))

    def launch(x):
        total[(1,)](x.contiguous(), out := x.new_empty(()), len(x), masks)
        return out

    outcome = check(torch.sum, randn(20), backend=launch)
    assert outcome.status == ("pass" if masks else "fail_accuracy"), outcome.detail


@pytest.mark.parametrize("blocks", [(4, 16, 32), (16, 8)])
def test_every_config_is_checked_whichever_is_the_fastest(check, blocks):
    """The grid is right only for blocks of 16 and more."""
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=[])(double)

    def launch(x):
        tuned[(triton.cdiv(len(x), 16),)](x.contiguous(), out := x.new_empty(len(x)), len(x), True, True)
        return out

    outcome = check(lambda x: 2 * x, randn(8), backend=launch)
    assert outcome.status == ("fail_accuracy" if 8 in blocks else "pass"), outcome.detail
    assert 8 in blocks or any("also right with BLOCK=32" in note for note in outcome.accuracy.notes)


@pytest.mark.parametrize("resets", [True, False])
def test_a_sum_that_the_autotuner_adds_up_many_times_fails(check, resets):
    configs = [triton.Config({"BLOCK": block}) for block in (64, 128)]

    @triton.autotune(configs, key=["count"], reset_to_zero=["out"] if resets else None)
    @triton.jit
    def total(x, out, count, BLOCK: tl.constexpr):
        index = tl.arange(0, BLOCK)
        tl.atomic_add(out, tl.sum(tl.load(x + index, mask=index < count, other=0.0)))

    def launch(x):
        total[(1,)](x.contiguous(), out := x.new_zeros(()), len(x))
        return out

    outcome = check(torch.sum, randn(20), backend=launch)
    assert outcome.status == ("pass" if resets else "fail_accuracy"), outcome.detail


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_product_in_tf32_is_no_float32(check, precision):
    @triton.jit
    def product(a, b, out, PRECISION: tl.constexpr):
        index = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        tl.store(out + index, tl.dot(tl.load(a + index), tl.load(b + index), input_precision=PRECISION))

    def launch(a, b):
        assert a.shape == b.shape == (32, 32)
        product[(1,)](a.contiguous(), b.contiguous(), out := a.new_empty(32, 32), precision)
        return out

    outcome = check(torch.mm, randn(32, 32), randn(32, 32), backend=launch)
    assert outcome.status == ("pass" if precision == "ieee" else "fail_accuracy"), outcome.detail


def test_a_kernel_trains_in_half_precision(check):
    def launch(x):
        x = x.contiguous()
        double[(triton.cdiv(x.numel(), 16),)](x, out := torch.empty_like(x), x.numel(), True, True, 16)
        return out

    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: launch(x))

    class Net(nn.Linear):
        twice = staticmethod(lambda x: 2 * x)

        def forward(self, x):
            return self.twice(super().forward(x))

    def with_kernel(model):
        model.twice = Double.apply
        return model

    outcome = check(Net(8, 6), randn(4, 8), backend=with_kernel, training=True, dtype="float16")
    assert outcome.status == "pass", outcome.detail


STRAY = """
    import torch, triton, triton.language as tl

    def build():
        return torch.nn.ReLU(), (torch.randn(16),)

    @triton.jit
    def write(out, place):
        tl.store(out + place, 1.0)

    def stray(x):
        if len(x) != 16:
            write[(1,)](torch.empty_like(x), 2**40)
        return x.relu()

    def sound(x):
        return x.clamp(min=0)
"""


def test_an_illegal_address_is_a_crash_of_that_candidate_alone(cli):
    cli.write("kernels.py", STRAY)
    flags = ["--candidate", "kernels.py:stray", "--candidate", "kernels.py:sound", "--device", "cuda"]
    cli("check", "kernels.py:build", *flags, "--out", "out", code=1)
    stray, sound = cli.results("out")
    assert (stray["status"], sound["status"]) == ("crash", "pass")
    assert "illegal memory access" in stray["detail"] and "of shape" in stray["detail"]
