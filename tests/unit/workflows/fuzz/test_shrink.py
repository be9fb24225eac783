import math
from dataclasses import replace

import pytest

from torchparity.check.outcome import Outcome
from torchparity.results.record import Cause, Stage, Status
from torchparity.workflows.fuzz.programs import edits, evaluation, generator
from torchparity.workflows.fuzz.programs.program import Data, Input, Program, Step
from torchparity.workflows.fuzz.shrink import Shrinker

WRONG = Outcome(Status.FAIL_ACCURACY, Stage.COMPARE)


class FailsOn:
    """In place of a back end: a program fails if one operator reads the result of another."""

    def __init__(self, pair):
        self.pair = pair

    def check(self, program, form):
        assert evaluation.is_valid(program)
        return WRONG if self.pair in program.pairs() else Outcome(Status.PASS, Stage.COMPARE)


def shrunk(program, pair):
    shrinker = Shrinker(FailsOn(pair), program, WRONG)
    shrinker.operators()
    shrinker.shapes()
    return shrinker.program


def test_any_pair_of_a_program_is_shrunk_to_those_two_operators():
    sizes = []
    for number in range(0, 64, 3):
        program = generator.around_pairs(5, number)
        pair = sorted(program.pairs())[number % len(program.pairs())]
        small = shrunk(program, pair)
        assert pair in small.pairs() and not small.is_dynamic and not small.has_gradients
        sizes.append(len(small.steps))
    assert max(sizes) <= 3 and sizes.count(2) >= 0.8 * len(sizes)


def test_a_value_that_is_only_written_to_becomes_an_argument():
    data = Data((4,), (1, 2, 3, 4))
    steps = (
        Step("a", "slice", "{0}[1:]", ("x",)),
        Step("b", "exp", "{0}.exp()", ("a",)),
        Step(None, "add_", "{0}.add_({1})", ("b", "a")),
    )
    small = shrunk(Program((Input("x", "float32", (data, data)),), steps, ("b",)), ("slice", "add_"))
    assert small.operators == ["slice", "add_"]
    assert max(len(each.data(0).values) for each in small.inputs) <= 2


class FailsWith:
    """In place of a back end: a program fails if it has a trait. Joined programs are told apart by their outputs."""

    def __init__(self, trait):
        self.trait, self.checks = trait, 0

    def check(self, program, form):
        self.checks += 1
        parts = {number: edits.needed(replace(program, outputs=(name,))) for number, name in enumerate(program.outputs)}
        wrong = {f"out[{number}]": "1e+00" for number, part in parts.items() if self.trait in part.traits}
        if not wrong:
            return Outcome(Status.PASS, Stage.COMPARE)
        return replace(WRONG, cause=Cause(kind="wrong_output", differences=wrong))


@pytest.mark.parametrize("trait", ["float16", "nonfinite", "strided"])
def test_only_the_trait_that_a_fault_needs_is_left(trait):
    data = Data((3, 9), (math.inf, *range(26)), "transposed")
    steps = (Step("a", "abs", "{0}.abs()", ("x",)), Step("b", "flip", "{0}.flip(0)", ("a",)))
    program, checks = Program((Input("x", "float16", (data, data)),), steps, ("b",)), []
    for together in (1, 6):
        shrinker = Shrinker(FailsWith(trait), program, WRONG, together=together)
        shrinker.operators()
        assert shrinker.program.traits == [trait] and len(shrinker.program.steps) == 1
        checks.append(shrinker.checker.checks)
    assert checks[1] <= checks[0]
