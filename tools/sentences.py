"""Seeded English sentences of varied length, like short reviews, for the benchmarks on real data."""

import random

_SUBJECTS = "the film|this book|the new album|our dinner|the hotel room|her latest play"
_VERBS = "was|seemed|turned out to be|felt|remains|is hardly|is really|was never"
_WORDS = "wonderful|dull|charming|a mess|clever|far too long|moving|forgettable|fresh|predictable"
_ENDINGS = (
    "|| although the ending drags| from the first minute to the last|, and I would gladly go again"
    "| despite a thin plot|, but nobody in the room seemed to care| for anyone who grew up in the nineties"
)


def sentences(count: int, seed: int = 0) -> list[str]:
    draw = random.Random(seed)

    def clause() -> str:
        subject, verb, word, ending = (draw.choice(each.split("|")) for each in (_SUBJECTS, _VERBS, _WORDS, _ENDINGS))
        return f"{subject} {verb} {word}{ending}"

    return [
        draw.choice([". ", ", while ", "; "]).join(clause() for _ in range(draw.randint(1, 3))) + "."
        for _ in range(count)
    ]
