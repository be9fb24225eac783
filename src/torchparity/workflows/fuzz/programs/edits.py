"""Ways to make a program smaller. The result may be invalid, which the caller finds out by running it."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, cast

import torch

from torchparity.workflows.fuzz.programs import evaluation
from torchparity.workflows.fuzz.programs.builder import with_outputs
from torchparity.workflows.fuzz.programs.defined import Invalid
from torchparity.workflows.fuzz.programs.operators import OPERATORS, VIEW_KINDS
from torchparity.workflows.fuzz.programs.program import (
    DYNAMIC_SIZE,
    OTHER_SIZE,
    UNUSUAL_DTYPES,
    Data,
    Dtype,
    Input,
    Layout,
    Program,
    Step,
)

_KEYWORD = re.compile(r", \w+=(\([^()]*\)|[^,()]+)")


def needed(program: Program) -> Program:
    """Without the steps that no output depends on. A write counts if it goes to memory that is needed."""
    values, live, kept = evaluation.run(program), set(program.outputs), list[Step]()
    for step in reversed(program.steps):
        is_seen = not step.name and any(evaluation.shares(values[step.result], values[name]) for name in live)
        if is_seen or step.name in live:
            kept.insert(0, step)
            live |= set(step.operands)
    return replace(program, steps=tuple(kept)).tidied()


def without(program: Program, is_unwanted: Callable[[int], bool]) -> Program:
    """Without the steps at some positions, and without those that read their results."""
    gone, kept = set[str | None](), []
    for position, step in enumerate(program.steps):
        if is_unwanted(position) or gone & set(step.operands):
            gone.add(step.name)
        else:
            kept.append(step)
    rest = with_outputs(replace(program, steps=tuple(kept)))
    return replace(rest, outputs=(*(name for name in program.outputs if name not in gone), *rest.outputs)).tidied()


def slices(program: Program) -> Iterator[Program]:
    """Each value with what it depends on, the shortest first, and then the program less each output."""
    parts = []
    for end in range(1, len(program.steps) + 1):
        start = with_outputs(replace(program, steps=program.steps[:end]))
        names = start.outputs if end == len(program.steps) or not start.steps[-1].name else [start.steps[-1].result]
        parts += [needed(replace(start, outputs=(name,))) for name in names]
    yield from sorted(dict.fromkeys(parts), key=lambda part: len(part.steps))
    for name in program.outputs if len(program.outputs) > 1 else ():
        yield needed(replace(program, outputs=tuple(other for other in program.outputs if other != name)))


def _data(value: torch.Tensor) -> Data:
    return Data(tuple(value.shape), tuple(value.detach().flatten().tolist()))


def as_argument(program: Program, name: str, end: int, is_rounded: bool) -> Input:
    """A value as it is before the step at ``end``, in the form of an argument."""
    start = replace(program, steps=program.steps[:end])
    values = [evaluation.run(start, sample)[name].detach() for sample in range(program.sample_count)]
    if is_rounded and values[0].is_floating_point():
        values = [(value * 64).round() / 64 + 0 for value in values]
    resized = [sizes for sizes in zip(values[0].shape, values[-1].shape, strict=False) if sizes[0] != sizes[1]]
    if values[0].dim() != values[-1].dim() or resized not in ([], [(DYNAMIC_SIZE, OTHER_SIZE)]):
        raise Invalid("its shape follows from the dynamic size in a way that an argument's cannot")
    return Input(name, cast(Dtype, str(values[0].dtype).removeprefix("torch.")), tuple(map(_data, values)))


def alone(program: Program, position: int) -> Program:
    """One step, with the values that it reads as arguments."""
    step, inputs = program.steps[position], {each.name: each for each in program.inputs}
    own = [inputs.get(name) or as_argument(program, name, position, is_rounded=False) for name in step.operands]
    copy = () if step.name else (Step("copy", "clone", "{0}.clone()", step.operands[:1]),)
    step = replace(step, operands=("copy", *step.operands[1:])) if copy else replace(step, by_caller="")
    return replace(program, inputs=tuple(own), steps=(*copy, step), outputs=(step.result,)).tidied()


def cut(program: Program, position: int, is_rounded: bool) -> Program:
    """With a step's result as an argument. A write is left out."""
    step, rest = program.steps[position], (*program.steps[:position], *program.steps[position + 1 :])
    new = (as_argument(program, step.name, position + 1, is_rounded),) if step.name else ()
    is_written = any(not later.name for later in program.steps[position + 1 :])
    outputs = tuple(name for name in program.outputs if name != step.name or is_written)
    return needed(replace(program, inputs=(*program.inputs, *new), steps=rest, outputs=outputs))


def bypassed(program: Program, position: int, operand: str) -> Program:
    """With one of a step's operands in place of its result."""
    rest = replace(program, steps=(*program.steps[:position], *program.steps[position + 1 :]))
    return needed(rest.renamed({program.steps[position].result: operand}))


def with_step(program: Program, position: int, step: Step) -> Program:
    return needed(replace(program, steps=(*program.steps[:position], step, *program.steps[position + 1 :])))


def plainer(step: Step) -> Iterator[Step]:
    """The plainest operators that could stand in for a step. If the fault stays, the step was not its cause."""
    if step.by_caller:
        return
    if not step.name:
        forms = {"neg_": "{0}.neg_()"}
    else:
        is_view = OPERATORS[step.operator].kind in VIEW_KINDS
        forms = {"neg": "{0}.neg()", "mul": "{0} * 1.5"} | ({"unsqueeze": "{0}.unsqueeze(0)"} if is_view else {})
    for operator, template in forms.items():
        if template == step.template:
            return
        yield Step(step.name, operator, template, step.operands[:1])


