"""Holding Python's garbage collector off."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

YOUNG_OBJECTS = 50_000  # At Python's usual 700, collecting takes a tenth of a small export.


@contextmanager
def seldom() -> Iterator[None]:
    """Garbage stays for longer, so this is not for work on large tensors."""
    before = gc.get_threshold()
    gc.set_threshold(max(YOUNG_OBJECTS, before[0]))
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def paused() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
