"""The ledger, the line through two traces, and the budgets."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from torchparity.experiments.sweep import budget
from torchparity.measure import fake, prediction, timing
from torchparity.measure.ledger import Ledger, Trace, Use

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


storages = st.lists(st.tuples(st.integers(1, 10**6), st.booleans(), st.integers(0, 5)), min_size=1, max_size=12)


def made_up(rows, batch, power=1):
    """Each row is a storage: its size, whether it grows, and for how many further births it lives."""
    times = [((number, 0), number) for number in range(len(rows))]
    times += [((number + life, 1), ~number) for number, (_, _, life) in enumerate(rows)]
    sizes = [size * (batch**power if grows else 1) for size, grows, _ in rows]
    uses = [Use.ACTIVATIONS if grows else Use.GRADIENTS for _, grows, _ in rows]
    return Trace(np.array(sizes, dtype=float), np.array(uses), np.array([event for _, event in sorted(times)]))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(storages, st.integers(1, 10**5), st.integers(1, 10**9))
def test_a_line_gives_what_a_trace_would(rows, batch, limit):
    line = prediction.fit(2, made_up(rows, 2), 7, made_up(rows, 7))
    assert line.at(batch).breakdown() == made_up(rows, batch).breakdown()
    assert prediction.rough(2, made_up(rows, 2)).at(batch).peak >= line.at(batch).peak
    largest = line.largest_batch(limit, 1000)
    assert largest == 0 or made_up(rows, largest).peak <= limit
    assert largest == 1000 or made_up(rows, largest + 1).peak > limit


def test_there_is_no_line_through_what_is_not_linear():
    rows = [(8, True, 1), (8, False, 0)]
    assert prediction.fit(2, made_up(rows, 2, power=2), 8, made_up(rows, 8, power=2)) is None
    assert prediction.fit(2, made_up(rows, 2), 8, made_up(rows[:1], 8)) is None


def test_a_point_needs_room_beyond_its_tensors():
    trace = made_up([(2**30, True, 0)], 1)
    assert budget.beyond_free_memory(trace, 4 * 2**30, checked=False) is None
    assert "workspaces" in budget.beyond_free_memory(trace, 2 * 2**30, checked=False)
    assert "check of the back end" in budget.beyond_free_memory(trace, 4 * 2**30, checked=True)


@pytest.mark.parametrize(
    ("seconds", "batch", "pilots", "runs_"),
    [
        (lambda size: 1.0, 2, [], True),
        (lambda size: 0.01 * size, 64, [2, 8], True),
        (lambda size: 0.1 * size, 8192, [2, 8], False),
        (lambda size: 2 + 0.001 * size, 1024, [2, 8, 32, 128], True),  # Scaling the first pilot would refuse it.
        (lambda size: 20.0, 1024, [2], False),
        (lambda size: None, 64, [2, 8], True),
    ],
)
def test_pilots_tell_how_long_a_step_takes(seconds, batch, pilots, runs_):
    asked = []
    refusal = budget.Pace(30).beyond_pilots(batch, lambda size: asked.append(size) or seconds(size))
    assert (asked, refusal is None) == (pilots, runs_)


def test_sampling_stops_at_the_deadline():
    def sampled(seconds, repeat, deadline):
        calls = itertools.count()
        now = [0.0]

        def step():
            now[0] = seconds * (next(calls) + 1)

        return timing.until(step, repeat, deadline, lambda: now[0]), now[0]

    assert sampled(1.0, 10, 3.5) == ([1000.0] * 3, 3.0)
    assert sampled(1.0, 2, 100) == ([1000.0] * 2, 2.0)
    assert sampled(5.0, 10, 1) == ([5000.0], 5.0)
    samples, spent = sampled(0.001, 3, 100)
    assert samples == pytest.approx([1.0] * 3) and spent > 0.06
