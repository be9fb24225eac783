"""The random choices with which an operator is applied to a value: dimensions, constants and further operands."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

from torchparity.workflows.fuzz.programs.program import (
    DYNAMIC_SIZE,
    OTHER_SIZE,
    Data,
    Dtype,
    Input,
    Program,
    Shape,
    Step,
)

T = TypeVar("T")
Domain = Literal["any", "positive", "unit", "whole", "special"]

_SIZES = (1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 6, 8, 9)
# Around the widths of vector registers, where a kernel has a main loop and a tail.
_LONG_SIZES = (15, 16, 17, 31, 33)
# Around the widths of vectors of each dtype, and the sizes at which a compiler takes another kind of loop.
_EDGE_SIZES = (7, 8, 9, 12, 15, 16, 17, 31, 32, 33, 63, 65)
_HUGE_SIZES = (257, 257, 1025, 4097)
_MOST_VALUES, _MOST_WITH_EDGES = 400, 8400
_LARGE = (300, 2**15, 2**24 + 5, 2**31 - 1, 2**40, 2**55)
_SPECIALS = ((math.nan,), (math.inf, -math.inf), (-math.inf,), (math.nan, math.inf, -math.inf))
_NEUTRAL = (0, 1, -1, 0.0, 1.0, -1.0)
_ORDINARY = (2, 3, -2, -3, 5, 0.5, -0.5, 1.5, 2.0, 0.25, -2.5, 0.1)
_TINY = (1e-9, -1e-9, 1e-6, 1e-12, 1.000001, 0.9995)


class Value(NamedTuple):
    shape: Shape
    dtype: Dtype


class DoesNotFit(Exception):
    """An operator cannot be applied to this value."""


def random_shape(rng: random.Random, rank: int, is_dynamic: bool) -> Shape:
    while True:
        shape = [rng.choice(_SIZES) for _ in range(rank)]
        if shape and rng.random() < 0.15:
            shape[rng.choice((-1, -1, rng.randrange(rank)))] = rng.choice(_LONG_SIZES)
        if shape and rng.random() < (0.9 if is_dynamic else 0.15):
            shape[rng.choice((0, rng.randrange(rank)))] = DYNAMIC_SIZE
        if math.prod(shape) <= _MOST_VALUES:
            return tuple(shape)


def edge_shape(rng: random.Random, rank: int, is_dynamic: bool) -> Shape:
    """With one or two sizes around the width of a vector or a tile, in any of its dimensions."""
    while True:
        shape = [rng.choice((1, 2, 2, 3, 3, 5)) for _ in range(rank)]
        for dim in rng.sample(range(rank), min(rank, rng.choice((1, 2, 2)))):
            shape[dim] = rng.choice(_HUGE_SIZES if rng.random() < 0.1 else _EDGE_SIZES)
        if shape and is_dynamic:
            shape[rng.randrange(rank)] = DYNAMIC_SIZE
        if math.prod(shape) <= (_MOST_WITH_EDGES if max(shape, default=0) > _MOST_VALUES else 5 * _MOST_VALUES):
            return tuple(shape)


def _integers(rng: random.Random, count: int, dtype: Dtype, domain: Domain) -> list[float]:
    bits = int(dtype.rpartition("int")[2])
    least, most = (0, 2**bits - 1) if dtype == "uint8" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    if domain != "whole":
        return list(rng.choices(range(1 if domain in ("positive", "unit") else max(-9, least), 10), k=count))
    # In a wider type an overflow is undefined, so its values leave room for a few steps.
    if bits > 16:
        most = rng.choice([each for each in _LARGE if each <= most])
        least = -most - 1
    low, high = rng.choice([(least, most), (least, most), (1, most), (least, -1) if least else (most // 2, most)])
    return [rng.choice((low, high)) if rng.random() < 0.05 else rng.randint(low, high) for _ in range(count)]


def random_values(rng: random.Random, count: int, dtype: Dtype, domain: Domain) -> list[float]:
    """Floats are multiples of 1/64, so that sums are exact and print in full. Some are zeros, ties and halves."""
    if dtype == "bool":
        share = rng.choice((0.5, 0.02, 0.98)) if domain == "whole" else 0.5
        return [rng.random() < share for _ in range(count)]
    if "int" in dtype:
        return _integers(rng, count, dtype, domain)
    if domain == "special":
        specials, share = rng.choice(_SPECIALS), rng.choice((0.05, 0.3))
        values = [rng.choice(specials) if rng.random() < share else x for x in random_values(rng, count, dtype, "any")]
        values[rng.randrange(count)] = specials[0]
        return values
    if domain == "whole":
        domain = "any"
    low, high = {"any": (-200, 200), "positive": (16, 200), "unit": (4, 60)}[domain]
    step = 32 if domain != "unit" and rng.random() < 0.2 else 1
    return [value / 64 for value in rng.choices(range(-(-low // step) * step, high, step), k=count)]


def sample_shapes(program: Program, shape: Sequence[int], is_weight: bool) -> list[Shape]:
    dynamic = shape.index(DYNAMIC_SIZE) if DYNAMIC_SIZE in shape and program.is_dynamic else None
    resized = tuple(OTHER_SIZE if dim == dynamic else size for dim, size in enumerate(shape))
    return [tuple(shape), tuple(shape), resized][: 1 if is_weight else program.sample_count]


@dataclass
class Draw:
    """What the table of operators draws from. An operand is returned as its place in the step's template."""

    rng: random.Random
    program: Program
    values: Mapping[str, Value]
    operands: list[str]
    inputs: list[Input] = field(default_factory=list)
    usual: Domain = "any"  # of new operands for which any values will do
    x = "{0}"

    @property
    def shape(self) -> Shape:
        return self.values[self.operands[0]].shape

    @property
    def dtype(self) -> Dtype:
        return self.values[self.operands[0]].dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def dim(self) -> int:
        return self.pick(*range(-self.rank, self.rank))

    @cached_property
    def dim2(self) -> int:
        """Another dimension than ``dim``."""
        return self.pick(*(dim for dim in range(-self.rank, self.rank) if (dim - self.dim) % self.rank))

    @property
    def size(self) -> int:
        return self.shape[self.dim]

    def pick(self, *choices: T) -> T:
        if not choices:
            raise DoesNotFit
        return self.rng.choice(choices)

    def between(self, low: int, high: int) -> int:
        return self.pick(*range(low, high + 1))

    def flag(self) -> bool:
        return self.rng.random() < 0.5

    def maybe(self, *options: str) -> str:
        """Each of some keyword arguments, or not."""
        return "".join(f", {option}" for option in options if self.rng.random() < 0.4)

    def dims(self) -> str:
        """The arguments of a reduction."""
        several = f"({self.dim}, {self.dim2})" if self.rank > 1 else self.dim
        return f"{self.pick(self.dim, self.dim, several)}{self.maybe('keepdim=True')}"

    def number(self) -> float:
        return self.pick(*self.pick(_NEUTRAL, _ORDINARY, _ORDINARY, _ORDINARY, _TINY))

    def fill(self) -> float:
        """A number that the value's own dtype can hold."""
        return self.number() if "float" in self.dtype else self.pick(0, 1, 2, -3)

    def length(self, dim: int) -> str:
        """The size of a dimension, read from the value where shapes are dynamic."""
        return f"{self.x}.shape[{dim}]" if self.program.is_dynamic else str(self.shape[dim])

    def lengths(self) -> list[str]:
        return [self.length(dim) for dim in range(self.rank)]

    def divisor(self, size: int) -> int:
        return self.pick(*(each for each in range(1, size + 1) if size % each == 0))

    def position(self) -> int:
        return self.between(-self.size, self.size - 1)

    def at(self, index: object) -> str:
        """A subscript that applies ``index`` to the dimension ``dim``."""
        before = ["..."] if self.dim == -1 else [":"] * (self.dim % self.rank)
        return f"{self.x}[{', '.join([*before, str(index)])}]"

    def span(self) -> str:
        half = max(1, self.size // 2)
        return self.pick("1:", ":-1", "::2", "1::2", f":{half}", f"{-half}:", f"{half}:{self.size + 2}", ":", "::3")

    def along(self, size: int) -> Shape:
        """The value's shape with another size in the dimension ``dim``."""
        return tuple(size if dim == self.dim % self.rank else old for dim, old in enumerate(self.shape))

    def tensor(self, *shape: int, dtype: Dtype | None = None, domain: Domain = "any") -> str:
        """An earlier value of this shape and dtype, a new argument or a new weight."""
        wanted = Value(shape, dtype or self.dtype)
        earlier = [name for name, value in self.values.items() if value == wanted]
        if earlier and domain == "any" and self.rng.random() < (0.2 if earlier == self.operands[:1] else 0.5):
            return self._place(self.pick(*earlier))
        is_weight = self.rng.random() < 0.25 and not (self.program.is_dynamic and DYNAMIC_SIZE in shape)
        return self.new(shape, wanted.dtype, domain, is_weight)

    def same(self, domain: Domain = "any") -> str:
        return self.tensor(*self.shape, domain=domain)

    def broadcast_shape(self) -> Shape:
        if self.flag():
            return self.shape
        return tuple(self.pick(size, size, 1) for size in self.shape[self.between(0, self.rank) :])

    def other(self, domain: Domain = "any") -> str:
        """A second operand that may need broadcasting or promotion."""
        dtypes: tuple[Dtype, ...] = ("float32", "float32", "int64", "int32")
        if self.usual == "whole":
            dtypes += ("uint8", "int8", "int16", "bool", "float16", "float64")
        dtype = self.pick(*dtypes) if self.rng.random() < 0.15 else self.dtype
        return self.tensor(*self.broadcast_shape(), dtype=dtype, domain=domain)

    def operand(self, domain: Domain = "any") -> str:
        """A tensor or a Python number."""
        return self.other(domain) if self.rng.random() < 0.6 else str(self.number())

    def mask(self) -> str:
        return self.tensor(*self.broadcast_shape(), dtype="bool")

    def weight(self, *shape: int, domain: Domain = "any") -> str:
        return self.new(shape, self.dtype, domain, is_weight=self.rng.random() < 0.85)

    def optional(self, *shape: int) -> str:
        return self.weight(*shape) if self.rng.random() < 0.7 else "None"

    def indices(self, *shape: int, low: int = 0, high: int | None = None) -> str:
        """Positions in the dimension ``dim``, some of them repeated."""
        positions = range(low, self.size if high is None else high)
        is_weight = self.flag()
        shapes = sample_shapes(self.program, shape, is_weight)
        samples = (Data(each, tuple(self.rng.choices(positions, k=math.prod(each)))) for each in shapes)
        return self._add("int64", tuple(samples), is_weight)

    def distinct_indices(self, count: int, *, like: Shape | None = None) -> str:
        """Positions in ``dim`` of which none repeats along it, since the order of writes to one place is open."""
        shape, dim = like or (count,), self.dim % self.rank if like else 0
        inner = math.prod(shape[dim + 1 :])
        rows = [self.rng.sample(range(self.size), count) for _ in range(math.prod(shape) // count)]
        flat = (rows[i // (inner * count) * inner + i % inner][i // inner % count] for i in range(math.prod(shape)))
        return self._add("int64", (Data(shape, tuple(flat)),), is_weight=True)

    def new(self, shape: Shape, dtype: Dtype, domain: Domain, is_weight: bool) -> str:
        shapes = sample_shapes(self.program, shape, is_weight)
        if domain == "any" and not is_weight:
            domain = self.usual
        samples = (Data(each, tuple(random_values(self.rng, math.prod(each), dtype, domain))) for each in shapes)
        return self._add(dtype, tuple(samples), is_weight)

    def step(self, name: str | None, operator: str, template: str) -> Program:
        """The program with a further step. Operands that were drawn and then not used are left out."""
        used = [operand for place, operand in enumerate(self.operands) if f"{{{place}}}" in template]
        template = template.format(*(f"{{{used.index(each)}}}" if each in used else "" for each in self.operands))
        steps = (*self.program.steps, Step(name, operator, template, tuple(used)))
        return replace(self.program, inputs=(*self.program.inputs, *self.inputs), steps=steps)

    def _add(self, dtype: Dtype, samples: tuple[Data, ...], is_weight: bool) -> str:
        name = f"i{len(self.program.inputs) + len(self.inputs)}"
        self.inputs.append(Input(name, dtype, samples, is_weight))
        return self._place(name)

    def _place(self, name: str) -> str:
        if name not in self.operands:
            self.operands.append(name)
        return f"{{{self.operands.index(name)}}}"
