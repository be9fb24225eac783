import torch
from torch import nn

from torchparity.measure import fake
from torchparity.measure.ledger import Ledger, Use

CPU = torch.device("cpu")


def test_the_ledger_counts_storages_while_they_live():
    weight, ledger = torch.zeros(100), Ledger(CPU)
    ledger.declare([weight, weight[:3]], Use.PARAMETERS)
    with ledger.following():
        first = weight + 1
        view = first.view(10, 10).add_(1)
        del first
        second = torch.cat([view, view])  # 400 + 400 + 800
        del view
        second.sum()
        torch.empty(10**6, device="meta")
    trace = ledger.trace()
    assert trace.peak == 1600
    assert trace.breakdown()[Use.ACTIVATIONS] == 1200
    assert trace.levels()[-1].sum() == 1200


def test_the_ledger_counts_sparse_gradients_and_arithmetic():
    table, convolution, ledger = nn.Embedding(1000, 8, sparse=True), nn.Conv1d(4, 4, 3, groups=2), Ledger(CPU)
    with ledger.following():
        table(torch.tensor([1, 2])).sum().backward()
        convolution(torch.ones(1, 4, 12)).sum().backward()
        torch.ones(2, 3) @ torch.ones(3, 5)
    ledger.declare([table.weight.grad], Use.GRADIENTS)
    assert ledger.trace().levels()[-1][Use.GRADIENTS] == 2 * 8 * 4 + 2 * 8
    assert ledger.trace().flops == 2 * (2 * 40 * 6) + 2 * 2 * 3 * 5


def test_a_fake_twin_keeps_ties_and_leaves_the_original():
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))
    module[1].weight = module[0].weight
    twin = fake.Faker(CPU, torch.bfloat16).module(module)
    assert twin[0].weight is twin[1].weight
    assert (twin[0].weight.dtype, twin[2].num_batches_tracked.dtype) == (torch.bfloat16, torch.int64)
    assert type(module[0].weight) is nn.Parameter and module[0].weight.dtype == torch.float32
