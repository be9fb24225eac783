"""Sizes across the whole range of each dynamic axis. Where there is real data, they are cut or batched from it."""

import functools
import itertools
import random
from collections.abc import Iterator, Mapping

from torchparity.calls.trial import Proposal, Trial
from torchparity.comparisons.conclusion import Conclusion, Finding, axis_item
from torchparity.models.dynamic import BATCH, BoundAxis
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.probes.base import Probe, Reach, in_turns
from torchparity.probes.profile import Profile

# An axis without a `max` is tried as far as this many times the example, or this size, and past each boundary.
_OPEN_GROWTH, _OPEN_SIZE, _FARTHEST_BOUNDARY = 16, 512, 2**17
_MOST_BOUNDARIES, _MOST_SIZES = 24, 4096
_MOST_WORK, _MOST_ELEMENTS = 2e11, 2**29  # of one call on both sides, at a size that was asked for


def changed(loaded: LoadedModel, inputs: Inputs) -> dict[str, int]:
    """The sizes of the axes that are not as in the example."""
    sizes = ((bound, bound.size(inputs)) for bound in loaded.axes)
    return {bound.axis.name: size for bound, size in sizes if size != bound.size(loaded.example)}


def _resized(profile: Profile, sizes: Mapping[str, int]) -> Inputs:
    """New slices of the example are variations of the old, unless the target calls only exact copies valid."""
    loaded, real = profile.loaded, profile.real_input
    for turn in (False,) if real else (True, False):
        inputs = real or loaded.example
        for bound in loaded.axes:
            size = sizes.get(bound.axis.name, profile.sizes[bound.axis.name])
            if size != bound.size(inputs):
                inputs = bound.resize(inputs, size, turn=turn)
        if loaded.accepts(inputs):
            break
    return inputs


def _proposal(profile: Profile, sizes: Mapping[str, int], *, required: bool = False) -> Proposal:
    name = " and ".join(f"{axis} {size}" for axis, size in sizes.items())
    make = functools.partial(_resized, profile, sizes)
    may_be_refused = any(bound.may_be_refused for bound in profile.loaded.axes if bound.axis.name in sizes)
    is_real = profile.loaded.data is not None
    return Proposal(name, make, sizes, required=required, is_real=is_real, may_be_refused=may_be_refused)


def _allows(bound: BoundAxis, size: int) -> bool:
    return not bound.axis.sizes and bound.axis.min <= size <= (bound.axis.max or _FARTHEST_BOUNDARY)


class FirstSizes(Probe):
    """The `sizes` of each axis, or else its `min` and a size a little above the example's."""

    level = "off"
    is_thorough = True

    def proposals(self) -> Iterator[Proposal]:
        given = [trial.proposal.sizes for trial in self.reference.trials]
        for bound in self.loaded.axes:
            for size in bound.other_sizes(self.example):
                # A target that wants no generated values may give an input of this size itself.
                if self.loaded.probes or self.loaded.data or {bound.axis.name: size} not in given:
                    yield _proposal(self.profile, {bound.axis.name: size})


