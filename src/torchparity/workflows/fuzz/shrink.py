"""Shrinking a failing program to the fewest operators and the smallest shapes that still fail in the same way."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from torchparity.check.outcome import Outcome
from torchparity.workflows.fuzz.checker import Checker
from torchparity.workflows.fuzz.programs import edits, evaluation
from torchparity.workflows.fuzz.programs.evaluation import Invalid
from torchparity.workflows.fuzz.programs.program import Program

_MOST_CHECKS_OF_SHAPES = 40


@dataclass
class Shrinker:
    """``program`` and ``failure`` are the smallest so far."""

    checker: Checker
    program: Program
    failure: Outcome
    _tried: set[Program] = field(default_factory=set)

    def operators(self, *, to_plainest: bool = True) -> None:
        self._repeat(_fewer_demands)
        self._repeat(edits.slices)
        self._repeat(_fewer_steps)
        self._repeat(_fewer_demands)
        if to_plainest:
            before = self.program
            self._repeat(_plainer_steps)
            if self.program != before:
                self._repeat(edits.slices)
                self._repeat(_fewer_steps)

        self._repeat(_fewer_keywords)

    def shapes(self) -> None:
        self._repeat(edits.smaller_shapes, len(self._tried) + _MOST_CHECKS_OF_SHAPES)

    def _repeat(self, candidates: Callable[[Program], Iterator[Program]], limit: float = float("inf")) -> None:
        while any(self._try(each) for each in candidates(self.program) if len(self._tried) < limit):
            pass

    def _try(self, candidate: Program) -> bool:
        if candidate == self.program or candidate in self._tried or not candidate.steps or not candidate.arguments:
            return False
        if not evaluation.is_valid(candidate):
            return False
        self._tried.add(candidate)
        if is_kept := (checked := self.checker.check(candidate)).is_like(self.failure):
            self._tried.add(self.program)
            self.program, self.failure = candidate, checked
        return is_kept


def _fewer_demands(program: Program) -> Iterator[Program]:
    yield replace(program, has_gradients=False)
    if program.is_dynamic:
        yield edits.static(program)
        yield edits.static(program, samples=(2, 2))


def _fewer_steps(program: Program) -> Iterator[Program]:
    positions = range(len(program.steps))
    for position in reversed(positions[:-1]):  # A late cut takes the most steps with it.
        for is_rounded in (True, False):
            with suppress(Invalid):
                yield edits.cut(program, position, is_rounded)
    for position in reversed(positions):
        step = program.steps[position]
        for operand in step.operands if step.name else ():
            with suppress(Invalid):
                yield edits.bypassed(program, position, operand)
    if not program.steps[-1].name:
        with suppress(Invalid):
            yield edits.cut(program, positions[-1], is_rounded=False)


def _plainer_steps(program: Program) -> Iterator[Program]:
    for position in reversed(range(len(program.steps))):
        for step in edits.plainer(program.steps[position]):
            with suppress(Invalid):
                yield edits.with_step(program, position, step)


def _fewer_keywords(program: Program) -> Iterator[Program]:
    for position, old in enumerate(program.steps):
        for step in edits.fewer_keywords(old):
            with suppress(Invalid):
                yield edits.with_step(program, position, step)
