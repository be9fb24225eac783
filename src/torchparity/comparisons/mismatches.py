"""Where a back end's answers differ from the right ones, on one input and over many."""

import math
from collections.abc import Iterator

import torch

from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Quantity
from torchparity.calls.trial import EXAMPLE, Proposal, Trial
from torchparity.comparisons.base import Sides
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.comparisons.reference.reference import Answer
from torchparity.comparisons.reference.tolerance import Deviation, Expected
from torchparity.results import signature

Deviations = dict[Quantity, Deviation]
_LARGE = 0.1  # After an error of this share of a quantity's largest value, no larger one is looked for.
_ALIKE = 2  # An error of up to this many times a known one is no news.


def differs(message: str, kind: str = "structure") -> Deviation:
    return Deviation(math.inf, f" {message}", kind)


def compared(sides: Sides, answer: Answer) -> dict[Quantity, Expected]:
    """The quantities that this back end has to get right."""
    expected = answer.expected(sides.effects).items()
    return {name: value for name, value in expected if sides.compares(name)}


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
        if name.kind in sides.effects and sides.compares(name) and name not in answer.effects:
            found[name] = differs("is changed, but eager leaves it as it was")
    return found


def wrong(deviations: Deviations) -> Deviations:
    return {name: deviation for name, deviation in deviations.items() if deviation.ratio > 1}


def origin(proposal: Proposal) -> str:
    if proposal.name == EXAMPLE:
        return signature.EXAMPLE
    return signature.GENERATED if proposal.is_generated else signature.GIVEN


def _relative_error(eager: object, got: object) -> float:
    if not (isinstance(eager, torch.Tensor) and isinstance(got, torch.Tensor) and eager.numel()):
        return math.inf
    if (eager.shape, eager.dtype) != (got.shape, got.dtype) or eager.dtype == torch.bool or eager.element_size() == 1:
        return math.inf
    return float(((got - eager).abs().max() / eager.abs().max()).nan_to_num(math.inf))


class Mismatches:
    """A check goes on after the first, so that a known failure does not hide another."""

    def __init__(self, sides: Sides) -> None:
        self._reference = sides.reference
        self._first: tuple[Trial, Deviations] | None = None
        self.kinds: dict[Quantity, str] = {}  # how each quantity differs, on the first input on which it does
        self._worst: dict[Quantity, dict[str, str]] = {}  # the same at its worst, by the origin of the input

    def add(self, trial: Trial, deviations: Deviations) -> None:
        if found := wrong(deviations):
            self._first = self._first or (trial, found)
            self.kinds = {name: deviation.kind for name, deviation in found.items()} | self.kinds
        for name, deviation in found.items():
            worst, source = self._worst.setdefault(name._replace(call=1), {}), origin(trial.proposal)
            if signature.size_of(deviation.kind) > signature.size_of(worst.get(source, "0")):
                worst[source] = deviation.kind

    def _known_size(self, name: Quantity, proposal: Proposal) -> float:
        """The largest error so far that would excuse one on this input."""
        worst = self._worst.get(name._replace(call=1), {})
        excusing = signature.ORIGINS[: signature.ORIGINS.index(origin(proposal)) + 1]
        return max(signature.size_of(worst.get(each, "0")) for each in excusing)

    def settled(self, proposal: Proposal) -> set[Quantity]:
        """The quantities that are known to be so wrong that this input can add nothing."""
        return {name for name in self.kinds if self._known_size(name, proposal) >= _LARGE}

    def no_news(self, trial: Trial, got: Observation) -> set[Quantity]:
        """The wrong quantities that are settled, or are about as far from eager's on this input as before."""
        ours, theirs = (side.values | side.effects for side in (trial.eager, got))
        errors: dict[Quantity, float] = {}
        for name in ours:
            first = name._replace(call=1)
            if first in self._worst:
                errors[first] = max(errors.get(first, 0), _relative_error(ours[name], theirs.get(name)))
        alike = {name for name, error in errors.items() if error <= _ALIKE * self._known_size(name, trial.proposal)}
        return self.settled(trial.proposal) | {name for name in self.kinds if name._replace(call=1) in alike}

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
        first = {each._replace(call=1): kind for each, kind in self.kinds.items()}
        yield Conclusion(
            name.path,
            Finding.DIFFERS,
            reason,
            differences={str(each): signature.by_origin(kind, self._worst[each]) for each, kind in first.items()},
            trial=trial,
            quantities=list(found),
            deviation=deviation.message,
            place=deviation.place,
        )
