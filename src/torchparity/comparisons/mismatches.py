"""Where a back end's answers differ from the right ones, on one input and over many."""

import math
from collections.abc import Iterator

from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind, Quantity
from torchparity.calls.trial import Trial
from torchparity.comparisons.base import Sides
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.comparisons.reference.reference import Answer
from torchparity.comparisons.reference.tolerance import Deviation, Expected

Deviations = dict[Quantity, Deviation]


def differs(message: str, kind: str = "structure") -> Deviation:
    return Deviation(math.inf, f" {message}", kind)


def compared(sides: Sides, answer: Answer) -> dict[Quantity, Expected]:
    """The quantities that this back end has to get right."""
    expected = answer.expected(sides.effects).items()
    return {name: value for name, value in expected if name.kind != Kind.OUTPUT or name.path not in sides.lacks}


def measure(sides: Sides, answer: Answer, got: Observation) -> Deviations:
    for path in answer.containers | got.containers:
        ours, theirs = (side.get(path, "single value") for side in (answer.containers, got.containers))
        if ours != theirs:
            return {path: differs(f"is a {theirs}, but a {ours} in eager")}
    found = {name: differs("is not among eager's outputs") for name in got.values if name not in answer.values}
    values = got.values | got.effects
    for name, expected in compared(sides, answer).items():
        absent = "is missing" if name in answer.values else "is left as it was, but eager changes it"
        found[name] = expected.measure(values[name]) if name in values else differs(absent)
    for name in got.effects:
        if name.kind in sides.effects and name not in answer.effects:
            found[name] = differs("is changed, but eager leaves it as it was")
    return found


def wrong(deviations: Deviations) -> Deviations:
    return {name: deviation for name, deviation in deviations.items() if deviation.ratio > 1}


class Mismatches:
    """A check goes on after the first, so that a known failure does not hide another."""

    def __init__(self, sides: Sides) -> None:
        self._reference = sides.reference
        self._first: tuple[Trial, Deviations] | None = None
        self.kinds: dict[Quantity, str] = {}  # how each quantity differs, on the first input on which it does

    def add(self, trial: Trial, deviations: Deviations) -> None:
        if found := wrong(deviations):
            self._first = self._first or (trial, found)
            self.kinds = {name: deviation.kind for name, deviation in found.items()} | self.kinds

    def conclusions(self) -> Iterator[Conclusion]:
        if self._first is None:
            return
        (trial, found), reference = self._first, self._reference
        name, deviation = next(iter(found.items()))
        reason = f"on input '{trial.name}', {name}{deviation.message}"
        if len(found) > 1:
            reason += f" ({len(found) - 1} more output(s) differ)"
        if reference.state and (reference.is_stateful or name.call > 1):
            reason += f". The model keeps state between calls, in {', '.join(reference.state[:6])}"
        yield Conclusion(
            name.path,
            Finding.DIFFERS,
            reason,
            differences={str(each._replace(call=1)): kind for each, kind in self.kinds.items()},
            trial=trial,
            quantities=list(found),
            deviation=deviation.message,
            place=deviation.place,
        )
