import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

from torchparity import Target
from torchparity.comparisons.reference import large_operands
from torchparity.comparisons.reference.exact import InFloat64
from torchparity.measure import memory
from torchparity.measure.ledger import Ledger

CPU = torch.device("cpu")
IDS, OFFSETS = torch.tensor([39, 3, 3, 17, 0, 18, 17]), torch.tensor([0, 3, 3])
CALLS = {
    "by columns": (torch.mm, (3, 7), (7, 50)),
    "by rows": (torch.mm, (50, 7), (7, 3)),
    "a linear layer": (F.linear, (2, 3, 7), (50, 7), (50,)),
    "a computed factor": (lambda x, w: x @ (w / 3).T, (3, 7), (50, 7)),
    "scaled terms": (lambda c, a, b: torch.addmm(c, a, b, beta=0.3, alpha=3), (50, 1), (50, 7), (7, 3)),
    "an expanded factor": (lambda c, x, w: torch.baddbmm(c, x, w.expand(2, 7, 50)), (), (2, 3, 7), (7, 50)),
    "a batch": (torch.bmm, (2, 50, 7), (2, 7, 3)),
    "bags": (lambda w: F.embedding_bag(IDS, w / 3, OFFSETS, padding_idx=17), (40, 8)),
    "weighted bags": (lambda w, s: F.embedding_bag(IDS, w, OFFSETS, mode="sum", per_sample_weights=s), (40, 8), (7,)),
    "the largest of each bag": (lambda w: F.embedding_bag(IDS.int(), w, OFFSETS.int(), mode="max"), (40, 8)),
}


@pytest.mark.parametrize("name", CALLS)
def test_parts_give_the_whole_result_in_float64(name, monkeypatch):
    monkeypatch.setattr(large_operands, "BLOCK", 64)
    function, *shapes = CALLS[name]
    operands, monitor = [randn(shape).bfloat16() for shape in shapes], InFloat64([], CPU)
    with monitor.watching():
        result = function(*operands)
    assert not monitor.lacking
    expected = function(*(each.double() for each in operands))
    torch.testing.assert_close(monitor.widened(result), expected, rtol=1e-13, atol=1e-13)


def in_buffers():
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
    for layer in layers:
        weight = layer._parameters.pop("weight")
        layer.register_buffer("weight", 1.7 * weight.detach())
    return layers, lambda: randn(1, 1024)


MODELS = {
    "one matrix in bfloat16": lambda: (nn.Linear(8192, 8192, dtype=torch.bfloat16), lambda: randn(1, 8192).bfloat16()),
    "one table": lambda: (nn.EmbeddingBag(2**19, 64), lambda: torch.randint(2**19, (2, 4))),
    "weights in buffers": in_buffers,
}


class InMemory(Ledger):
    """It counts tensors, since the size of the process also depends on the machine and on the earlier tests."""

    def _note(self, tensor):
        is_in_file = tensor.layout == torch.strided and tensor.untyped_storage().filename
        return [] if is_in_file else super()._note(tensor)


@pytest.mark.parametrize("name", MODELS)
def test_a_check_adds_less_than_half_of_the_weights(name, check):
    module, draw = MODELS[name]()
    target, ledger = Target(module, (draw(),), more_inputs=[(draw(),)], probes=False), InMemory(CPU)
    weights = memory.tensor_bytes(module.state_dict().values())
    with ledger:
        outcome = check(target)
    assert outcome.status == "pass" and outcome.accuracy.reference == "float64"
    assert weights < ledger.trace().peak < 1.5 * weights