def fewer_keywords(step: Step) -> Iterator[Step]:
    for match in _KEYWORD.finditer(step.template):
        if "{" not in match[0]:
            yield replace(step, template=step.template[: match.start()] + step.template[match.end() :])


def static(program: Program, samples: tuple[int, int] = (0, 1)) -> Program:
    inputs = tuple(x if x.is_weight else replace(x, samples=tuple(map(x.data, samples))) for x in program.inputs)
    return replace(program, inputs=inputs, is_dynamic=False, sample_count=2)


def _changed(each: Input, change: Callable[..., torch.Tensor], *arguments: object) -> Input:
    changed = (_data(change(evaluation.tensor(each, i), *arguments)) for i in range(len(each.samples)))
    samples = (replace(new, layout=old.layout) for new, old in zip(changed, each.samples, strict=True))
    return replace(each, samples=tuple(samples))


def with_inputs(program: Program, change: Callable[[Input], Input]) -> Program:
    return replace(program, inputs=tuple(map(change, program.inputs)))


def with_layout(each: Input, layout: Layout) -> Input:
    return replace(each, samples=tuple(replace(data, layout=layout) for data in each.samples))


def with_dtype(program: Program, old: str, new: Dtype) -> Program:
    """Wherever it is an input's, or is named in a step."""

    def cast_input(each: Input) -> Input:
        if each.dtype != old or each.is_number:
            return each
        return replace(_changed(each, torch.Tensor.to, getattr(torch, new)), dtype=new)

    steps = (replace(step, template=step.template.replace(f"torch.{old}", f"torch.{new}")) for step in program.steps)
    return replace(with_inputs(program, cast_input), steps=tuple(steps))


def with_constant_numbers(program: Program, sample: int = 0) -> Program:
    """With each Python number written into the code, as an export takes it."""
    numbers = {each.name: evaluation.tensor(each, sample).item() for each in program.inputs if each.is_number}
    steps = []
    for step in program.steps:
        tensors = [name for name in step.operands if name not in numbers]
        places = (f"({numbers[name]})" if name in numbers else f"{{{tensors.index(name)}}}" for name in step.operands)
        steps.append(replace(step, template=step.template.format(*places), operands=tuple(tensors)))
    return replace(program, steps=tuple(steps)).tidied()


def with_views_taken(program: Program, by_caller: Literal["", "always"]) -> Program:
    return replace(program, steps=tuple(replace(s, by_caller=by_caller) if s.by_caller else s for s in program.steps))


def fewer_traits(program: Program) -> Iterator[Program]:
    """Each without one thing that is unusual about it. What cannot be taken away is what a fault needs."""
    traits = program.traits
    yield replace(program, has_gradients=False, idle=())
    yield replace(program, idle=())
    if program.is_dynamic:
        yield static(program)
        yield static(program, samples=(2, 2))
    if "number" in traits:
        yield from (with_constant_numbers(program, sample) for sample in range(program.sample_count))
    yield with_inputs(program, lambda each: with_layout(each, ""))
    yield with_inputs(program, lambda each: with_layout(each, each.samples[-1].layout))
    yield with_views_taken(program, "")
    yield with_views_taken(program, "always")
    if "nonfinite" in traits:
        yield with_inputs(program, lambda each: _changed(each, torch.nan_to_num, 1.0, 3.0, -3.0))
    for dtype in (name for name in UNUSUAL_DTYPES if name in traits):
        yield with_dtype(program, dtype, "float32" if "float" in dtype else "int64")


def _narrowed(each: Input, dims: list[int], size: int) -> Input:
    kept = [dim for dim in dims if dim not in each.dynamic_dims]
    return _changed(each, lambda x: x[tuple(slice(size if dim in kept else None) for dim in range(x.dim()))])


def smaller_shapes(program: Program) -> Iterator[Program]:
    """With most sizes at 2, then with a size made smaller wherever it occurs, in one place, or left out."""
    shapes = [each.samples[0].shape for each in program.inputs]
    for kept in (None, *range(max(map(len, shapes)))):  # Few faults need more than one long dimension.
        others = [[dim for dim in range(len(shape)) if len(shape) - 1 - dim != kept] for shape in shapes]
        yield replace(program, inputs=tuple(map(_narrowed, program.inputs, others, itertools.repeat(2))))
    for old in sorted({size for shape in shapes for size in shape}, reverse=True):
        for new in (size for size in dict.fromkeys((1, 2, 4, 9, 17, old // 2, old - 1)) if 0 < size < old):
            dims = [[dim for dim, size in enumerate(shape) if size == old] for shape in shapes]
            inputs = tuple(_narrowed(each, own, new) for each, own in zip(program.inputs, dims, strict=True))
            indices = tuple(
                _changed(x, torch.remainder, new) if x.dtype == "int64" and not x.is_number else x for x in inputs
            )
            literal = re.compile(rf"(?<![\w.{{]){old}(?![\w.}}])")
            steps = tuple(replace(step, template=literal.sub(str(new), step.template)) for step in program.steps)
            variants = (replace(program, inputs=i, steps=s) for i in (inputs, indices) for s in (program.steps, steps))
            yield from [variant for variant in variants if evaluation.is_valid(variant)][:1]
    for place, (each, shape) in enumerate(zip(program.inputs, shapes, strict=True)):
        for dim, new in ((dim, new) for dim, size in enumerate(shape) for new in (1, 2) if new < size):
            inputs = (*program.inputs[:place], _narrowed(each, [dim], new), *program.inputs[place + 1 :])
            yield replace(program, inputs=inputs)
    rank = max(map(len, shapes))
    for dim in (0, -1) if rank > 1 else ():
        squeezed = (_changed(x, torch.squeeze, dim) if len(x.data(0).shape) == rank else x for x in program.inputs)
        yield replace(program, inputs=tuple(squeezed))
