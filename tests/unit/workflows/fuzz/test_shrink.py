from torchparity.check.outcome import Outcome
from torchparity.results.record import Stage, Status
from torchparity.workflows.fuzz.programs import evaluation, generator
from torchparity.workflows.fuzz.programs.program import Data, Input, Program, Step
from torchparity.workflows.fuzz.shrink import Shrinker

WRONG = Outcome(Status.FAIL_ACCURACY, Stage.COMPARE)


class FailsOn:
    """In place of a back end: a program fails if one operator reads the result of another."""

    def __init__(self, pair):
        self.pair = pair

    def check(self, program):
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
        program = generator.generate(5, number)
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
