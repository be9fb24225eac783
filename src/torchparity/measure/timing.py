"""Latency samples, taken so that neither the machine's drift nor the other side's threads bias them."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from torchparity.common import collector

WARM_UP_CALLS = 2
_SHORTEST_SAMPLE = 0.02  # seconds; quicker calls are timed several at a time
MOST_CALLS = 1000
_FEWEST_ROUNDS, _MOST_ROUNDS, _SHORTEST_TIMING = 10, 60, 3.0
_QUIET_PERIOD, _QUIET_TRIES = 0.002, 100

Clock = Callable[[], float]


@contextmanager
def undisturbed() -> Iterator[None]:
    """No coverage tracer and no garbage collection."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        with collector.paused():
            yield
    finally:
        sys.settrace(tracer)


class Stopwatch:
    """A clock that can be stopped."""

    def __init__(self, clock: Clock = time.perf_counter) -> None:
        self._clock, self._stopped_at, self._stood = clock, 0.0, 0.0

    def stop(self) -> None:
        self._stopped_at = self._clock()

    def start(self) -> None:
        self._stood += self._clock() - self._stopped_at

    def __call__(self) -> float:
        return self._clock() - self._stood


class Contention:
    """How much other programs have held up this process's threads, from now on."""

    def __init__(self) -> None:
        self._waited, self._ran = _seconds_waited(), time.process_time()

    def share(self) -> float | None:
        """Of the time in which a thread could have run, the part that it waited for a core. Only Linux tells."""
        if not (now := _seconds_waited()):
            return None
        waited = sum(total - self._waited.get(thread, 0.0) for thread, total in now.items())
        return round(waited / max(waited + time.process_time() - self._ran, 1e-9), 3)


def _seconds_waited() -> dict[str, float]:
    waited = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has just ended.
            waited[path.parent.name] = int(path.read_text().split()[1]) / 1e9
    return waited


def settle() -> None:
    """Wait until this process's thread pools have stopped spinning."""
    for _ in range(_QUIET_TRIES):
        before = time.process_time()
        time.sleep(_QUIET_PERIOD)
        if time.process_time() - before < _QUIET_PERIOD / 4:
            return


def seconds(call: Callable[[], object], calls: int = 1, clock: Clock = time.perf_counter) -> float:
    """The mean time of one call. ``call`` must wait for its device."""
    start = clock()
    for _ in range(calls):
        call()
    return (clock() - start) / calls


def _calls_in_a_sample(seconds_a_call: float) -> int:
    return min(MOST_CALLS, int(_SHORTEST_SAMPLE / max(seconds_a_call, 1e-9)) + 1)


def until(step: Callable[[], object], repeat: int, deadline: float, clock: Clock) -> list[float]:
    """Up to ``repeat`` samples: one in any case, and no further one that would end after the deadline."""
    samples: list[float] = []
    with undisturbed():
        first = seconds(step, 1, clock)
        calls = _calls_in_a_sample(first)
        samples += [first] if calls == 1 else []
        while len(samples) < repeat and clock() + (samples or [first])[-1] * calls <= deadline:
            samples.append(seconds(step, calls, clock))
    return [1000 * seconds for seconds in samples or [first]]


def interleave(
    sides: Sequence[Callable[[], object]],
    repeat: int | None,
    clock: Clock = time.perf_counter,
    settings: Sequence[Callable[[], AbstractContextManager[object]]] = (),
    after_round: Callable[[], None] | None = None,
    stopwatch: Clock | None = None,
    most_calls: int = MOST_CALLS,
) -> list[list[float]]:
    """``repeat`` samples of each side, in milliseconds. The sides take turns at going first.

    Without ``repeat``, a quick model gets further rounds: a shared machine changes pace from second to second.
    Time in ``after_round`` does not count. With a ``stopwatch``, the samples are read from that.
    """
    samples: list[list[float]] = [[] for _ in sides]
    settings, calls = settings or [nullcontext] * len(sides), []  # in force around each side's samples
    with undisturbed():
        for side, setting in zip(sides, settings, strict=True):
            with setting():
                fastest = min(seconds(side, 1, clock) for _ in range(WARM_UP_CALLS))
            calls.append(min(most_calls, _calls_in_a_sample(fastest)))
        start = clock()
        for turn in range(repeat or _MOST_ROUNDS):
            if not repeat and turn >= _FEWEST_ROUNDS and clock() - start >= _SHORTEST_TIMING:
                break
            for index in sorted(range(len(sides)), reverse=turn % 2 == 1):
                with settings[index]():
                    settle()
                    if calls[index] > 1:  # Waking threads and refilling caches would weigh on a short call.
                        sides[index]()
                    samples[index].append(1000 * seconds(sides[index], calls[index], stopwatch or clock))
            if after_round:
                settle()
                start += seconds(after_round, 1, clock)
    return samples
