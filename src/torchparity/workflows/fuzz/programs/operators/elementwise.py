"""Operators that work on each value by itself."""

from torchparity.workflows.fuzz.programs.draw import Draw
from torchparity.workflows.fuzz.programs.operators.entry import (
    ANY,
    INTEGER,
    NUMBER,
    Form,
    calls,
    group,
    methods,
)


def _infix(symbol: str) -> Form:
    def form(d: Draw) -> str:
        other = d.operand()
        other = f"({other})" if other.startswith("-") else other
        return d.pick(f"{d.x} {symbol} {other}", f"{d.x} {symbol} {other}", f"{other} {symbol} {d.x}")

    return form


def bounds(d: Draw) -> str:
    low, high = d.pick(-1, 0, -0.5, 1, -2), d.pick(0, 1, 2, 0.5, 6, -1)
    return d.pick(f"{low}, {high}", f"{low}, {high}", f"min={low}", f"max={high}")


def _divisor(d: Draw) -> str:
    return d.other("positive") if d.flag() else str(d.pick(2, 3, -2, -3, 1, -1, 0.5, 1.5))


def _mode(d: Draw) -> str:
    return f"rounding_mode={d.pick('floor', 'trunc')!r}"


_ARITHMETIC: dict[str, Form] = {
    "add": _infix("+"),
    "sub": _infix("-"),
    "mul": _infix("*"),
    "square": lambda d: f"{d.x}.square()",
    "add_scaled": lambda d: f"torch.{d.pick('add', 'sub')}({d.x}, {d.operand()}, alpha={d.pick(2, -1, 0, 3)})",
    "rsub": lambda d: f"torch.rsub({d.x}, {d.operand()}{d.maybe('alpha=2')})",
    "addcmul": lambda d: f"torch.addcmul({d.x}, {d.other()}, {d.other()}{d.maybe('value=2')})",
}
_DIVISION: dict[str, Form] = {
    "div": lambda d: d.pick(f"{d.x} / {_divisor(d)}", f"{d.x} / {d.number()}", f"{d.number()} / {d.x}"),
    "pow": lambda d: d.pick(f"{d.x} ** {d.pick(2, 2, 3, 1, 0, 0.5, -1, -2, 2.0, 1.0)}", f"{d.pick(2, 0.5)} ** {d.x}"),
    "lerp": lambda d: f"torch.lerp({d.x}, {d.same()}, {d.pick(0, 1, 0.25, 0.75, 1.5)})",
    "addcdiv": lambda d: f"torch.addcdiv({d.x}, {d.other()}, {d.same('positive')}{d.maybe('value=0.5')})",
    **calls("torch", "atan2 hypot logaddexp xlogy", lambda d: d.same("positive")),
}
_REMAINDERS: dict[str, Form] = {
    "floor_divide": lambda d: f"{d.x} // {_divisor(d)}",
    "div_rounded": lambda d: f"torch.div({d.x}, {_divisor(d)}, {_mode(d)})",
    **calls("torch", "remainder fmod", _divisor),
}
_SELECTION: dict[str, Form] = {
    **calls("torch", "maximum minimum", Draw.other),
    "clamp": lambda d: f"{d.x}.clamp({bounds(d)})",
    "clamp_tensor": lambda d: f"{d.x}.clamp({d.pick('min', 'max')}={d.other()})",
    "where": lambda d: f"torch.where({d.mask()}, {d.x}, {d.operand()})",
    "masked_fill": lambda d: f"{d.x}.masked_fill({d.mask()}, {d.fill()})",
    "copysign": lambda d: f"torch.copysign({d.x}, {d.pick(1, -1, -2.5)})",
    "nan_to_num": lambda d: f"{d.x}.nan_to_num()",
}
_ACTIVATIONS: dict[str, Form] = {
    **calls("torch", "sigmoid tanh"),
    **calls("F", "silu mish selu logsigmoid softsign hardsigmoid hardswish tanhshrink"),
    "gelu": lambda d: f"F.gelu({d.x}{d.maybe('approximate=' + repr('tanh'))})",
    "elu": lambda d: f"F.elu({d.x}{d.maybe('alpha=0.5')})",
    "celu": lambda d: f"F.celu({d.x}{d.maybe('alpha=2.0')})",
    "softplus": lambda d: f"F.softplus({d.x}{d.maybe('beta=2', 'threshold=2')})",
    "glu": lambda d: f"F.glu({d.x}, {d.dim})",
}
_PIECEWISE: dict[str, Form] = {
    "relu": lambda d: f"torch.relu({d.x})",
    "relu6": lambda d: f"F.relu6({d.x})",
    "leaky_relu": lambda d: f"F.leaky_relu({d.x}, {d.pick(0.01, 0.25, 0.0, 1.0, -0.5)})",
    "hardtanh": lambda d: f"F.hardtanh({d.x}, {d.pick(-1.0, 0.0, -2.0)}, {d.pick(0.5, 1.0, 2.0)})",
    "threshold": lambda d: f"F.threshold({d.x}, {d.pick(0, 0.5, -1)}, {d.pick(0, 2, -1)})",
    "prelu": lambda d: f"F.prelu({d.x}, {d.weight(d.pick(1, *d.shape[1:2]))})",
    **calls("F", "hardshrink softshrink", lambda d: d.pick(0.5, 1.0, 0.0)),
}
_COMPARISONS = {"gt": ">", "lt": "<", "ge": ">=", "le": "<=", "eq": "==", "ne": "!="}
_LOGIC: dict[str, Form] = {
    **calls("torch", "logical_and logical_or logical_xor", Draw.mask),
    **calls("torch", "logical_not"),
    "select_by": lambda d: f"torch.where({d.x}, {d.tensor(*d.shape, dtype='float32')}, {d.number()})",
}
_BITS: dict[str, Form] = {
    **calls("torch", "bitwise_and bitwise_or bitwise_xor", lambda d: d.same() if d.flag() else d.between(-2, 6)),
    **calls("torch", "bitwise_left_shift bitwise_right_shift", lambda d: d.between(0, 3)),
    **calls("torch", "bitwise_not"),
}
_CASTS: dict[str, Form] = {
    **methods("float double long int bool"),
    "type_as": lambda d: f"{d.x}.type_as({d.tensor(1, dtype='int64' if d.flag() else 'float32')})",
}
_CONSTANTS: dict[str, Form] = {
    **calls("torch", "zeros_like ones_like"),
    "full_like": lambda d: f"torch.full_like({d.x}, {d.number()})",
    "new_full": lambda d: f"{d.x}.new_full(({d.length(-1)},), {d.number()})",
    "arange": lambda d: f"torch.arange({d.pick(0, -2, 0.5)}, {d.x}.shape[-1], {d.pick(1, 2)}, device={d.x}.device)",
    "eye": lambda d: f"torch.eye({d.x}.shape[0], {d.x}.shape[-1], device={d.x}.device)",
}

OPERATORS = [
    *group("arithmetic", _ARITHMETIC, dtypes=NUMBER),
    *group("arithmetic", methods("neg abs"), dtypes=NUMBER),
    *group("arithmetic", _DIVISION),
    *group("rounding", _REMAINDERS, dtypes=("float32", *INTEGER)),
    *group("rounding", methods("floor ceil round trunc frac sign")),
    *group("function", methods("exp exp2 expm1 sin cos atan sinh cosh asinh erf erfc")),
    *group("function", methods("log log2 log10 log1p sqrt rsqrt reciprocal"), domain="positive"),
    *group("function", methods("asin acos atanh tan logit"), domain="unit"),
    *group("selection", _SELECTION, dtypes=NUMBER),
    *group("activation", _ACTIVATIONS),
    *group("activation", _PIECEWISE),
    *group("comparison", {n: _infix(s) for n, s in _COMPARISONS.items()}, dtypes=NUMBER),
    *group("logic", _LOGIC, dtypes=("bool",)),
    *group("logic", _BITS, dtypes=INTEGER),
    *group("cast", _CASTS, dtypes=ANY),
    *group("constant", _CONSTANTS, dtypes=NUMBER),
]
