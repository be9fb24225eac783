"""Two runs that take turns never time at once, pair the cases that both have, and never wait for one that has gone."""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from torchparity.results.record import Case
from torchparity.runner import partner
from torchparity.runner.partner import Partner


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # The path of a socket must be short.
        yield Path(name)


@pytest.mark.parametrize("seed", range(8))
def test_any_two_lists_of_cases(seed, folder):
    generator, log = random.Random(seed), []
    plans = [{model: generator.randint(2, 4) for model in sorted(generator.sample("abcdef", 4))} for _ in "ab"]

    def run(side):
        paired = set()
        with closing(Partner.find(folder)) as other:
            for model, rounds in plans[side].items():
                paired |= {model} if other.begin(Case(experiment="check", model=model, backend="b")) else set()
                for _ in range(rounds):
                    log.append((side, model))
                    time.sleep(0.001)
                    log.append((side, model))
                    other.give_way()
                other.end()
        return other.name, paired

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, (0, 1), timeout=60)
    assert first == second and first[1] == plans[0].keys() & plans[1].keys()
    assert log[::2] == log[1::2]
    for model in first[1]:
        sides = [side for side, name in log[::2] if name == model]
        assert sides[:4] in ([0, 1, 0, 1], [1, 0, 1, 0]) and len(sides) == plans[0][model] + plans[1][model]


def test_a_run_that_is_left_alone_goes_on(folder, monkeypatch):
    monkeypatch.setattr(partner, "PATIENCE", 0.01)
    assert Partner.find(folder) is None
    assert Partner.find(folder) is None  # The first one's socket is still there.
