import sys

import pytest
import torch

from torchparity.measure import memory


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_memory_freed_within_a_call_still_counts():
    growth = memory.peak_growth(lambda: torch.ones(2**25).sum(), torch.device("cpu"))
    assert growth == pytest.approx(2**27, rel=0.1)
