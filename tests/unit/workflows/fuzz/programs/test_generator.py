import hashlib
import itertools
import math
import random
import runpy

import pytest
import torch

from torchparity.workflows.fuzz.programs import evaluation, generator, schedule, source, variation
from torchparity.workflows.fuzz.programs.builder import Builder
from torchparity.workflows.fuzz.programs.families import FAMILIES
from torchparity.workflows.fuzz.programs.operators import COMMON, KINDS, OPERATORS
from torchparity.workflows.fuzz.programs.program import CONDITIONS, UNUSUAL_DTYPES, Data, Input, Program, Step, join


@pytest.fixture(scope="module")
def programs():
    return [generator.around_pairs(0, number) for number in range(64)]


@pytest.fixture(scope="module")
def of_families():
    def some(family, turns):
        setting = next(setting for setting, count in enumerate(turns) if count)
        return [generator.of_family(family, random.Random(number), setting) for number in range(8)]

    return [program for name, family in FAMILIES.items() for program in some(name, family.turns)]


def scheduled(seed, number):
    chains = schedule.chains(seed, number, random.Random(f"{seed} {number}"))
    return [pair for chain in chains for pair in itertools.pairwise(chain)]


def memory(value):
    return (value.stride(), value.storage_offset()) if torch.is_tensor(value) else value


def program_of(values, *templates, dtype="float32", **flags):
    """A chain of steps on one vector. Each template starts with its operator's name and a colon."""
    steps, last = [], "x"
    for number, (operator, template) in enumerate(each.split(": ") for each in templates):
        steps.append(Step(None if OPERATORS[operator].writes else f"v{number}", operator, template, (last,)))
        last = steps[-1].result
    data = Data((len(values),), tuple(values))
    return Program((Input("x", dtype, (data, data)),), tuple(steps), (last,), **flags)


@pytest.mark.nightly
def test_a_seed_gives_the_same_programs_on_every_machine():
    """A change to the generator or its table changes this. It then belongs in the changelog."""
    programs = [generator.generate(0, number) for number in range(128)]
    text = "".join(source.target(program, "") for program in programs)
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == "dc0212fa2f8a"
    assert generator.generate(0, 77) == programs[77] != generator.generate(1, 77)


def test_the_file_of_a_program_builds_it(programs, of_families, tmp_path):
    for program in programs[::4] + of_families:
        (path := tmp_path / "program.py").write_text(source.target(program, "A program."))
        target = runpy.run_path(str(path))["build"]()
        for sample, arguments in enumerate([target.args, *target.more_inputs]):
            passed = evaluation.passed(program, sample)
            assert list(map(memory, arguments)) == list(map(memory, passed))
            outputs, values = target.module(*arguments), evaluation.run(program, sample)
            expected = [values[name] for name in program.outputs]
            torch.testing.assert_close(
                outputs if len(expected) > 1 else [outputs], expected, rtol=0, atol=0, equal_nan=True
            )
    assert any(program.dynamic_dims() for program in programs[::4])


def test_the_families_have_every_trait(of_families):
    more = [generator.of_family("reductions", random.Random(seed)) for seed in range(24)]
    traits = {trait for program in of_families + more for trait in program.traits}
    assert traits >= {*UNUSUAL_DTYPES, *CONDITIONS} - {"dynamic"}
    assert any(program.tests_guards for program in of_families)
    bytes_ = [each for program in of_families for each in program.inputs if each.dtype == "uint8"]
    assert max(value for each in bytes_ for value in each.data(0).values) == 255


def test_a_variation_is_another_valid_program(of_families):
    pairs = [(program, variation.varied(program, random.Random(0))) for program in of_families[::4]]
    assert sum(varied is not None for _, varied in pairs) > 0.8 * len(pairs)
    assert all(varied != program and evaluation.is_valid(varied) for program, varied in pairs if varied)


def test_joined_programs_do_not_touch_each_other(programs):
    together = join(programs[:16])
    values = evaluation.run(together)
    apart = [evaluation.run(program)[name] for program in programs[:16] for name in program.outputs]
    torch.testing.assert_close([values[name] for name in together.outputs], apart, rtol=0, atol=0)


