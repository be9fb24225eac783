"""The line through two traces."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from torchparity.measure import prediction
from torchparity.measure.ledger import Trace, Use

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
