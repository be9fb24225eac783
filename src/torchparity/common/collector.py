"""Holding Python's garbage collector off."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused(*, to_the_end: bool = False) -> Iterator[None]:
    """``to_the_end`` is for the last work of a process: what it made is then never looked at."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if to_the_end:
            gc.freeze()
        if collecting:
            gc.enable()


def never_free(*values: object) -> None:
    """Within ``paused(to_the_end=True)``: freeing a large run piece by piece would take a second."""
    cycle: list[object] = [values]
    cycle.append(cycle)
