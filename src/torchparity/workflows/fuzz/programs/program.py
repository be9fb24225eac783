"""A random program as data: its inputs with their values, and its steps as lines of Python."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

Dtype = Literal["float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
Layout = Literal["", "transposed", "reversed", "channels_last", "strided", "sliced", "expanded"]
Shape = tuple[int, ...]

# In a program with dynamic shapes, an input's dimension of the first size has the second in the last sample.
DYNAMIC_SIZE, OTHER_SIZE = 7, 10
# This many programs in a row are alike in having dynamic shapes or gradients, so that they can be joined.
RUN_LENGTH = 16
# What a program may need beyond its operators. All of these but the dtypes are conditions under which any step runs.
UNUSUAL_DTYPES = ("float64", "float16", "bfloat16", "int16", "int8", "uint8")
CONDITIONS = ("nonfinite", "strided", "shared", "number", "dynamic", "gradient", "partial_loss")
_UNUSUAL_DTYPE = re.compile(rf"torch\.({'|'.join(UNUSUAL_DTYPES)})")


@dataclass(frozen=True)
class Data:
    shape: Shape
    values: tuple[int | float, ...]
    layout: Layout = ""

    @property
    def view(self) -> str:
        """The code that follows a contiguous tensor of these values, to lay it out in memory."""
        rank = len(self.shape)
        views = {
            "transposed": ".mT.contiguous().mT" * (rank > 1),
            "reversed": ".transpose(0, -1).contiguous().transpose(0, -1)" * (rank > 1),
            "channels_last": ".contiguous(memory_format=torch.channels_last)" * (rank == 4),
            "strided": ".repeat_interleave(2, -1)[..., ::2]",
            "sliced": ".tile(2).chunk(2, -1)[1]",
            "expanded": f"[:1].clone().expand({self.shape})",
        }
        return views[self.layout] if self.layout and rank else ""


@dataclass(frozen=True)
class Input:
    """An argument, with a value for each sample, or a weight, with one value for all of them."""

    name: str
    dtype: Dtype
    samples: tuple[Data, ...]
    is_weight: bool = False
    is_number: bool = False  # It is passed as a Python number.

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
    # The caller takes this view of an argument, and passes both. With "later", the first call gets a view of a copy.
    by_caller: Literal["", "always", "later"] = ""

    @property
    def result(self) -> str:
        return self.name or self.operands[0]

    def view_in(self, sample: int) -> str:
        """The code with which the caller takes this view."""
        return self.template.format(self.operands[0] + ".clone()" * (self.by_caller == "later" and not sample))


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...] = ()
    steps: tuple[Step, ...] = ()
    outputs: tuple[str, ...] = ()
    is_dynamic: bool = False
    has_gradients: bool = False
    idle: tuple[str, ...] = ()  # the outputs that the loss does not use
    sample_count: int = 2
    family: str = field(default="", compare=False)

    @property
    def traits(self) -> list[str]:
        """Its unusual dtypes, and its conditions."""
        samples = [data for each in self.inputs for data in each.samples]
        templates = " ".join(step.template for step in self.steps)
        dtypes = {each.dtype for each in self.inputs if not each.is_number} | set(_UNUSUAL_DTYPE.findall(templates))
        holds = {
            "nonfinite": any(not math.isfinite(sum(data.values)) for data in samples),
            "strided": any(data.view for data in samples),
            "shared": any(step.by_caller for step in self.steps),
            "number": any(each.is_number for each in self.inputs),
            "dynamic": self.is_dynamic,
            "gradient": self.has_gradients,
            "partial_loss": self.has_gradients and bool(self.idle),
        }
        return [name for name in UNUSUAL_DTYPES if name in dtypes] + [name for name in CONDITIONS if holds[name]]

    @property
    def tests_guards(self) -> bool:
        """Whether a later call differs in a way that a compiler must notice. Beside another such, a miss is hidden."""
        has_new_strides = any(len({data.layout for data in each.samples}) > 1 for each in self.inputs)
        has_number = any(each.is_number for each in self.inputs)
        return has_new_strides or has_number or any(step.by_caller == "later" for step in self.steps)

    @property
    def setting(self) -> tuple[bool, bool, int]:
        """What programs must have in common to be joined."""
        return self.is_dynamic, self.has_gradients, self.sample_count

    @property
    def parameters(self) -> list[str]:
        return [*(each.name for each in self.arguments), *(step.result for step in self.steps if step.by_caller)]

    @property
    def loss_on(self) -> list[str]:
        """As ``Target`` takes it."""
        paths = [f"out[{number}]" for number, name in enumerate(self.outputs) if name not in self.idle]
        return paths if self.has_gradients and self.idle else []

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

    def lines(self, spelled: Mapping[str, str] = {}) -> list[str]:
        """The steps as statements. ``spelled`` has the code for the operands that are not plain names.

        Example:
            >>> Program(steps=(Step("b", "t", "{0}.t()", ("a",)), Step(None, "neg_", "{0}.neg_()", ("b",)))).lines()
            ['b = a.t()', 'b.neg_()']
        """
        codes = (step.template.format(*(spelled.get(name, name) for name in step.operands)) for step in self.steps)
        return [f"{step.name} = {code}" if step.name else code for step, code in zip(self.steps, codes, strict=True)]

    def renamed(self, names: dict[str, str]) -> "Program":
        def each(old: Iterable[str]) -> tuple[str, ...]:
            return tuple(names.get(name, name) for name in old)

        inputs = tuple(replace(one, name=names.get(one.name, one.name)) for one in self.inputs)
        steps = tuple(
            replace(s, name=s.name and names.get(s.name, s.name), operands=each(s.operands)) for s in self.steps
        )
        outputs = tuple(dict.fromkeys(each(self.outputs)))
        idle = tuple(name for name in outputs if name in each(self.idle) and self.has_gradients)
        return replace(self, inputs=inputs, steps=steps, outputs=outputs, idle=idle)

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
    """Programs side by side as one. They have one ``setting``."""
    if len(programs) == 1:
        return programs[0]
    parts = [program.tidied(prefix_of(position)) for position, program in enumerate(programs)]
    return replace(
        parts[0],
        inputs=tuple(each for part in parts for each in part.inputs),
        steps=tuple(step for part in parts for step in part.steps),
        outputs=tuple(name for part in parts for name in part.outputs),
        idle=tuple(name for part in parts for name in part.idle),
    )
