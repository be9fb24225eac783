"""A check on a GPU tries what one on the CPU does, and survives the inputs that the model refuses."""

import pytest
import torch
from torch import nn, rand, randn
from torch.nn import functional

from torchparity import Target, assert_parity
from torchparity.backends import registry


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(10, 4), nn.Embedding(6, 4)

    def forward(self, ids):
        return self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))


LABELS = torch.tensor([0, 4, 2, 4])
ASSERTING = {
    "embedding": lambda: (Positions(), torch.tensor([[0, 9, 3, 4, 5, 1], [2, 2, 9, 0, 7, 8]])),
    "embedding_bag": lambda: (nn.EmbeddingBag(5, 3), LABELS, torch.tensor([0, 2])),
    "cross_entropy": lambda: (functional.cross_entropy, randn(4, 5), LABELS),
    "binary_cross_entropy": lambda: (functional.binary_cross_entropy, rand(6), rand(6)),
    "index from a float": lambda: (lambda table, x: table[(x * 5).long()], randn(5), rand(7)),
    "gather": lambda: (lambda x, index: x.gather(1, index[:, None]), randn(4, 5), LABELS),
    "index_add": lambda: (lambda x, index: x.new_zeros(5, 3).index_add(0, index, x), randn(4, 3), LABELS),
    "one_hot": lambda: (lambda index: functional.one_hot(index, 5), LABELS),
    "repeat_interleave": lambda: (lambda x, counts: x.repeat_interleave(counts), randn(4), LABELS),
}


@pytest.mark.parametrize("name", ASSERTING)
def test_an_input_that_a_kernel_would_assert_on_is_dropped(check, name):
    model, *args = ASSERTING[name]()
    same = (lambda twin: twin) if isinstance(model, nn.Module) else (lambda: model)
    on_cpu, on_gpu = (check(model, *args, backend=same, search="extreme", device=each) for each in ("cpu", "cuda"))
    assert on_gpu.status == "pass", on_gpu.detail
    assert on_gpu.accuracy.inputs == on_cpu.accuracy.inputs


def test_a_model_on_the_gpu_runs_on_another_provider(check):
    backend = registry.create("torchscript-onnx").on_provider("cpu")
    outcome = check(nn.Linear(4, 3), randn(2, 4), backend=backend)
    assert outcome.status == "pass", outcome.detail


def test_tf32_is_off_in_a_check_and_on_again_after_it():
    model, image = nn.Conv2d(64, 64, 3).cuda(), randn(4, 64, 16, 16, device="cuda")

    def in_tf32(x):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            return model(x)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert_parity(Target(model, (image,)), candidate=lambda twin: twin)
        with pytest.raises(AssertionError, match="fail_accuracy"):
            assert_parity(Target(model, (image,)), candidate=in_tf32)
        assert torch.backends.cudnn.allow_tf32


def test_atomic_sums_that_differ_from_run_to_run_pass(check):
    def pooled(x, index):
        return x.new_zeros(4, 8).index_add(0, index, x)

    outcome = check(pooled, randn(20000, 8), torch.randint(4, (20000,)), backend="inductor", training=False)
    assert outcome.status == "pass", outcome.detail
