import numpy as np
import pytest

from torchparity.measure.ledger import Trace, Use
from torchparity.workflows.sweep import budget


def made_up(rows, batch, power=1):
    """Each row is a storage: its size, whether it grows, and for how many further births it lives."""
    times = [((number, 0), number) for number in range(len(rows))]
    times += [((number + life, 1), ~number) for number, (_, _, life) in enumerate(rows)]
    sizes = [size * (batch**power if grows else 1) for size, grows, _ in rows]
    uses = [Use.ACTIVATIONS if grows else Use.GRADIENTS for _, grows, _ in rows]
    return Trace(np.array(sizes, dtype=float), np.array(uses), np.array([event for _, event in sorted(times)]))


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
