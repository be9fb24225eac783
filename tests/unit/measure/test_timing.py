import itertools
import sys
from pathlib import Path

import pytest

from torchparity.measure import timing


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
