"""A random program as data: its inputs with their values, and its steps as lines of Python."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

Dtype = Literal["float32", "float64", "int64", "int32", "bool"]
Shape = tuple[int, ...]

# In a program with dynamic shapes, an input's dimension of the first size has the second in the last sample.
DYNAMIC_SIZE, OTHER_SIZE = 7, 10
# This many programs in a row are alike in having dynamic shapes or gradients, so that they can be joined.
RUN_LENGTH = 16


@dataclass(frozen=True)
class Data:
    shape: Shape
    values: tuple[float, ...]


@dataclass(frozen=True)
class Input:
    """An argument, with a value for each sample, or a weight, with one value for all of them."""

    name: str
    dtype: Dtype
    samples: tuple[Data, ...]
    is_weight: bool = False

    def data(self, sample: int) -> Data:
        return self.samples[0 if self.is_weight else sample]

    @property
    def dynamic_dims(self) -> list[int]:
        sizes = zip(self.samples[0].shape, self.samples[-1].shape, strict=True)
        return [dim for dim, (first, last) in enumerate(sizes) if first != last]


@dataclass(frozen=True)
class Step:
    """One operator. In ``template``, ``{0}`` stands for the first operand. A write to that operand has no name."""

    name: str | None
    operator: str
    template: str
    operands: tuple[str, ...]

    @property
    def result(self) -> str:
        return self.name or self.operands[0]


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...] = ()
    steps: tuple[Step, ...] = ()
    outputs: tuple[str, ...] = ()
    is_dynamic: bool = False
    has_gradients: bool = False

    @property
    def sample_count(self) -> int:
        return 3 if self.is_dynamic else 2

    @property
    def arguments(self) -> list[Input]:
        return [each for each in self.inputs if not each.is_weight]

    @property
    def operators(self) -> list[str]:
        return [step.operator for step in self.steps]

    def dynamic_dims(self) -> dict[str, int]:
        return {each.name: dim for each in self.arguments for dim in each.dynamic_dims}

    def pairs(self) -> set[tuple[str, str]]:
        """Each two operators of which the second reads what the first made or wrote."""
        made_by: dict[str, str] = {}
        found = set()
        for step in self.steps:
            found |= {(made_by[name], step.operator) for name in step.operands if name in made_by}
            made_by[step.result] = step.operator
        return found

    def lines(self, weight_prefix: str = "") -> list[str]:
        """The steps as statements.

        Example:
            >>> Program(steps=(Step("b", "t", "{0}.t()", ("a",)), Step(None, "neg_", "{0}.neg_()", ("b",)))).lines()
            ['b = a.t()', 'b.neg_()']
        """
        spelled = {each.name: weight_prefix + each.name for each in self.inputs if each.is_weight}
        codes = (step.template.format(*(spelled.get(name, name) for name in step.operands)) for step in self.steps)
        return [f"{step.name} = {code}" if step.name else code for step, code in zip(self.steps, codes, strict=True)]

    def renamed(self, names: dict[str, str]) -> "Program":
        def each(old: Iterable[str]) -> tuple[str, ...]:
            return tuple(names.get(name, name) for name in old)

        inputs = tuple(replace(one, name=names.get(one.name, one.name)) for one in self.inputs)
        steps = tuple(
            replace(s, name=s.name and names.get(s.name, s.name), operands=each(s.operands)) for s in self.steps
        )
        return replace(self, inputs=inputs, steps=steps, outputs=tuple(dict.fromkeys(each(self.outputs))))

    def tidied(self, prefix: str = "") -> "Program":
        """Without unused inputs, and with the names ``x0``, ``w0`` and ``v0`` onwards."""
        used = {name for step in self.steps for name in step.operands} | set(self.outputs)
        kept = replace(self, inputs=tuple(each for each in self.inputs if each.name in used))
        groups = {
            "x": [each.name for each in kept.arguments],
            "w": [each.name for each in kept.inputs if each.is_weight],
            "v": [step.name for step in kept.steps if step.name],
        }
        names = {old: f"{prefix}{letter}{i}" for letter, group in groups.items() for i, old in enumerate(group)}
        return kept.renamed(names)


def prefix_of(position: int) -> str:
    return f"p{position}_"


def join(programs: Sequence[Program]) -> Program:
    """Programs side by side as one. Either all of them have dynamic shapes or none has."""
    if len(programs) == 1:
        return programs[0]
    parts = [program.tidied(prefix_of(position)) for position, program in enumerate(programs)]
    return replace(
        parts[0],
        inputs=tuple(each for part in parts for each in part.inputs),
        steps=tuple(step for part in parts for step in part.steps),
        outputs=tuple(name for part in parts for name in part.outputs),
    )
