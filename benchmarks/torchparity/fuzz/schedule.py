"""Which pairs of operators a program is built around.

Each list of pairs is walked in an order that the seed fixes, so that no pair comes again before all have had a turn.
A program's pairs depend on its number alone, and not on what ran before it, in which worker or in which shard.
"""

import functools
import random
from collections.abc import Sequence

from torchparity.fuzz.operators import COMMON, KINDS, OPERATORS


@functools.cache
def _order(seed: int, count: int) -> list[int]:
    return random.Random(f"{seed} {count}").sample(range(count), count)


def _pair(items: Sequence[str], seed: int, position: int) -> tuple[str, str]:
    order = _order(seed, len(items) ** 2)
    first, second = divmod(order[position % len(order)], len(items))
    return items[first], items[second]


def pairs(seed: int, number: int, rng: random.Random) -> list[tuple[str, str]]:
    """Two pairs of common operators, and by turns a pair of kinds or a pair from the whole table."""
    if number % 2:
        rare = _pair(list(OPERATORS), seed, number // 2)
    else:
        first, second = _pair(list(KINDS), seed, number // 2)
        rare = rng.choice(KINDS[first]), rng.choice(KINDS[second])
    return rng.sample([rare, _pair(COMMON, seed, 2 * number), _pair(COMMON, seed, 2 * number + 1)], 3)