class DeclaredSizes(Probe):
    """Each `max`, and the sizes at which the back end says that its graph stops being valid.

    It concludes on each axis, from the sizes that any probe has tried.
    """

    level = "off"

    def __init__(self, profile: Profile, reach: Reach) -> None:
        super().__init__(profile, reach)
        self._tried = {name: {size: None} for name, size in profile.sizes.items()}
        self._missed: list[tuple[str, int, str, Finding]] = []

    def proposals(self) -> Iterator[Proposal]:
        for bound in self.loaded.axes:
            name = bound.axis.name
            limits = self.reach.size_limits.get(name, ()) if self.loaded.search != "off" or bound.axis.max else ()
            for size in dict.fromkeys([*limits, *filter(None, [bound.axis.max])]):
                if not _allows(bound, size):
                    continue
                if self._fits({name: size}, 1):
                    yield _proposal(self.profile, {name: size}, required=True)
                    continue
                if not bound.is_from_file:
                    why = "one call there would take too much time or memory"
                    self._missed.append((name, size, why, Finding.LEFT_OUT))
                yield from self._nearest(name, size)

    def _fits(self, sizes: Mapping[str, int], share: float) -> bool:
        elements = self.profile.watch.largest_tensor(self.profile.growth(sizes))
        return self.profile.cost(sizes) <= _MOST_WORK * share and elements <= _MOST_ELEMENTS * max(share, 1 / 8)

    def _nearest(self, name: str, size: int) -> Iterator[Proposal]:
        """As far towards a size as can be afforded."""
        while (size := size // 2) > self.profile.sizes[name]:
            if self._fits({name: size}, 1 / 20):
                yield _proposal(self.profile, {name: size}, required=True)
                return

    def saw(self, trial: Trial) -> None:
        for name, size in changed(self.loaded, trial.inputs).items():
            self._tried[name][size] = None

    def missed(self, proposal: Proposal, why: str) -> None:
        for bound in self.loaded.axes:
            name = bound.axis.name
            if list(proposal.sizes) == [name] and bound.was_asked_for(proposal.sizes[name]):
                self._missed.append((name, proposal.sizes[name], why, Finding.NOT_CHECKED))

    def conclusions(self) -> Iterator[Conclusion]:
        from_file = [bound.axis.name for bound in self.loaded.axes if bound.is_from_file]
        for name, tried in self._tried.items():
            if len(tried) > 1:
                yield Conclusion(axis_item(name), Finding.HELD)
                continue
            reason = (
                f"the model ran at no other size of axis {name!r}; give sizes that it accepts with torchparity.Axis"
            )
            finding = Finding.LEFT_OUT if name in from_file else Finding.NOT_CHECKED
            yield Conclusion(axis_item(name), finding, reason, advice="")
        advice = "Correct the Axis, or give an input of that size with Target(more_inputs=...)."
        for name, size, why, finding in self._missed:
            if size not in self._tried[name]:
                reason = f"not checked at {name} {size}, which was asked for: {why}"
                yield Conclusion(axis_item(name), finding, reason, advice)

    def record(self) -> dict[str, object]:
        return {"dynamic_axes": {name: list(tried) for name, tried in self._tried.items()}}


class Sizes(Probe):
    """The rest of each range. The numbers in the functions that the back end's tracer warned about come first."""

    def __init__(self, profile: Profile, reach: Reach) -> None:
        super().__init__(profile, reach)
        self._largest = max(profile.sizes.values(), default=0)  # that was tried, or that eager refuses

    def budget(self) -> float:
        return 1.2

    def fewest(self) -> int:
        return 3

    def proposals(self) -> Iterator[Proposal]:
        numbers = self.profile.numbers({file for file, _ in self.reach.frozen_lines or ()})
        boundaries = list(dict.fromkeys(number for number in numbers if isinstance(number, int) and number > 3))
        return in_turns(*(self._along(bound, boundaries) for bound in self.loaded.axes), self._corners())

    def saw(self, trial: Trial) -> None:
        self.missed(trial.proposal, "")

    def missed(self, proposal: Proposal, why: str) -> None:
        self._largest = max([self._largest, *proposal.sizes.values()])

    def conclusions(self) -> Iterator[Conclusion]:
        """An axis without an end claims every size. A window or a branch on a length says nothing of the batch."""
        names = [bound.axis.name for bound in self.loaded.axes if not (bound.axis.max or bound.axis.sizes)]
        has_length = any(BATCH not in name for name in names)
        far = self.profile.windows() | self._frozen_boundaries() if has_length else {}
        for size in (size for name in names for size in self.reach.size_limits.get(name, ())):
            if size > _FARTHEST_BOUNDARY:
                far[size - 1] = "the end of the range that the export assumed"
            else:  # It was tried, or is listed with its axis.
                far.pop(size - 1, None)
        advice = "Give the Axis a max, or give a longer input with Target(more_inputs=...)."
        for boundary, what in far.items():
            if boundary >= self._largest:
                reason = f"not checked past {boundary}, {what}, which is too far to reach"
                yield Conclusion("a far boundary", Finding.LEFT_OUT, reason, advice)

    def _frozen_boundaries(self) -> dict[int, str]:
        """For a file the model has to be traced, so that is done only if it compares with a number so large."""
        frozen, traced = self.reach.frozen_lines or (), self.reach.traced_lines
        files = [code.co_filename for code in self.profile.watch.constants] if traced else [file for file, _ in frozen]
        far = [(place, number) for place, number in self.profile.compared(files) if number >= self._largest]
        lines = traced() if traced and far else frozen
        return {number: f"the size that is compared at {place}" for place, number in far if place[:2] in lines}

    def _along(self, bound: BoundAxis, boundaries: list[int]) -> Iterator[Proposal]:
        return (_proposal(self.profile, {bound.axis.name: size}) for size in _sizes(bound, self.loaded, boundaries))

    def _corners(self) -> Iterator[Proposal]:
        """Several axes at once: all at their least, and two at the same size, which a tracer may take for one."""
        free = [bound for bound in self.loaded.axes if not bound.axis.sizes]
        if len(free) > 1:
            yield _proposal(self.profile, {bound.axis.name: bound.axis.min for bound in free})
        for pair in itertools.combinations(free, 2):
            for size in dict.fromkeys(bound.size(self.example) for bound in pair):
                if all(_allows(bound, size) for bound in pair):
                    yield _proposal(self.profile, {bound.axis.name: size for bound in pair})


def _sizes(bound: BoundAxis, loaded: LoadedModel, numbers: list[int]) -> list[int]:
    axis, size = bound.axis, bound.size(loaded.example)
    top = axis.max or max(size * _OPEN_GROWTH, _OPEN_SIZE)
    boundaries = [number for number in numbers if _allows(bound, number)][:_MOST_BOUNDARIES]
    powers = [2**exponent for exponent in range(2, top.bit_length())]
    everything = range(axis.min, top + 1)
    sizes = [1, 2, size - 1, 2 * size + 1, *(n + 1 for n in boundaries), top, *(n + 1 for n in powers), top - 1]
    sizes += [*boundaries, *powers, *(n - 1 for n in (*boundaries, *powers)), *range(axis.min, axis.min + 16)]
    # The rest come in a fixed random order so that any budget spans the range.
    sizes += random.Random(loaded.seed).sample(everything, min(len(everything), _MOST_SIZES if axis.max else 32))
    return [other for other in dict.fromkeys(sizes) if other != size and _allows(bound, other)]
