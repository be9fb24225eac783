"""Running a program in eager, to tell whether it is valid and stable enough for a difference to be a fault.

Stability is measured in float64, with the tolerance's own errors for float32 after each step. No decision then hangs on
the last bits of a processor's own ``exp`` or ``sum``, so a seed gives the same programs on every machine.
"""

import functools
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import CodeType
from typing import Any

import torch

from torchparity.comparisons.reference.noise import Errors, Noise
from torchparity.models import dispatch
from torchparity.workflows.fuzz.programs.defined import Defined, Invalid
from torchparity.workflows.fuzz.programs.operators import OPERATORS, VIEW_KINDS
from torchparity.workflows.fuzz.programs.program import Input, Program, Step

# The errors may move no output by more than this share of its largest value. The check would be too blunt otherwise.
_STABILITY_LIMITS = {torch.float32: 2e-5, torch.float16: 0.02, torch.bfloat16: 0.1}
_FLOAT_DTYPE = re.compile(r"torch\.(?:float32|float16|bfloat16)")
_LARGEST, _SMALLEST, _MOST_VALUES, _MOST_DIMS = 1e5, 1e-20, 20_000, 5
_NAMESPACE = {"torch": torch, "F": torch.nn.functional}

Tensors = dict[str, torch.Tensor]


@functools.lru_cache(maxsize=1024)
def tensor(each: Input, sample: int, in_float64: bool = False) -> torch.Tensor:
    """An input's values, contiguous. Callers copy it."""
    data = each.data(sample)
    dtype = torch.float64 if in_float64 and "float" in each.dtype else getattr(torch, each.dtype)
    return torch.tensor(data.values, dtype=dtype).reshape(data.shape)


def fresh(each: Input, sample: int, in_float64: bool = False) -> torch.Tensor:
    """A copy of an input, laid out in memory as it is passed."""
    copy, view = tensor(each, sample, in_float64).clone(), each.data(sample).view
    return eval(f"x{view}", _NAMESPACE, {"x": copy}) if view else copy


def passed(program: Program, sample: int) -> tuple[Any, ...]:
    """The arguments of one call."""
    values: dict[str, Any] = {each.name: fresh(each, sample) for each in program.arguments}
    for step, line in zip(program.steps, _lines(program, sample), strict=True):
        if step.by_caller:
            exec(_compiled(line), _NAMESPACE, values)
    values |= {each.name: values[each.name].item() for each in program.arguments if each.is_number}
    return tuple(values[name] for name in program.parameters)


def _lines(program: Program, sample: int) -> list[str]:
    """Here a Python number is kept as a tensor, like every other value."""
    lines = program.lines({each.name: f"{each.name}.item()" for each in program.inputs if each.is_number})
    pairs = zip(program.steps, lines, strict=True)
    return [f"{step.name} = {step.view_in(sample)}" if step.by_caller else line for step, line in pairs]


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
    values = {each.name: fresh(each, sample, in_float64) for each in program.inputs}
    for each in program.arguments if program.has_gradients else ():
        values[each.name].requires_grad_(values[each.name].is_floating_point() and not each.is_number)
    return values


def run(program: Program, sample: int = 0, with_gradients: bool = False, defined: Defined | None = None) -> Tensors:
    """Every value, as it is when the program ends."""
    with _running(in_float64=False):
        values = _start(program, sample, in_float64=False)
        frozen = [each.name for each in program.inputs if each.is_weight]
        for step, line in zip(program.steps, _lines(program, sample), strict=True):
            if not step.name:
                _check_write(step, values, frozen)
            # The least integer over -1 would kill this process, and so would attention with too few keys.
            may_crash = OPERATORS[step.operator].kind == "rounding" or "attention" in step.operator
            watcher = defined or (Defined() if may_crash else None)
            with watcher.watching() if watcher else nullcontext():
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
        exec("\n".join(_lines(program, 0)), _NAMESPACE, values)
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
    outputs = [values[name] for name in program.outputs if values[name].requires_grad and name not in program.idle]
    leaves = {each.name: values[each.name] for each in program.arguments if values[each.name].requires_grad}
    if not outputs:
        raise Invalid("no output has a gradient")
    weights = [_pattern_like(output, 99 + number).to(output.dtype) for number, output in enumerate(outputs)]
    found = torch.autograd.grad(outputs, list(leaves.values()), weights, allow_unused=True)
    return {f"gradient of {name}": each for name, each in zip(leaves, found, strict=True) if each is not None}


