import random
import sys
from pathlib import Path

import pytest
import torch

from torchparity.errors import UsageError
from torchparity.measure import devices, memory, statistics, timing
from torchparity.runner import logs, machine


def test_sides_are_warmed_up_and_take_turns():
    now, calls = [0.0], []

    def side(name, seconds):
        def call():
            now[0] += seconds * (1 if name in calls else 50)  # a slow first call
            calls.append(name)
            assert sys.gettrace() is None

        return call

    slow, fast = timing.interleave([side("slow", 0.3), side("fast", 0.1)], 4, clock=lambda: now[0])
    assert (slow, fast) == (pytest.approx([300] * 4), pytest.approx([100] * 4))
    assert calls[-8:] == ["slow", "fast", "fast", "slow"] * 2


@pytest.mark.parametrize(("seconds", "rounds"), [(1, 10), (0.125, 24), (0.03125, 60)])
def test_by_default_a_quick_model_gets_more_rounds(seconds, rounds):
    now = [0.0]

    def call():
        now[0] += seconds

    assert len(timing.interleave([call], None, clock=lambda: now[0])[0]) == rounds


def test_contention_is_the_share_of_time_spent_waiting_for_a_core(monkeypatch):
    assert bool(timing._seconds_waited()) == Path("/proc/self/schedstat").exists()
    waited, ran = iter([{"1": 5.0}, {"1": 7.0, "started since": 1.0}]), iter([10.0, 11.0])
    monkeypatch.setattr(timing, "_seconds_waited", lambda: next(waited))
    monkeypatch.setattr(timing.time, "process_time", lambda: next(ran))
    assert timing.Contention().share() == 0.75


def test_the_interval_covers_the_true_speedup_19_times_in_20():
    draw = random.Random(0).lognormvariate
    intervals = [
        statistics.speedup(*([ms * draw(0, 0.1) for _ in range(5)] for ms in (20, 10)))[1] for _ in range(1000)
    ]
    assert 930 < sum(low < 2 < high for low, high in intervals) < 970
    assert statistics.speedup([2], [1]) == (2, None)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_memory_freed_within_a_call_still_counts():
    growth = memory.peak_growth(lambda: torch.ones(2**25).sum(), torch.device("cpu"))
    assert growth == pytest.approx(2**27, rel=0.1)


@pytest.mark.parametrize(
    ("name", "words"), [("cdua", "Did you mean 'cuda'"), ("cuda:99", "not available"), ("xpu:99", "not available")]
)
def test_an_absent_device_is_refused(name, words):
    with pytest.raises(UsageError, match=words):
        devices.check(name)


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_cgroups", lambda controller: [tmp_path])
    limits = {
        "cpu.max": "50000 100000",
        "memory.max": "9000",
        "memory.current": "5000",
        "memory.stat": "inactive_file 100",
    }
    for name, text in limits.items():
        (tmp_path / name).write_text(text + "\n")
    assert (machine.cores(), machine.free_memory()) == (1, 4100)


def test_a_log_keeps_its_start_and_end(tmp_path):
    log = logs.CaseLog(tmp_path / "log")
    for chunk in (b"start", *[b"x" * 2**16] * 40, b"end"):
        log.write(chunk)
    log.close("verdict")
    text = (tmp_path / "log").read_text()
    assert text.startswith("start") and text.endswith("endverdict\n") and "left out" in text
    assert len(text) < 2**20
