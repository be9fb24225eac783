"""Working in chunks gives the very tolerance and verdict that working on the whole does."""

import pytest
import torch

from torchparity import Target, assert_parity
from torchparity.calls import chunks, state
from torchparity.comparisons.reference import reference, slices
from torchparity.comparisons.reference.spread import Spread


@pytest.fixture
def small_chunks(monkeypatch):
    def apply():
        for name, value in {"LARGE": 64, "CHUNK": 50, "SMALL": 8}.items():
            monkeypatch.setattr(chunks, name, value)

    return apply


def judged(seed):
    generator = torch.Generator().manual_seed(seed)

    def draw():
        return torch.randn(7, 31, generator=generator)

    eager = draw() * torch.where(draw() > 1.5, 1e9 if seed % 2 else 1.0, 1.0)
    eager[:, 3] *= 1e-5
    eager[draw() > 2.2] = [0.0, torch.nan, torch.inf][seed % 3]
    eager = eager.nan_to_num(0, 0, 0).round().long() if seed % 5 == 0 else eager

    def near(jumps):
        return (eager * (1 + 1e-7 * draw()) + (draw() > jumps)).to(eager.dtype)

    spread = Spread(eager, torch.float32)
    spread.add_float64(near(9).double() if eager.is_floating_point() else eager)
    spread.add_noisy(near(9))
    expected = spread.expected()
    if expected.tiers:
        expected = spread.by_slice(expected, slices.scales_of(expected, {1: torch.ones(31).double() / 1e4}, False))
    deviations = [expected.measure(value) for value in (eager, near(9), near(2), eager * 0)]
    return (
        expected.tiers,
        torch.as_tensor(expected.allowed()).tolist(),
        expected.centre.nan_to_num().tolist(),
        deviations,
    )


@pytest.mark.parametrize("seed", range(12))
def test_chunks_change_nothing(seed, small_chunks):
    whole = judged(seed)
    small_chunks()
    assert judged(seed) == whole
    assert whole[-1][0].ratio <= 1 < whole[-1][-1].ratio


def test_answers_in_files_still_find_a_fault_on_the_last_input(small_chunks, monkeypatch):
    class WrongOnLargeValues:
        def prepare(self, request):
            return lambda x: x.tanh() + (x > 50)

    small_chunks()
    monkeypatch.setattr(reference, "_MOST_BYTES", 0)
    inputs = [(torch.randn(40, 5),) for _ in range(4)]
    inputs[-1][0][33, 2] = 99
    with pytest.raises(AssertionError, match=r"input 4.*1 of 200 .* at \[33, 2\]"):
        assert_parity(Target(torch.nn.Tanh(), inputs[0], more_inputs=inputs[1:]), backend=WrongOnLargeValues())


def test_a_large_buffer_is_restored_to_what_it_held_at_each_snapshot(small_chunks):
    small_chunks()
    module = torch.nn.Module()
    module.register_buffer("table", torch.zeros(100))
    for outer in (0.0, 0.0, 1.0):
        module.table.data[-1] = outer  # This does not change the tensor's version.
        with state.restored(module) as start:
            assert not start.changed_buffers(dict(module.named_buffers()))
            module.table[-1] = 5
            with state.restored(module):
                module.table[-1] = 7
            assert start.changed_buffers(dict(module.named_buffers()))["table"][-1] == 5
        assert module.table[-1] == outer
