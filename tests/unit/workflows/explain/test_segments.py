from hypothesis import given, settings
from hypothesis import strategies as st

from torchparity.workflows.explain import segments


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 300), st.data())
def test_shrinking_finds_the_steps_that_a_fault_needs_in_few_trials(count, data):
    first = data.draw(st.integers(0, count - 1))
    needed = {first, *data.draw(st.sets(st.integers(first, min(first + 5, count - 1))))}
    trials = []

    def fails(chosen):
        trials.append(chosen)
        return needed <= set(chosen)

    assert segments.shrink(count, fails) == sorted(needed)
    assert len(trials) <= 4 * count.bit_length() + 4
