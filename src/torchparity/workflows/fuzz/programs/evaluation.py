"""Running a program in eager, to tell whether it is valid and stable enough for a difference to be a fault.

Stability is measured in float64, with the tolerance's own errors for float32 after each step. No decision then hangs on
the last bits of a processor's own ``exp`` or ``sum``, so a seed gives the same programs on every machine.
"""

import functools
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import CodeType
from typing import Any

import torch

from torchparity.comparisons.reference.noise import Errors, Noise
from torchparity.models import dispatch
from torchparity.workflows.fuzz.programs.operators import OPERATORS, VIEW_KINDS
from torchparity.workflows.fuzz.programs.program import Input, Program, Step

# The errors may move no output by more than this share of its largest value. The check would be too blunt otherwise.
_STABILITY_LIMIT = 2e-5
_LARGEST, _SMALLEST, _MOST_VALUES, _MOST_DIMS = 1e5, 1e-20, 2048, 5
_NAMESPACE = {"torch": torch, "F": torch.nn.functional}

Tensors = dict[str, torch.Tensor]


class Invalid(Exception):
    """A program fails in eager, or eager's answer is one of several right ones."""


@functools.lru_cache(maxsize=4096)
def tensor(each: Input, sample: int, in_float64: bool = False) -> torch.Tensor:
    """An input's value. Callers copy it."""
    data = each.data(sample)
    dtype = torch.float64 if in_float64 and each.dtype == "float32" else getattr(torch, each.dtype)
    return torch.tensor(data.values, dtype=dtype).reshape(data.shape)


@functools.lru_cache(maxsize=4096)
def _compiled(line: str) -> CodeType:
    return compile(line, "<program>", "exec")


@functools.cache
def _pattern() -> torch.Tensor:
    rng = random.Random(0)
    return torch.tensor(
        [rng.choice((-1, 1)) * (1 + rng.random()) / 2 for _ in range(2 * _MOST_VALUES)], dtype=torch.float64
    )


def _pattern_like(value: torch.Tensor, number: int) -> torch.Tensor:
    start = 37 * number % _MOST_VALUES
    return _pattern()[start : start + value.numel()].view(value.shape)


def shares(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


@contextmanager
def _running(in_float64: bool) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if in_float64 else torch.float32)
    try:
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("error")  # Among them: a write to an expanded tensor, and a variance of one value.
            yield
    except (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError, AssertionError, Warning) as error:
        raise Invalid(str(error)) from None
    finally:
        torch.set_default_dtype(before)


def _start(program: Program, sample: int, in_float64: bool) -> Tensors:
    values = {each.name: tensor(each, sample, in_float64).clone() for each in program.inputs}
    for each in program.arguments if program.has_gradients else ():
        values[each.name].requires_grad_(values[each.name].is_floating_point())
    return values


def run(program: Program, sample: int = 0, with_gradients: bool = False) -> Tensors:
    """Every value, as it is when the program ends."""
    with _running(in_float64=False):
        values = _start(program, sample, in_float64=False)
        frozen = [each.name for each in program.inputs if each.is_weight]
        for step, line in zip(program.steps, program.lines(), strict=True):
            if not step.name:
                _check_write(step, values, frozen)
            exec(_compiled(line), _NAMESPACE, values)
            result: Any = values[step.result]
            if (
                not isinstance(result, torch.Tensor)
                or not 0 < result.numel() <= _MOST_VALUES
                or result.dim() > _MOST_DIMS
            ):
                raise Invalid("the result is empty or too large")
            operator = OPERATORS[step.operator]
            if operator.may_copy or (operator.kind not in (*VIEW_KINDS, "write") and _aliases(step, values)):
                frozen += [step.operands[0], step.result]
        if with_gradients:
            _gradients(program, values)
        return values


def aten_operators(program: Program) -> list[str]:
    """The names of the operators that a valid program's steps reach."""
    values = _start(replace(program, has_gradients=False), 0, in_float64=False)
    with dispatch.recording() as seen:
        exec("\n".join(program.lines()), _NAMESPACE, values)
    return sorted({operator.overloadpacket.__name__ for operator in seen})


