"""Making program number ``i`` of a seed."""

import itertools
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import cast

import torch

from torchparity.workflows.fuzz.programs import evaluation, schedule
from torchparity.workflows.fuzz.programs.draw import DoesNotFit, Draw, Value, random_shape
from torchparity.workflows.fuzz.programs.evaluation import Invalid
from torchparity.workflows.fuzz.programs.operators import OPERATORS
from torchparity.workflows.fuzz.programs.operators.entry import Operator
from torchparity.workflows.fuzz.programs.program import RUN_LENGTH, Dtype, Program, Step

_ATTEMPTS, _ATTEMPTS_ON_EARLIER_VALUES, _ATTEMPTS_AT_A_STEP = 10, 1, 3


def generate(seed: int, number: int) -> Program:
    rng = random.Random(f"{seed} {number}")
    turn = number // RUN_LENGTH % 4
    program = Program(is_dynamic=turn == 1, has_gradients=turn == 3)
    for chain in schedule.chains(seed, number, rng):
        for position, (first, second) in enumerate(itertools.pairwise(OPERATORS[name] for name in chain)):
            follows = position and program.operators[-1:] == [first.name]
            program = (follows and _with_next(rng, program, second)) or _with_pair(rng, program, first, second)
    while not program.steps:
        program = _with_pair(rng, program, OPERATORS["mul"], rng.choice(list(OPERATORS.values())))
    return program.tidied()


def _with_next(rng: random.Random, program: Program, operator: Operator) -> Program | None:
    """The program with a step that reads its last result, if the operator fits that."""
    for _ in range(2):
        with suppress(Invalid):
            grown = _with_step(rng, program, operator, program.steps[-1].result)
            if operator.writes or not _is_constant(grown, operator):
                evaluation.check(grown := with_outputs(grown))
                return grown
    return None


def _with_pair(rng: random.Random, program: Program, first: Operator, second: Operator) -> Program:
    """The program with two more steps, of which the second reads the first. Unchanged if they never fit."""
    for attempt in range(_ATTEMPTS):
        with suppress(Invalid):
            if program.steps and attempt < _ATTEMPTS_ON_EARLIER_VALUES:
                earlier = program.steps[-1] if rng.random() < 0.75 else rng.choice(program.steps)
                grown, start = program, earlier.result
            else:
                grown, start = _with_input(rng, program, first, second)
            grown = _with_step(rng, grown, first, start)
            grown = _with_step(rng, grown, second, grown.steps[-1].result)
            if not second.writes and not first.writes and attempt < _ATTEMPTS / 2 and _is_constant(grown, first):
                continue
            evaluation.check(grown := with_outputs(grown))
            return grown
    return program


def _with_input(rng: random.Random, program: Program, first: Operator, second: Operator) -> tuple[Program, str]:
    ranks = [rank for rank in first.ranks if rank in second.ranks] if rng.random() < 0.7 else []
    dtypes = [dtype for dtype in first.dtypes if dtype in second.dtypes]
    domain = rng.choice([each.domain for each in (first, second) if each.domain != "any"] or [first.domain])
    draw = Draw(rng, program, {}, [])
    shape = random_shape(rng, rng.choice(ranks or first.ranks), program.is_dynamic)
    draw.new(shape, rng.choice(dtypes or first.dtypes), domain, is_weight=False)
    grown, name = replace(program, inputs=(*program.inputs, *draw.inputs)), draw.operands[0]
    if (first.writes or second.writes) and (program.has_gradients or rng.random() < 0.8):
        # Most writes in a model go to its own values, and autograd allows none to an argument.
        grown = _with_step(rng, grown, OPERATORS[rng.choice(("clone", "clone", "abs", "add", "mul"))], name)
        name = grown.steps[-1].result
    return grown, name


def _with_step(rng: random.Random, program: Program, operator: Operator, operand: str) -> Program:
    values = {
        name: Value(tuple(value.shape), cast(Dtype, str(value.dtype).removeprefix("torch.")))
        for name, value in evaluation.run(program).items()
    }
    name = None if operator.writes else f"s{len(program.steps)}"
    for _ in range(_ATTEMPTS_AT_A_STEP):
        with suppress(Invalid, DoesNotFit, IndexError):
            draw = Draw(rng, program, values, [operand])
            grown = draw.step(name, operator.name, operator.form(draw))
            evaluation.run(grown)
            return grown
    raise Invalid(f"{operator.name} does not fit")


def _is_constant(program: Program, first: Operator) -> bool:
    """Whether the last result is all zeros or all true, as a softmax of one value is. It would hide any fault."""
    last = evaluation.run(program)[program.steps[-1].result].detach().float()
    is_meant = "constant" in (first.kind, OPERATORS[program.steps[-1].operator].kind)
    return not is_meant and bool(((last == 0) | (last == 1)).all() and (last == last.flatten()[0]).all())


def with_outputs(program: Program) -> Program:
    """Return each value that no later step passes on. The others stay inside, where a compiler may fuse them."""
    return replace(program, outputs=tuple(dict.fromkeys(_outputs(program))))


def _outputs(program: Program) -> Iterator[str]:
    values = evaluation.run(program)
    for position, step in enumerate(program.steps):
        readers = [later for later in program.steps[position + 1 :] if step.result in later.operands]
        if all(_hides(later, values[step.result], values[later.result]) for later in readers):
            yield step.result
        if not step.name:  # What a write shows through is the first value in that memory.
            sharing = (
                s.name for s in program.steps if s.name and evaluation.shares(values[s.name], values[step.result])
            )
            yield from filter(None, [next(sharing, None)])


def _hides(step: Step, operand: torch.Tensor, result: torch.Tensor) -> bool:
    """Whether a small error in the operand is likely to leave no trace in the result."""
    is_coarser = operand.is_floating_point() and not result.is_floating_point()
    return is_coarser or OPERATORS[step.operator].kind in ("comparison", "constant", "normalisation", "rounding")
