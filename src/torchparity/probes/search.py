"""The search for an input on which a back end is wrong: which inputs to try, and which answers look suspicious.

Its budget is counted in the model's own work, never by the clock, so every machine tries the same inputs.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from torchparity.calls import chunks, state
from torchparity.calls.observe import Observation, call_once
from torchparity.calls.quantity import Kind, Quantity
from torchparity.check import eager
from torchparity.common.errors import describe
from torchparity.comparisons.reference.reference import Reference
from torchparity.comparisons.reference.tolerance import as_tensor, kind_of
from torchparity.hardware import devices
from torchparity.models.inputs import Calls, Inputs
from torchparity.probes import edges, sizes, steering
from torchparity.probes.proposal import Candidate
from torchparity.probes.watch import Place, Watch

# In the units of `Watch.work`. A large model gets the least number of inputs of each kind whatever they cost.
_BUDGET, _FEWEST_VALUES, _FEWEST_SIZES, _FEWEST_EXTREMES = 1.2e9, 3, 3, 8
_OVERHEAD, _USUAL_TENSORS = 1e6, 8  # of trying one input that has up to so many tensors
_MOST_WORK, _MOST_ELEMENTS = 1e11, 2**29  # of one call at a size that was asked for
_LONG_RUN = 32  # calls, for a model that keeps state
_KEPT_BYTES = 2**26  # of eager's answers, for the next back end
_SIZE_WORDS = ("window", "position", "len", "chunk", "block", "seq", "max")


@dataclass(frozen=True)
class Reach:
    """What the back end adds to the search."""

    recompiles: bool = False  # It takes other Python numbers, and arguments that overlap.
    size_limits: Mapping[str, Iterable[int]] | None = None
    warned_lines: Collection[tuple[str, int]] = ()
    reset_work: float = 0


@dataclass
class Tried:
    candidate: Candidate
    calls: Calls
    seen: Observation


class Search:
    """One for each reference. Its back ends share what eager has shown."""

    def __init__(self, reference: Reference) -> None:
        self._reference, self._loaded = reference, reference.loaded
        self._sizes = {bound.axis.name: bound.size(self._loaded.example) for bound in self._loaded.axes}
        self._kept: dict[str, Tried | str] = {}
        self._overhead = _OVERHEAD * max(1, len(self._loaded.example.tensors()) / _USUAL_TENSORS)
        self._room = _KEPT_BYTES
        self._undecided: dict[Place, str] = {}  # the decisions that have gone only one way so far
        self.unchecked: dict[str, None] = {}

    @functools.cached_property
    def watch(self) -> Watch:
        reference, watch = self._reference, Watch(list(self._sizes.values()))
        try:
            reference.observe(self._loaded.module, self._loaded.example, watch)
        except Exception as error:
            self.unchecked[f"the search could not follow the model to its end: {describe(error, 120)}"] = None
        watch.settings = _settings(self._loaded.module, self._loaded.weights == "user")
        self._undecided = {
            place: read for place, read in watch.decisions.items() if not place.source.startswith("assert")
        }
        for answer in reference.answers[1:]:
            if self._undecided:
                self._eager(answer.calls)
        return watch

    @functools.cached_property
    def work(self) -> float:
        """Of one call. Layers that the watch cannot see into, such as scripted ones, count by their weights."""
        weights = sum(parameter.numel() for parameter in self._loaded.module.parameters())
        return max(self.watch.work(), weights * 0.1) * (5 if self._loaded.training else 1)

    def runs_within(self, budget: float, fewest: int, most: int) -> int:
        return max(fewest, min(most, int(budget / (self.work + _OVERHEAD / 20))))

    def _growth(self, candidate: Candidate) -> list[float]:
        return [max(candidate.sizes.get(name, size), 1) / max(size, 1) for name, size in self._sizes.items()]

    def _cost(self, candidate: Candidate, reach: Reach) -> float:
        work = self.work * self.watch.work(self._growth(candidate)) / max(self.watch.work(), 1)
        return candidate.calls * (2 * work + self._overhead) + reach.reset_work

    def inputs(self, reach: Reach) -> Iterator[Tried]:
        """Each input to try, with eager's answer. Those outside the model's domain are left out."""
        loaded, example = self._loaded, self._loaded.example
        known = {answer.name for answer in self._reference.answers} | self._reference.dropped.keys()
        known |= {f"{name} {size}" for name, size in self._sizes.items()}
        groups: list[tuple[Iterable[Candidate], float, int]] = [(sizes.required(loaded, reach.size_limits or {}), 0, 0)]
        if loaded.search != "off":
            watch, share = self.watch, 0.5 if loaded.axes else 1.0
            values = edges.in_turns(
                edges.ordinary(example, watch, loaded.seed), edges.together(example, watch, loaded.seed)
            )
            steered = steering.candidates(example, watch, self._run_with_gradients)
            groups += [
                (edges.scalars(example, self._is_in_domain) if reach.recompiles else (), 0, 0),
                (self._long_run(reach), _BUDGET / 4, 1),
                # Any input may flip a decision, so such a model is searched for longer.
                (values, _BUDGET * share * (2 if self._undecided else 1), _FEWEST_VALUES),
                (steered, _BUDGET / 2, 2 if watch.decisions else 0),
                (sizes.across(loaded, self._numbers(reach)), _BUDGET, _FEWEST_SIZES),
            ]
        if loaded.search == "extreme":
            groups.append((edges.extreme(example, self.watch, overlapping=reach.recompiles), _BUDGET, _FEWEST_EXTREMES))
        for candidates, budget, fewest in groups:
            new = (candidate for candidate in candidates if candidate.name not in known)
            for candidate in self._affordable(new, budget, fewest, reach):
                known.add(candidate.name)
                tried = self._try(candidate)
                if isinstance(tried, Tried):
                    yield tried
                elif candidate.required and self._was_asked_for(candidate):
                    self.unchecked[f"not checked at {candidate.name}, which was asked for: {tried}"] = None

    def _was_asked_for(self, candidate: Candidate) -> bool:
        return any(bound.was_asked_for(candidate.sizes.get(bound.axis.name, -1)) for bound in self._loaded.axes)

    def _affordable(
        self, candidates: Iterable[Candidate], budget: float, fewest: int, reach: Reach
    ) -> Iterator[Candidate]:
        passed_over = 0
        for candidate in candidates:
            cost, growth = self._cost(candidate, reach), self._growth(candidate)
            if candidate.required and (cost > 2 * _MOST_WORK or self.watch.largest_tensor(growth) > _MOST_ELEMENTS):
                why = "one call there would take too much time or memory"
                self.unchecked[f"not checked at {candidate.name}, which was asked for: {why}"] = None
                # As far towards it as can be afforded.
                smaller = {name: size // 2 for name, size in candidate.sizes.items() if size // 2 > self._sizes[name]}
                if smaller:
                    yield from self._nearest(smaller, reach)
            elif candidate.required or cost <= budget or (fewest > 0 and max(growth, default=1) <= 4):
                budget, fewest = budget - cost, fewest - 1
                yield candidate
            elif (passed_over := passed_over + 1) > 200 or not candidate.sizes:
                return

    def _nearest(self, wanted: dict[str, int], reach: Reach) -> Iterator[Candidate]:
        for halvings in range(64):
            candidate = sizes.candidate(self._loaded, {name: size >> halvings for name, size in wanted.items()})
            growth = self._growth(candidate)
            if (
                self._cost(candidate, reach) <= _MOST_WORK / 10
                and self.watch.largest_tensor(growth) <= _MOST_ELEMENTS / 8
            ):
                yield from [candidate] if max(growth) > 1 else []
                return

    def _numbers(self, reach: Reach) -> list[float]:
        """Those in the functions that the back end's tracer warned about come first."""
        warned = {file for file, _ in reach.warned_lines}
        functions = sorted(self.watch.constants.items(), key=lambda item: item[0].co_filename not in warned)
        return [*itertools.chain.from_iterable(numbers for _, numbers in functions), *self.watch.settings]

    def _long_run(self, reach: Reach) -> Iterator[Candidate]:
        """State such as a counter or a ring buffer may act only after many calls."""
        if self._reference.state or self._loaded.feedback:
            # A compiler builds a graph for each value of a counter.
            longest = 6 if reach.recompiles and self._reference.state else _LONG_RUN
            count = self.runs_within(_BUDGET / 8, 6, longest)
            yield Candidate(f"{count} calls in a row", lambda: eager.in_a_row(self._reference, count), calls=count)

    def _run_with_gradients(self, inputs: Inputs, watch: Watch) -> None:
        devices.seed(self._loaded.seed)
        with state.restored(self._loaded.module), torch.enable_grad():
            call_once(self._loaded.module, self._loaded, inputs, watch)

    def _is_in_domain(self, inputs: Inputs) -> bool:
        return self._reference.try_eager(Calls.single(inputs))[0] is not None

    def _eager(self, calls: Calls) -> tuple[Observation | None, str]:
        watch = Watch() if self._undecided else None
        found = self._reference.try_eager(calls, watch)
        for place, read in watch.decisions.items() if watch else ():
            if self._undecided.get(place, read) != read:
                del self._undecided[place]
        return found

    def _try(self, candidate: Candidate) -> Tried | str:
        if candidate.name in self._kept:
            return self._kept[candidate.name]
        if (made := candidate.make()) is None:
            return self._kept.setdefault(candidate.name, "there is no such input")
        calls = made if isinstance(made, Calls) else Calls.single(made)
        seen, why_not = self._eager(calls)
        if seen is None:
            return self._kept.setdefault(candidate.name, why_not)
        tried = Tried(candidate, calls, replace(seen, output=None))
        held = [*seen.values.values(), *(tensor for inputs in calls.inputs for tensor in inputs.tensors().values())]
        if (
            size := sum(value.nbytes for value in held if isinstance(value, torch.Tensor) and not value.is_sparse)
        ) < self._room:
            self._kept[candidate.name], self._room = tried, self._room - size
        return tried

    def orders_nan(self, calls: Calls) -> bool:
        """Whether eager made a NaN on the way that an operator such as argmax then hid. That is not ordinary use."""
        self._reference.try_eager(calls, watch := Watch())
        return watch.orders_nan and not self.watch.orders_nan

    def frozen_decisions(self, lines: Collection[tuple[str, int]] | None) -> list[str]:
        """The decisions that no input flipped, among those on these lines. None stands for all lines."""
        places = {place[:2]: place for place in self._undecided if lines is None or place[:2] in lines}
        return [
            f"no input took the other side of the decision at {place} (`{place.source[:80]}`), which "
            + ("the back end may have frozen" if lines is None else "the export froze")
            for place in places.values()
        ]