def test_most_scheduled_pairs_are_built(programs):
    built = [pair in program.pairs() for number, program in enumerate(programs) for pair in scheduled(0, number)]
    assert sum(built) > 0.9 * len(built)


def test_every_pair_of_kinds_and_of_common_operators_has_its_turn():
    pairs = {pair for number in range(len(COMMON) ** 2 // schedule.PAIRS_IN_A_CHAIN) for pair in scheduled(3, number)}
    assert pairs >= {(first, second) for first in COMMON for second in COMMON}
    assert len({(OPERATORS[first].kind, OPERATORS[second].kind) for first, second in pairs}) == len(KINDS) ** 2


def test_every_operator_fits_some_value():
    def fits(operator, attempt):
        return generator._with_pair(random.Random(attempt), Program(), OPERATORS["clone"], operator).steps

    assert [name for name, each in OPERATORS.items() if not any(fits(each, attempt) for attempt in range(6))] == []


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (program_of([1, 2], "log: {0}.log()", "exp: {0}.exp()", "floor: {0}.floor()"), "sensitive"),
        (program_of([1, 2], "add: {0} + 1e-9", "sub: {0} - 1", "sign: {0}.sign()"), "sensitive"),
        (program_of([1, 1, 2], "argsort: {0}.argsort(0)"), "sensitive"),
        (program_of([1, 1, 2], "topk: {0}.topk(2, 0).values", has_gradients=True), "sensitive"),
        (program_of([-1, 2], "log: {0}.log()"), "not finite"),
        (program_of([1, 2], "unfold: {0}.repeat(2).unfold(0, 2, 1)", "neg_: {0}.neg_()"), "one place twice"),
        (program_of([1, 2], "reshape: {0}.reshape(-1)", "neg_: {0}.neg_()"), "may or may not be a view"),
        (program_of([1, 300], "to: {0}.to(torch.uint8)"), "does not fit"),
        (program_of([1, math.nan], "long: {0}.long()"), "does not fit"),
        (program_of([1, 2**30], "add: {0} + {0}", dtype="int32"), "does not fit"),
        (program_of([1, 2], "gt: {0} > -1", dtype="uint8"), "does not fit"),
        (program_of([1, -(2**31)], "floor_divide: {0} // -1", dtype="int32"), "overflows"),
        (program_of([-1, math.inf], "relu: {0}.relu()", "div: 1 / {0}"), "sign of a zero"),
        (program_of([1, 3], "add: {0} + 2**-12", "gt: {0} > 1", dtype="float16"), "sensitive"),
    ],
)
def test_a_program_with_several_right_answers_is_invalid(program, reason):
    with pytest.raises(evaluation.Invalid, match=reason):
        evaluation.check(program)


@pytest.mark.parametrize(
    "program",
    [
        program_of([1, 2.5], "mul: {0} * 2", "floor: {0}.floor()"),
        program_of([-1, 2], "relu: torch.relu({0})", "add: {0} + 1e-9", "log: {0}.log()"),
        program_of([1, 1, 2], "topk: {0}.topk(2, 0).values"),
        program_of([1, 255], "add: {0} + {0}", dtype="uint8"),
        program_of([1, 2**31], "int: {0}.int()", dtype="int64"),
        program_of([1, math.nan, -math.inf], "exp: {0}.exp()"),
    ],
)
def test_a_program_with_one_right_answer_is_valid(program):
    assert evaluation.is_valid(program)


@pytest.mark.parametrize(("keys", "is_valid"), [(3, True), (1, False)])
def test_attention_with_fewer_keys_than_values_is_never_run(keys, is_valid):
    builder = Builder(random.Random(0), Program(has_gradients=True))
    operands = [builder.argument((1, 2, rows, 2), "float32", strided=0) for rows in (2, keys, 3)]
    output = builder.step("attention", "F.scaled_dot_product_attention({0}, {1}, {2})", *operands)
    builder.returns(output)
    assert evaluation.is_valid(builder.program) == is_valid
