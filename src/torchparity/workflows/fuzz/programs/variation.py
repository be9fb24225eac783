"""Programs that are close to one which has reached something new in the compiler."""

import math
import random
import re
from contextlib import suppress
from dataclasses import replace

from torchparity.workflows.fuzz.programs import edits
from torchparity.workflows.fuzz.programs.builder import LAYOUTS, Builder
from torchparity.workflows.fuzz.programs.defined import Invalid
from torchparity.workflows.fuzz.programs.draw import Domain, random_values
from torchparity.workflows.fuzz.programs.operators import KINDS, OPERATORS
from torchparity.workflows.fuzz.programs.program import DYNAMIC_SIZE, Data, Dtype, Input, Program

_ATTEMPTS = 8
_FLOATS: tuple[Dtype, ...] = ("float32", "float64", "float16", "bfloat16")
_INTEGERS: tuple[Dtype, ...] = ("uint8", "int8", "int16", "int32", "int64", "bool")
_NUMBER = re.compile(r"(?<![\w.{])-?\d+(\.\d+)?(?![\w.}])")


def _redrawn(b: Builder, each: Input, sizes: dict[int, int]) -> Input:
    shapes = (tuple(sizes.get(size, size) for size in data.shape) for data in each.samples)
    domain: Domain = "whole" if each.dtype not in ("int32", "int64") else "positive"
    samples = (
        Data(shape, tuple(random_values(b.rng, math.prod(shape), each.dtype, domain)), old.layout)
        for shape, old in zip(shapes, each.samples, strict=True)
    )
    return each if each.is_number else replace(each, samples=tuple(samples))


def _other_dtype(b: Builder) -> None:
    old = b.program.arguments[0].dtype
    new = b.pick(*(_FLOATS if "float" in old and b.chance(0.7) else _INTEGERS))
    changed = edits.with_dtype(b.program, old, new)
    b.program = edits.with_inputs(changed, lambda each: _redrawn(b, each, {}) if each.dtype == new else each)


def _other_size(b: Builder) -> None:
    old = b.pick(*(size for size in (1, *b.program.arguments[0].samples[0].shape) if size != DYNAMIC_SIZE))
    sizes = {old: b.pick(1, 8, 9, 15, 17, 33)}
    b.program = edits.with_inputs(b.program, lambda x: _redrawn(b, x, sizes) if old in x.samples[0].shape else x)


def _other_layout(b: Builder) -> None:
    chosen, layout = b.pick(*b.program.arguments), b.pick(*LAYOUTS)
    b.program = edits.with_inputs(b.program, lambda x: edits.with_layout(x, layout) if x is chosen else x)


def _other_number(b: Builder) -> None:
    """An axis, a scale or a bound."""
    steps = list(b.program.steps)
    places = [(i, match) for i, step in enumerate(steps) for match in _NUMBER.finditer(step.template)]
    if places:
        position, match = b.pick(*places)
        new = b.pick(0.0, 1.0, 0.5, 3.0) if match[1] else b.pick(0, 1, -1, 2, -2, 3)
        text = steps[position].template
        steps[position] = replace(steps[position], template=f"{text[: match.start()]}{new}{text[match.end() :]}")
        b.program = replace(b.program, steps=tuple(steps))


def _second_user(b: Builder) -> None:
    b.returns(b.pick(*b.program.steps).result)


def _similar_step(b: Builder) -> None:
    step = b.pick(*b.program.steps)
    b.apply(KINDS[OPERATORS[step.operator].kind], step.operands[0])


def _further_step(b: Builder) -> None:
    b.apply(KINDS[b.pick("reduction", "write", "cast", "concatenation", "arithmetic")], b.pick(*b.program.outputs))


_CHANGES = [*[_other_dtype, _other_number] * 2, _other_size, _other_layout, _second_user, _similar_step, _further_step]


def varied(program: Program, rng: random.Random) -> Program | None:
    """With one or two changes. None if no valid program came of that."""
    # Not every operator has one right answer on NaN and infinities, so such a program gets no further ones.
    is_finite = "nonfinite" not in program.traits
    changes = [change for change in _CHANGES if is_finite or change not in (_similar_step, _further_step)]
    for _ in range(_ATTEMPTS):
        builder = Builder(rng, program)
        with suppress(Invalid):
            for change in rng.sample(changes, rng.choice((1, 2))):
                change(builder)
            found = builder.finished()
            if found != program and found.tests_guards == program.tests_guards:
                return found
    return None
