"""Shrinking a failing program to the fewest operators and the smallest shapes that still fail in the same way."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from torchparity.check.outcome import Outcome
from torchparity.workflows.fuzz.checker import Checker, Form, differences, is_about_memory
from torchparity.workflows.fuzz.programs import edits, evaluation
from torchparity.workflows.fuzz.programs.defined import Invalid
from torchparity.workflows.fuzz.programs.program import Program, join

_MOST_CHECKS_OF_SHAPES = 40


@dataclass
class Shrinker:
    """``program`` is the smallest so far, and ``failure`` that of the smallest which was checked alone."""

    checker: Checker
    program: Program
    failure: Outcome
    form: Form = "itself"
    together: int = 1  # This many candidates go into one check.
    _tried: set[Program] = field(default_factory=set)

    def roughly(self) -> None:
        """To the first step that fails, with what it depends on."""
        self._repeat(_fewer_demands)
        self._repeat(edits.slices)

    def operators(self, *, to_plainest: bool = True) -> None:
        self.roughly()
        self._repeat(_fewer_steps)
        self._repeat(edits.fewer_traits)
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
        is_smaller = True
        while is_smaller:
            groups = itertools.takewhile(lambda _: len(self._tried) < limit, self._groups(candidates(self.program)))
            is_smaller = any(map(self._try, groups))

    def _groups(self, candidates: Iterator[Program]) -> Iterator[list[Program]]:
        size = self.together if self.failure.symptom != "hang" else 1
        for (_, is_alone), alike in itertools.groupby(self._new(candidates), lambda x: (x.setting, x.tests_guards)):
            while group := list(itertools.islice(alike, 1 if is_alone else size)):
                yield group

    def _new(self, candidates: Iterator[Program]) -> Iterator[Program]:
        seen = {self.program}
        for each in candidates:
            if each not in seen and each not in self._tried and each.steps and each.arguments:
                seen.add(each)
                if evaluation.is_valid(each):
                    yield each

    def _try(self, group: list[Program]) -> bool:
        """Keep the first of these that fails in the same way."""
        joined = join(group)
        checked = self.checker.check(joined, self.form)
        if len(group) == 1:
            wrong = {0: _differing(checked)} if checked.is_like(self.failure) else {}
        else:
            wrong = differences(joined, checked) if self.failure.symptom == "wrong" else {}
            is_elsewhere = checked.symptom == "wrong" and self.failure.symptom != "wrong"
            if not wrong and not checked.is_right and not is_elsewhere:
                return self._try(group[: len(group) // 2]) or self._try(group[len(group) // 2 :])
        self._tried.update(group)
        for position, quantities in sorted(wrong.items()):
            if is_about_memory(quantities) == self.is_about_memory:
                self._tried.add(self.program)
                self.program, self.failure = group[position], checked if len(group) == 1 else self.failure
                return True
        return False

    @property
    def is_about_memory(self) -> bool:
        return is_about_memory(_differing(self.failure))


def _differing(checked: Outcome) -> list[str]:
    return list(checked.cause.differences) if checked.cause else []


def _fewer_demands(program: Program) -> Iterator[Program]:
    """Without what makes each check slow."""
    simpler = edits.fewer_traits(program)
    return (each for each in simpler if (each.setting, each.tests_guards) != (program.setting, program.tests_guards))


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
