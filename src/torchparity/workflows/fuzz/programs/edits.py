"""Ways to make a program smaller. The result may be invalid, which the caller finds out by running it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

import torch

from torchparity.workflows.fuzz.programs import evaluation
from torchparity.workflows.fuzz.programs.evaluation import Invalid
from torchparity.workflows.fuzz.programs.generator import with_outputs
from torchparity.workflows.fuzz.programs.operators import OPERATORS, VIEW_KINDS
from torchparity.workflows.fuzz.programs.program import DYNAMIC_SIZE, OTHER_SIZE, Data, Dtype, Input, Program, Step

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
    return with_outputs(replace(program, steps=tuple(kept))).tidied()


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
    step = replace(step, operands=("copy", *step.operands[1:])) if copy else step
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
    return replace(program, inputs=inputs, is_dynamic=False)


def _changed(each: Input, change: Callable[..., torch.Tensor], *arguments: int) -> Input:
    return replace(
        each, samples=tuple(_data(change(evaluation.tensor(each, i), *arguments)) for i in range(len(each.samples)))
    )


def _narrowed(each: Input, dims: list[int], size: int) -> Input:
    kept = [dim for dim in dims if dim not in each.dynamic_dims]
    return _changed(each, lambda x: x[tuple(slice(size if dim in kept else None) for dim in range(x.dim()))])


def smaller_shapes(program: Program) -> Iterator[Program]:
    """With a size made smaller wherever it occurs, then in one place, and then with fewer dimensions."""
    shapes = [each.samples[0].shape for each in program.inputs]
    for old in sorted({size for shape in shapes for size in shape}, reverse=True):
        for new in (size for size in dict.fromkeys((1, 2, 3, 4, old // 2, old - 1)) if 0 < size < old):
            dims = [[dim for dim, size in enumerate(shape) if size == old] for shape in shapes]
            inputs = tuple(_narrowed(each, own, new) for each, own in zip(program.inputs, dims, strict=True))
            indices = tuple(_changed(x, torch.remainder, new) if x.dtype == "int64" else x for x in inputs)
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
