"""What eager would answer if Python read something else from a tensor: whether a frozen decision matters."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from torchparity.calls import device_asserts
from torchparity.calls.flow import Labels, model_frame, name_of
from torchparity.calls.observe import Observation
from torchparity.comparisons.reference import answers, determinism
from torchparity.models.inputs import Inputs
from torchparity.probes.profile import Profile
from torchparity.probes.watch import Place, Read, Watch

_MOST_GROWTH, _FEWEST_OPERATORS = 20, 1000
_MOST_NESTED = 4  # decisions that only a forced side reaches
_FAR = 1e6
_COUNTS = {"any", "sum", "count_nonzero"}
_TESTS_OF_FINITENESS = {"isnan", "isinf", "isfinite", "isposinf", "isneginf"}
_NOT_FINITE = frozenset([("not finite",)])  # the label of what such a test selects, which no ordinary input fills
# From what Python really read, the way it read that, and the tensor: what it gets in its place.
Lie = Callable[[Any, Callable[[torch.Tensor], Any], torch.Tensor], Any]


class _Forced(Watch):
    """With ``filled``, a selection that is tested for being empty on that line holds every element."""

    def __init__(self, lies: Mapping[Place, Lie], most_operators: int, filled: Place | None) -> None:
        super().__init__()
        self._lies, self._most_operators, self._filled = lies, most_operators, filled

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Labels) -> tuple[Any, Labels]:
        if self.operators > self._most_operators:
            raise RuntimeError("the forced value has become the length of a loop")
        name = name_of(func)
        if self._filled and name in _COUNTS and self._is_empty_selection(args):
            args[0].fill_(True)
        result, labels = super().run(func, args, kwargs, labels)
        return result, labels | _NOT_FINITE if _tests_finiteness(name, args) else labels

    def _is_empty_selection(self, args: tuple[Any, ...]) -> bool:
        frame = model_frame()
        if not (self._filled and frame and args) or (frame.f_code.co_filename, frame.f_lineno) != self._filled[:2]:
            return False
        return args[0].dtype == torch.bool and not self.labels(args[0]) & _NOT_FINITE and not args[0].any()

    def told(self, place: Place, value: Any, read: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
        return self._lies[place](value, read, tensor) if place in self._lies else value


def _tests_finiteness(name: str, args: tuple[Any, ...]) -> bool:
    """Also as in `x != x` and `x == math.inf`."""
    if name.strip("_") in ("eq", "ne") and len(args) == 2:
        return args[0] is args[1] or (isinstance(args[1], float) and not math.isfinite(args[1]))
    return name in _TESTS_OF_FINITENESS


def _filled_with(number: float) -> Lie:
    return lambda value, read, tensor: read(torch.full_like(tensor, number))


def _always(frozen: Any) -> Lie:
    return lambda value, read, tensor: frozen


def _opposite(value: Any, read: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
    return not value


def _far_apart(value: Any, read: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
    """A decision may be about the spread of the values, which equal ones lack."""
    if not tensor.is_floating_point():  # Huge integers could become sizes.
        return value
    signs = 1 - 2 * (torch.arange(tensor.numel(), device=tensor.device) % 2)
    return read((signs * _FAR).view(tensor.shape).to(tensor.dtype))


def other_sides(read: Read) -> Iterator[Lie]:
    """The opposite of a truth value. In place of numbers, those on either side of each that the code names."""
    if isinstance(read.value, bool):
        yield _opposite
        return
    numbers = (number + step for step in (0, 1, -1) for number in (*read.numbers, 0))
    yield from map(_filled_with, dict.fromkeys([*numbers, math.nan]))
    yield _far_apart


class Forcing:
    """Both of two runs that it compares are watched, since watching turns some of torch's fused paths off."""

    def __init__(self, profile: Profile) -> None:
        self._profile, self._reference, self._loaded = profile, profile.reference, profile.loaded
        self._usual: Observation | None = None

    def changes_the_answer(self, places: Collection[Place], lie: Lie, most_nested: int = _MOST_NESTED) -> bool:
        """On the example. A side that raises gives no answer that the export could get wrong."""
        lies = dict.fromkeys(places, lie)
        for _ in range(most_nested):
            watch = self._watch(lies)
            forced = self._run(self._loaded.example, watch)
            if forced is None:
                return False
            if self._is_another_answer(forced):
                return True
            # The forced side may ask a further question, as in `if a and b`.
            known = self._profile.watch.decisions.keys() | lies.keys()
            new = [place for place, read in watch.decisions.items() if place not in known and type(read.value) is bool]
            if not new:
                return False
            lies[new[0]] = _opposite
        return False

    def only_leads_on(self, place: Place) -> bool:
        """Whether the other side of this truth value leaves the answer to the decisions after it."""
        return not self.changes_the_answer([place], _opposite, most_nested=1)

    def acts_on_a_selection(self, place: Place) -> bool:
        """As in `if rare.any(): x[rare] = 0`, where the other side does nothing as long as nothing is selected."""
        frozen = self._profile.watch.decisions[place].value
        free = self._run(self._loaded.example, self._watch({}, filled=place))
        kept = self._run(self._loaded.example, self._watch({place: _always(frozen)}, filled=place))
        return free is not None and kept is not None and self._differ(free, kept)

    def _is_another_answer(self, forced: Observation) -> bool:
        self._usual = self._usual or self._run(self._loaded.example, self._watch({}))
        if self._usual is None or not self._differ(self._usual, forced):
            return False
        # A shortcut may round differently from the long way.
        expected = answers.of(self._reference, self._reference.trials[0]).values
        if forced.values.keys() != expected.keys():
            return True
        return any(each.measure(forced.values[name]).ratio > 1 for name, each in expected.items())

    def takes_another_side(self, inputs: Inputs, places: Collection[Place]) -> bool:
        """Whether this input's answer changes once these places are frozen as on the example."""
        reads = self._profile.watch.decisions
        free = self._run(inputs, self._watch({}))
        frozen = self._run(inputs, self._watch({each: _always(reads[each].value) for each in places}))
        return free is not None and (frozen is None or self._differ(free, frozen))

    def _differ(self, one: Observation, other: Observation) -> bool:
        return determinism.difference(one, other, self._loaded.precision) is not None

    def _watch(self, lies: Mapping[Place, Lie], filled: Place | None = None) -> Watch:
        return _Forced(lies, _MOST_GROWTH * self._profile.watch.operators + _FEWEST_OPERATORS, filled)

    def _run(self, inputs: Inputs, watch: Watch) -> Observation | None:
        try:
            with device_asserts.as_errors(self._loaded.device):
                return self._reference.observe(self._loaded.module, inputs, watch)
        except Exception:
            return None