def _settings(module: torch.nn.Module, is_users: bool) -> list[float]:
    """The numbers among the attributes of the model's own layers and of their config. Torch's layers hold widths."""
    own = [layer for layer in module.modules() if not type(layer).__module__.startswith("torch.")]
    holders = {id(each): each for layer in own for each in (layer, getattr(layer, "config", layer))}.values()
    items = (item for holder in holders for item in (vars(type(holder)) | getattr(holder, "__dict__", {})).items())
    numbers = (
        (str(key), value) for key, value in items if type(value) in (int, float) and not str(key).startswith("__")
    )
    return list(dict.fromkeys(n for key, n in numbers if is_users or any(word in key for word in _SIZE_WORDS)))


def looks_right(
    reference: Reference, eager: Observation, got: Observation, effects: Collection[Kind], skip: Collection[str]
) -> bool:
    """A quick test by the example's tolerance. Whatever it doubts gets a full reference. ``skip`` are paths."""
    usual = reference.answers[0].expected(effects)
    ours, theirs = (side.values | {k: v for k, v in side.effects.items() if k.kind in effects} for side in (eager, got))
    if ours.keys() != theirs.keys() or eager.containers != got.containers:
        return False
    if Kind.ALIAS in effects and eager.aliases != got.aliases:
        return False

    def is_close(name: Quantity) -> bool:
        one, other = as_tensor(ours[name]), as_tensor(theirs[name])
        if one is None or other is None or one.shape != other.shape or kind_of(ours[name]) != kind_of(theirs[name]):
            return one is other is None and repr(ours[name]) == repr(theirs[name])
        expected = usual.get(name._replace(call=1))
        if not one.is_floating_point() or not expected or not expected.tiers:
            return state.identical(one, other)
        _, allowed, size = expected.tiers[0]
        kind, limits = expected.centre.dtype, (allowed / 2 / (size or 1), allowed / 2)
        return not chunks.count(lambda x, y: ~torch.isclose(x.to(kind), y.to(kind), *limits, True), other, one)

    return all(is_close(name) for name in ours if name.kind != Kind.OUTPUT or name.path not in skip)