def _aliases(step: Step, values: Tensors) -> bool:
    return shares(values[step.result], values[step.operands[0]])


def _check_write(step: Step, values: Tensors, frozen: list[str]) -> None:
    target = values[step.result]
    if any(shares(values[name], target) for name in (*frozen, *step.operands[1:])):
        raise Invalid("it writes to a weight, to its own operand, or to what may or may not be a view")
    places = torch.arange(target.untyped_storage().nbytes() // target.element_size())
    if places.as_strided(target.shape, target.stride(), target.storage_offset()).unique().numel() < target.numel():
        raise Invalid("it writes to one place twice")


def _gradients(program: Program, values: Tensors) -> Tensors:
    outputs = [values[name] for name in program.outputs if values[name].requires_grad]
    leaves = {each.name: values[each.name] for each in program.arguments if values[each.name].requires_grad}
    if not outputs:
        raise Invalid("no output has a gradient")
    weights = [_pattern_like(output, 99 + number).to(output.dtype) for number, output in enumerate(outputs)]
    found = torch.autograd.grad(outputs, list(leaves.values()), weights, allow_unused=True)
    return {f"gradient of {name}": each for name, each in zip(leaves, found, strict=True) if each is not None}


def _check_size(result: torch.Tensor) -> None:
    largest = 1.0 if result.dtype == torch.bool else float(result.detach().abs().max())
    if not largest <= _LARGEST or 0 < largest < _SMALLEST:
        raise Invalid("a value is not finite, or is extreme")


def _outcome(program: Program, sample: int, way: int) -> Tensors:
    """With errors in one direction or the other, or for a ``way`` of 0 with none."""
    values = _start(program, sample, in_float64=True)
    errors = Errors(size=way, coarsest=torch.float32, in_tails=True, spares_round_numbers=True)
    noise = Noise(errors).watching if way else nullcontext
    for number, (step, line) in enumerate(zip(program.steps, program.lines(), strict=True)):
        operator, operand = OPERATORS[step.operator], values[step.operands[0]]
        if way and operator.needs_distinct:  # Equal values then change places, which shows if their order matters.
            if not operand.is_floating_point():
                raise Invalid("integers are often equal")
            shift = errors.margin_of(torch.float32) / 4 * operand.detach().abs().max().clamp(min=_SMALLEST)
            values[step.operands[0]] = operand + shift * _pattern_like(operand, number)
        with noise() if operator.kind not in VIEW_KINDS else nullcontext():
            exec(_compiled(line.replace(".float()", ".double()")), _NAMESPACE, values)
        values[step.operands[0]] = operand
        if operator.kind == "cast":
            values[step.result] = values[step.result].clone()  # Between float32 and float64 it would have been a copy.
        if not way:
            _check_size(values[step.result])
    checked = {name: values[name].detach() for name in (*program.outputs, *(each.name for each in program.arguments))}
    return checked | (_gradients(program, values) if program.has_gradients else {})


def check(program: Program) -> None:
    """Raise ``Invalid`` unless every sample runs, and gives the same outputs whichever way the steps round."""
    for sample in range(program.sample_count):
        run(program, sample)
        with _running(in_float64=True):
            clean = _outcome(program, sample, 0)
            for way in (1, -1):
                for name, moved in _outcome(program, sample, way).items():
                    if not _is_close(moved, clean[name]):
                        raise Invalid(f"{name} is too sensitive to rounding")
        # Only now that all values are finite: where a window of max_pool holds no value, its backward corrupts memory.
        if program.has_gradients:
            run(program, sample, with_gradients=True)


def _is_close(moved: torch.Tensor, clean: torch.Tensor) -> bool:
    if not clean.is_floating_point():
        return torch.equal(moved, clean)
    largest = float(clean.abs().max())
    return largest <= _LARGEST and float((moved - clean).abs().max()) <= _STABILITY_LIMIT * largest


def is_valid(program: Program) -> bool:
    try:
        check(program)
    except Invalid:
        return False
    return True