def _check_size(result: torch.Tensor, may_be_infinite: bool, limit: float) -> None:
    if result.is_floating_point():
        values = result.detach().nan_to_num(0, 0, 0) if may_be_infinite else result.detach()
        largest = float(values.abs().max())
        if not largest <= limit or 0 < largest < _SMALLEST:
            raise Invalid("a value is not finite, or is extreme")


def _in_float64(line: str) -> str:
    return _FLOAT_DTYPE.sub("torch.float64", line.replace(".float()", ".double()"))


def _compared(program: Program, values: Tensors) -> Tensors:
    return {name: values[name].detach() for name in (*program.outputs, *(each.name for each in program.arguments))}


def _outcome(program: Program, sample: int, way: int, precision: torch.dtype) -> Tensors:
    """With errors in one direction or the other, or for a ``way`` of 0 with none."""
    values = _start(program, sample, in_float64=True)
    errors = Errors(size=way, coarsest=precision, in_tails=True, spares_round_numbers=True)
    may_be_infinite = "nonfinite" in program.traits or any("torch.inf" in step.template for step in program.steps)
    noise = Noise(errors).watching if way else nullcontext
    for number, (step, line) in enumerate(zip(program.steps, _lines(program, sample), strict=True)):
        operator, operand = OPERATORS[step.operator], values[step.operands[0]]
        if step.operator == "argsort" and not operand.isfinite().all():
            raise Invalid("values that are not finite are often equal")
        if step.operator == "argsort" and not operand.is_floating_point():
            raise Invalid("integers are often equal")
        if way and operator.needs_distinct and operand.is_floating_point():
            # Equal values then change places, which shows if their order matters.
            largest = operand.detach().nan_to_num(0, 0, 0).abs().max()
            shift = errors.margin_of(precision) / 4 * largest.clamp(min=_SMALLEST)
            values[step.operands[0]] = operand + shift * _pattern_like(operand, number)
        with noise() if operator.kind not in VIEW_KINDS else nullcontext():
            exec(_compiled(_in_float64(line)), _NAMESPACE, values)
        values[step.operands[0]] = operand
        if operator.kind == "cast" and values[step.result].is_floating_point():
            values[step.result] = values[step.result].clone()  # Between float32 and float64 it would have been a copy.
        if not way:
            _check_size(values[step.result], may_be_infinite, 1e20 if operator.kind == "cast" else _LARGEST)
    return _compared(program, values) | (_gradients(program, values) if program.has_gradients else {})


def check(program: Program) -> None:
    """Raise ``Invalid`` unless every sample runs, and gives the same outputs whichever way the steps round."""
    for sample in range(program.sample_count):
        values = run(program, sample, defined=(defined := Defined()))
        if defined.is_exact and not program.has_gradients and "argsort" not in program.operators:
            continue
        limit = _STABILITY_LIMITS[defined.precision]
        with _running(in_float64=True):
            clean = _outcome(program, sample, 0, defined.precision)
            moved = [_outcome(program, sample, way, defined.precision) for way in (1, -1)]
        for name, value in (item for outcome in (*moved, _compared(program, values)) for item in outcome.items()):
            if not _is_close(value, clean[name], limit):
                raise Invalid(f"{name} is too sensitive to rounding")
        # Only now that all values are finite: where a window of max_pool holds no value, its backward corrupts memory.
        if program.has_gradients:
            if "nonfinite" in program.traits or not all(each.isfinite().all() for each in clean.values()):
                raise Invalid("a gradient means nothing where a value is not finite")
            run(program, sample, with_gradients=True)


def _is_close(moved: torch.Tensor, clean: torch.Tensor, limit: float) -> bool:
    if not clean.is_floating_point() or moved.shape != clean.shape:
        return torch.equal(moved, clean)
    largest = float(clean.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(moved.to(clean.dtype), clean, rtol=0, atol=limit * largest, equal_nan=True)


def is_valid(program: Program) -> bool:
    try:
        check(program)
    except Invalid:
        return False
    return True
