import sys

import pytest
import torch

from torchparity.measure import memory
from torchparity.runner import machine
from torchparity.workflows.sweep import budget


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_memory_freed_within_a_call_still_counts():
    growth = memory.peak_growth(lambda: torch.ones(2**25).sum(), torch.device("cpu"))
    assert growth == pytest.approx(2**27, rel=0.1)


def test_a_gpu_that_cannot_tell_its_free_memory_has_no_peak(monkeypatch):
    def as_an_integrated_gpu(device):
        raise RuntimeError("The device (Intel(R) Arc(TM) Graphics) doesn't support querying the available free memory.")

    monkeypatch.setattr(torch.xpu, "mem_get_info", as_an_integrated_gpu)
    assert memory.peak_growth(lambda: None, torch.device("xpu")) is None
    monkeypatch.setattr(machine, "free_memory", lambda: 123)
    assert budget.free_memory(torch.device("xpu")) == budget.free_memory(torch.device("cpu")) == 123
