import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchparity.workflows.explain.scripts import spelling

plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


nested = st.recursive(
    plain, lambda s: st.lists(s) | st.lists(s).map(tuple) | st.dictionaries(st.text(), s), max_leaves=6
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(nested | st.sampled_from([torch.int8, torch.channels_last, torch.device("cpu"), slice(1, None), ...]))
def test_a_literal_reads_back_as_its_value(value):
    assert eval(spelling.literal(value, pytest.fail)) == value
