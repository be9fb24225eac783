"""A bounded, varied sample of the calls that have one structure. The same calls always give the same sample."""

import hashlib
import itertools
import statistics
from collections import Counter
from collections.abc import Hashable

from torchparity.models.recording.call import Call

MOST_CALLS, _FEWEST_CALLS = 16, 4
_MOST_BYTES = 2**29  # Fewer calls are kept where they are large.
_OUTLIER = 4  # A call whose values are so many times larger or smaller than usual is not typical.


class Sample:
    def __init__(self, first: Call) -> None:
        self.structure, self.first_number = first.structure, first.number
        self.count = 0
        self._shapes = Counter[tuple[int, ...]]()
        self._records: dict[Hashable, tuple[float, Call]] = {}  # the call that went furthest in each respect
        # Those with the lowest hashes are a fair draw from the different ones, however often each is repeated.
        self._by_shapes: dict[bytes, Call] = {}
        self._by_values: dict[bytes, Call] = {}

    def add(self, call: Call) -> None:
        self.count += 1
        self._shapes[call.shapes] += 1
        scores: dict[Hashable, float] = {}
        for sign in (1, -1):
            scores |= {("size", where, sign): sign * size for where, size in call.sizes.items()}
        scores["usual"] = self._shapes[call.shapes]
        for sign in (1, -1):
            scores |= {("number", path, sign): sign * number for path, number in call.numbers.items()}
        scores |= {"first": -call.number, "last": call.number}
        scores |= {("peak", where): peak for where, peak in call.peaks.items()}
        for respect, score in scores.items():
            if respect not in self._records or score > self._records[respect][0]:
                self._records[respect] = (score, call)
        self._by_shapes.setdefault(hashlib.sha256(repr(call.shapes).encode()).digest(), call)
        self._by_values.setdefault(call.digest, call)
        for drawn in (self._by_shapes, self._by_values):
            while len(drawn) > _room(call):
                del drawn[max(drawn)]

    @property
    def holds_calls(self) -> bool:
        return bool(self._records)

    def forget(self) -> None:
        """Free the copies. Only the counts go on."""
        for held in (self._records, self._by_shapes, self._by_values):
            held.clear()

    def held(self) -> list[Call]:
        """The different calls, the most telling first: those at the ends of each range, then the drawn ones."""
        drawn = itertools.zip_longest(self._by_shapes.values(), self._by_values.values())
        calls = [call for _, call in self._records.values()] + [call for pair in drawn for call in pair if call]
        distinct: dict[Hashable, Call] = {}
        for call in calls:
            distinct.setdefault((call.digest, *call.peaks.items()), call)
        return list(distinct.values())

    def chosen(self) -> list[Call]:
        """A typical call, then the others in the order in which they were made."""
        held = self.held()
        middle = statistics.median(call.nbytes for call in held)
        middle_number = statistics.median(call.number for call in held)
        varied = [where for where in held[0].sizes if len({call.sizes[where] for call in held}) > 1]
        usual = {name: statistics.median(call.magnitude(name) for call in held) for name in held[0].arguments}

        def oddness(call: Call) -> tuple[float, ...]:
            small = sum(call.sizes[where] <= 1 for where in varied)  # Tracers take a size of 0 or 1 for a constant.
            pairs = ((call.magnitude(name), magnitude) for name, magnitude in usual.items())
            outlying = any(max(pair) > _OUTLIER * min(pair) for pair in pairs)
            distances = abs(call.nbytes - middle), abs(call.number - middle_number)
            return small, outlying, -self._shapes[call.shapes], *distances

        example = min(held, key=oddness)
        others = [call for call in held if call is not example][: _room(example) - 1]
        return [example, *sorted(others, key=lambda call: call.number)]


def _room(call: Call) -> int:
    return max(_FEWEST_CALLS, min(MOST_CALLS, _MOST_BYTES // max(call.nbytes, 1)))
