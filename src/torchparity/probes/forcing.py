"""What eager would answer if Python read something else from a tensor: whether a frozen decision matters."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from torchparity.calls.flow import Labels
from torchparity.calls.observe import Observation
from torchparity.comparisons.reference import answers, determinism
from torchparity.models.inputs import Inputs
from torchparity.probes.profile import Profile
from torchparity.probes.watch import Place, Read, Watch

_MOST_GROWTH, _FEWEST_OPERATORS = 20, 1000
# From what Python really read, the way it read that, and the tensor: what it gets in its place.
Lie = Callable[[Any, Callable[[torch.Tensor], Any], torch.Tensor], Any]


class _Forced(Watch):
    def __init__(self, lies: Mapping[Place, Lie], most_operators: int) -> None:
        super().__init__()
        self._lies, self._most_operators = lies, most_operators

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Labels) -> tuple[Any, Labels]:
        if self.operators > self._most_operators:
            raise RuntimeError("the forced value has become the length of a loop")
        return super().run(func, args, kwargs, labels)

    def told(self, place: Place, value: Any, read: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
        return self._lies[place](value, read, tensor) if place in self._lies else value


def _filled_with(number: float) -> Lie:
    return lambda value, read, tensor: read(torch.full_like(tensor, number))


def _always(frozen: Any) -> Lie:
    return lambda value, read, tensor: frozen


def other_sides(read: Read) -> Iterator[Lie]:
    """The opposite of a truth value. In place of numbers, those on either side of each that the code names."""
    if isinstance(read.value, bool):
        yield lambda value, read, tensor: not value
        return
    numbers = (number + step for step in (0, 1, -1) for number in (*read.numbers, 0))
    yield from map(_filled_with, dict.fromkeys([*numbers, math.nan]))


class Forcing:
    """Both of two runs that it compares are watched, since watching turns some of torch's fused paths off."""

    def __init__(self, profile: Profile) -> None:
        self._profile, self._reference, self._loaded = profile, profile.reference, profile.loaded
        self._usual: Observation | None = None

    def changes_the_answer(self, places: Collection[Place], lie: Lie) -> bool:
        """On the example. A side that raises gives no answer that the export could get wrong."""
        forced = self._run(self._loaded.example, dict.fromkeys(places, lie))
        self._usual = self._usual or self._run(self._loaded.example, {})
        if forced is None or self._usual is None or not self._differ(self._usual, forced):
            return False
        # A shortcut may round differently from the long way.
        expected = answers.of(self._reference, self._reference.trials[0]).values
        if forced.values.keys() != expected.keys():
            return True
        return any(each.measure(forced.values[name]).ratio > 1 for name, each in expected.items())

    def takes_another_side(self, inputs: Inputs, places: Collection[Place]) -> bool:
        """Whether this input's answer changes once these places are frozen as on the example."""
        reads = self._profile.watch.decisions
        free, frozen = self._run(inputs, {}), self._run(inputs, {each: _always(reads[each].value) for each in places})
        return free is not None and (frozen is None or self._differ(free, frozen))

    def _differ(self, one: Observation, other: Observation) -> bool:
        return determinism.difference(one, other, self._loaded.precision) is not None

    def _run(self, inputs: Inputs, lies: Mapping[Place, Lie]) -> Observation | None:
        watch = _Forced(lies, _MOST_GROWTH * self._profile.watch.operators + _FEWEST_OPERATORS)
        try:
            return self._reference.observe(self._loaded.module, inputs, watch)
        except Exception:
            return None
