"""Making program number ``i`` of a seed."""

import itertools
import random
from contextlib import suppress
from dataclasses import replace

from torchparity.workflows.fuzz.programs import evaluation, schedule
from torchparity.workflows.fuzz.programs.builder import Builder, with_outputs, with_step
from torchparity.workflows.fuzz.programs.defined import Invalid
from torchparity.workflows.fuzz.programs.draw import Draw, random_shape
from torchparity.workflows.fuzz.programs.families import FAMILIES
from torchparity.workflows.fuzz.programs.operators import OPERATORS
from torchparity.workflows.fuzz.programs.operators.entry import Operator
from torchparity.workflows.fuzz.programs.program import RUN_LENGTH, Program

PAIRS = "pairs of operators"
_ATTEMPTS, _ATTEMPTS_ON_EARLIER_VALUES, _ATTEMPTS_AT_A_FAMILY = 10, 1, 40
# Of this many runs of programs, the last is built around pairs of operators, and the others come from the families.
_RUNS_IN_A_ROUND = 3
_FIXED, _DYNAMIC, _GRADIENTS = range(3)
_SETTINGS_OF_PAIRS = (_FIXED, _DYNAMIC, _FIXED, _GRADIENTS)
_SETTINGS_OF_FAMILIES = (_FIXED, _FIXED, _FIXED, _DYNAMIC, _FIXED, _FIXED, _FIXED, _GRADIENTS)


def generate(seed: int, number: int) -> Program:
    run, offset = divmod(number, RUN_LENGTH)
    rounds, turn = divmod(run, _RUNS_IN_A_ROUND)
    if turn == _RUNS_IN_A_ROUND - 1:
        return around_pairs(seed, rounds * RUN_LENGTH + offset)
    run -= rounds
    setting = _SETTINGS_OF_FAMILIES[run % len(_SETTINGS_OF_FAMILIES)]
    turns = [name for name, family in FAMILIES.items() for _ in range(family.turns[setting])]
    cycle, place = divmod(run * RUN_LENGTH + offset, len(turns))
    family = random.Random(f"{seed} {setting} {cycle}").sample(turns, len(turns))[place]
    return of_family(family, random.Random(f"{seed} {number} {family}"), setting) or around_pairs(seed, number, setting)


def _empty(family: str, setting: int) -> Program:
    is_dynamic = setting == _DYNAMIC
    return Program(
        is_dynamic=is_dynamic, has_gradients=setting == _GRADIENTS, sample_count=2 + is_dynamic, family=family
    )


def of_family(family: str, rng: random.Random, setting: int = _FIXED) -> Program | None:
    for _ in range(_ATTEMPTS_AT_A_FAMILY):
        builder = Builder(rng, _empty(family, setting))
        with suppress(Invalid):
            FAMILIES[family].write(builder)
            return builder.finished()
    return None


def around_pairs(seed: int, number: int, setting: int | None = None) -> Program:
    """``number`` counts only the programs of this sort."""
    rng = random.Random(f"{seed} {number}")
    if setting is None:
        setting = _SETTINGS_OF_PAIRS[number // RUN_LENGTH % len(_SETTINGS_OF_PAIRS)]
    program = _empty(PAIRS, setting)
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
            grown = with_step(rng, program, operator, program.steps[-1].result)
            if operator.writes or not _is_constant(grown, operator):
                evaluation.check(grown := with_outputs(grown, and_hidden=True))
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
            grown = with_step(rng, grown, first, start)
            grown = with_step(rng, grown, second, grown.steps[-1].result)
            if not second.writes and not first.writes and attempt < _ATTEMPTS / 2 and _is_constant(grown, first):
                continue
            evaluation.check(grown := with_outputs(grown, and_hidden=True))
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
        grown = with_step(rng, grown, OPERATORS[rng.choice(("clone", "clone", "abs", "add", "mul"))], name)
        name = grown.steps[-1].result
    return grown, name


def _is_constant(program: Program, first: Operator) -> bool:
    """Whether the last result is all zeros or all true, as a softmax of one value is. It would hide any fault."""
    last = evaluation.run(program)[program.steps[-1].result].detach().float()
    is_meant = "constant" in (first.kind, OPERATORS[program.steps[-1].operator].kind)
    return not is_meant and bool(((last == 0) | (last == 1)).all() and (last == last.flatten()[0]).all())
