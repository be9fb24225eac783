"""Seeded English sentences of varied length, like short reviews, for the benchmarks on real data."""

import random

_SUBJECTS = "the film|this book|the new album|our dinner|the hotel room|her latest play|the second season|the service"
_VERBS = "was|seemed|turned out to be|felt|remains|is really"
_OPINIONS = ("wonderful|charming|clever|moving|fresh|a delight", "dull|a mess|far too long|forgettable|clumsy|awful")
_ENDINGS = "|| from the first minute to the last|, as everyone in the room could tell| for anyone who knows the genre"


def sentences(count: int, seed: int = 0) -> list[str]:
    """Each holds one opinion, as most reviews do."""
    draw = random.Random(seed)

    def clause(opinions: str) -> str:
        subject, verb, word, ending = (draw.choice(each.split("|")) for each in (_SUBJECTS, _VERBS, opinions, _ENDINGS))
        return f"{subject} {verb} {word}{ending}"

    return [", and ".join(clause(_OPINIONS[n % 2]) for _ in range(draw.randint(1, 3))) + "." for n in range(count)]
