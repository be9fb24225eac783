"""Which operators a program is built around.

Pairs come in an order that the seed fixes, so that no pair comes again before all have had a turn. A program's pairs
depend on its number alone, and not on what ran before it, in which worker or in which shard.
"""

import functools
import random
from collections.abc import Sequence

from torchparity.workflows.fuzz.programs.operators import COMMON, KINDS, OPERATORS, USUAL

PAIRS_IN_A_CHAIN = 4


@functools.cache
def _tour(seed: int, count: int) -> list[int]:
    """A closed walk in which each item is followed once by each, itself included (Hierholzer's method)."""
    rng = random.Random(f"{seed} {count}")
    unused = [rng.sample(range(count), count) for _ in range(count)]
    path, tour = [rng.randrange(count)], []
    while path:
        if unused[path[-1]]:
            path.append(unused[path[-1]].pop())
        else:
            tour.append(path.pop())
    return tour[:-1]


def _stretch(items: Sequence[str], seed: int, position: int, pairs: int) -> list[str]:
    tour = _tour(seed, len(items))
    return [items[tour[(position * pairs + offset) % len(tour)]] for offset in range(pairs + 1)]


def chains(seed: int, number: int, rng: random.Random) -> list[list[str]]:
    """A chain of common operators, and by turns a pair of kinds or two pairs from the whole table."""
    if number % 2:
        rare = _stretch(list(OPERATORS), seed, number // 2, 2)
    else:
        rare = [rng.choice(KINDS[kind]) for kind in _stretch(list(KINDS), seed, number // 2, 1)]
    # Once the common operators have had all their pairs, three chains in four are of a longer list.
    later = number - len(COMMON) ** 2 // PAIRS_IN_A_CHAIN
    if later < 0:
        usual = _stretch(COMMON, seed, number, PAIRS_IN_A_CHAIN)
    elif later % 4 == 0:
        usual = _stretch(COMMON, seed, later // 4, PAIRS_IN_A_CHAIN)
    else:
        usual = _stretch(USUAL, seed, later - later // 4 - 1, PAIRS_IN_A_CHAIN)
    return rng.sample([rare, usual], 2)
