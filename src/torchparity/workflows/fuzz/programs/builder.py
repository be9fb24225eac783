"""Growing a program, step by step."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, TypeVar, cast

import torch

from torchparity.workflows.fuzz.programs import evaluation
from torchparity.workflows.fuzz.programs.defined import Invalid
from torchparity.workflows.fuzz.programs.draw import DoesNotFit, Domain, Draw, Value, edge_shape
from torchparity.workflows.fuzz.programs.operators import OPERATORS
from torchparity.workflows.fuzz.programs.operators.entry import Operator
from torchparity.workflows.fuzz.programs.program import Data, Dtype, Input, Layout, Program, Shape, Step

T = TypeVar("T")
LAYOUTS: tuple[Layout, ...] = ("transposed", "reversed", "channels_last", "strided", "sliced", "expanded")
_ATTEMPTS_AT_A_STEP = 3


def values_of(program: Program) -> dict[str, Value]:
    """Those that are tensors."""
    numbers = {each.name for each in program.inputs if each.is_number}
    return {
        name: Value(tuple(value.shape), cast(Dtype, str(value.dtype).removeprefix("torch.")))
        for name, value in evaluation.run(program).items()
        if name not in numbers
    }


def with_step(rng: random.Random, program: Program, operator: Operator, operand: str, usual: Domain = "any") -> Program:
    values = values_of(program)
    name = None if operator.writes else f"s{len(program.steps)}"
    for _ in range(_ATTEMPTS_AT_A_STEP):
        with suppress(Invalid, DoesNotFit, IndexError):
            draw = Draw(rng, program, values, [operand], usual=usual)
            grown = draw.step(name, operator.name, operator.form(draw))
            evaluation.run(grown)
            return grown
    raise Invalid(f"{operator.name} does not fit")


def with_outputs(program: Program, *, and_hidden: bool = False) -> Program:
    """Return each value that no later step reads. The others stay inside, where a compiler may fuse or rewrite them.

    ``and_hidden`` adds those whose errors the later steps would hide.
    """
    return replace(program, outputs=tuple(dict.fromkeys(_outputs(program, and_hidden))))


def _outputs(program: Program, and_hidden: bool) -> Iterator[str]:
    values = evaluation.run(program)
    for position, step in enumerate(program.steps):
        readers = [later for later in program.steps[position + 1 :] if step.result in later.operands]
        if all(and_hidden and _hides(later, values[step.result], values[later.result]) for later in readers):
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


@dataclass
class Builder:
    """What the families of programs are written with. A method that adds a value returns its name."""

    rng: random.Random
    program: Program
    usual: Domain = "any"  # of new arguments

    def pick(self, *choices: T) -> T:
        return self.rng.choice(choices)

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def shape(self, *ranks: int) -> Shape:
        return edge_shape(self.rng, self.pick(*ranks), self.program.is_dynamic)

    def value(self, name: str) -> Value:
        return values_of(self.program)[name]

    def argument(self, shape: Shape, dtype: Dtype, domain: Domain = "any", *, strided: float = 0.25) -> str:
        """``strided`` is the chance that it is not contiguous."""
        draw = Draw(self.rng, self.program, {}, [], usual=self.usual)
        draw.new(shape, dtype, domain, is_weight=False)
        layout: Layout = self.pick(*LAYOUTS) if self.chance(strided) else ""
        return self.add(
            replace(draw.inputs[0], samples=tuple(replace(x, layout=layout) for x in draw.inputs[0].samples))
        )

    def number(self, choices: Sequence[float]) -> str:
        """A Python number that is another in each call."""
        values = self.rng.sample(choices, self.program.sample_count)
        dtype: Dtype = "int64" if isinstance(choices[0], int) else "float64"
        return self.add(Input("", dtype, tuple(Data((), (value,)) for value in values), is_number=True))

    def add(self, each: Input) -> str:
        each = replace(each, name=f"i{len(self.program.inputs)}")
        self.program = replace(self.program, inputs=(*self.program.inputs, each))
        return each.name

    def step(self, operator: str, template: str, *operands: str, by_caller: Literal["", "always", "later"] = "") -> str:
        """A step with the given code. It is filed under ``operator``."""
        name = None if OPERATORS[operator].writes else f"s{len(self.program.steps)}"
        step = Step(name, operator, template, operands, by_caller)
        self.program = replace(self.program, steps=(*self.program.steps, step))
        return step.result

    def apply(self, operators: Sequence[str], operand: str) -> str:
        """One of these operators, with arguments that the table draws."""
        for name in self.rng.choices(operators, k=4):
            with suppress(Invalid):
                self.program = with_step(self.rng, self.program, OPERATORS[name], operand, self.usual)
                return self.program.steps[-1].result
        raise Invalid("none of the operators fits")

    def returns(self, *names: str) -> None:
        """These are outputs, though later steps read them."""
        self.program = replace(self.program, outputs=(*self.program.outputs, *names))

    def finished(self) -> Program:
        """Raises ``Invalid``."""
        program = replace(self.program, outputs=(*self.program.outputs, *with_outputs(self.program).outputs)).tidied()
        if not program.arguments or (program.is_dynamic and not program.dynamic_dims()):
            raise Invalid("it has no argument to vary")
        evaluation.check(program)
        return program
