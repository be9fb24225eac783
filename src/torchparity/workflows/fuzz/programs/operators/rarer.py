"""Operators that compilers treat specially: neutral ones, those on lists, views as other dtypes, and moves in place."""

from torchparity.workflows.fuzz.programs.draw import DoesNotFit, Draw
from torchparity.workflows.fuzz.programs.operators.entry import ANY, INTEGER, NUMBER, Form, calls, group

_INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
_DTYPES = (*_INTEGERS, "bool", "float16", "bfloat16", "float32", "float64")


def _neutral_number(d: Draw) -> str:
    forms = ["{x} * 1", "1 * {x}", "{x} + 0", "{x} - 0"] + ["{x} / 1.0", "{x} * 1.0"] * ("float" in d.dtype)
    return d.pick(*forms).format(x=d.x)


def _there_and_back(d: Draw) -> str:
    return f"{d.x}.to(torch.{d.pick('float64', 'float32') if 'float' in d.dtype else 'int64'}).to({d.x}.dtype)"


def _split_and_join(d: Draw) -> str:
    return f"torch.cat({d.x}.{d.pick('split', 'chunk')}({d.pick(2, 3)}, {d.dim}), {d.dim})"


def _over_one(d: Draw) -> str:
    return f"{d.x}.unsqueeze({d.dim}).{d.pick('sum', 'amax', 'mean', 'prod')}({d.dim})"


def _foreach(d: Draw, suffix: str) -> str:
    tensors, name = f"[{d.x}, {d.new(d.shape, d.dtype, 'any', False)}]", d.pick("add", "sub", "mul", "maximum", "div")
    others = f"[{d.same('positive' if name == 'div' else 'any')}, {d.same('positive')}]"
    second = d.pick(others, others, d.pick(2, 1, 3), [2, 3], d.new((), d.dtype, "positive", False))
    options = d.maybe("alpha=2") if name in ("add", "sub") and str(second).startswith(("[{", "{")) else ""
    forms = [f"{name}{suffix}({tensors}, {second}{options})"] * 3 + [
        f"{d.pick('neg', 'abs', 'sign')}{suffix}({tensors})",
        f"addcmul{suffix}({tensors}, {others}, {others}, {d.pick(2, [2, 3])})",
        f"lerp{suffix}({tensors}, {others}, {d.pick(0.25, 0.75, [0.25, 0.5])})",
        *[f"copy_({tensors}, {others})"] * bool(suffix),
    ]
    return f"torch._foreach_{d.pick(*forms)}" + "[0]" * (not suffix)


def _view_dtype(d: Draw) -> str:
    """Only as an integer, since the bits of one may be a NaN or a subnormal number."""
    if d.dtype == "bool":
        raise DoesNotFit
    return f"{d.x}.view(torch.{d.pick(*(each for each in _INTEGERS if each != d.dtype))})"


def _shift(d: Draw) -> str:
    target, origin = d.pick(("1:", ":-1"), (":-1", "1:"), ("2:", ":-2"), (":1", "-1:"))
    return f"{d.at(target)} {d.pick('=', '=', '+=')} {d.at(origin)}{d.pick('.clone()', ' * 2', ' + 0', '.neg()')}"


def _moved(d: Draw) -> str:
    order = d.distinct_indices(d.size)
    moves = [f"{d.x}.flip({d.dim})", f"{d.x}.roll(1, {d.dim})", f"{d.x}.index_select({d.dim}, {order})"]
    moves += [f"{d.x}.narrow({d.dim}, 0, 1) * 2", f"{d.x}.sum({d.dim}, keepdim=True)"]
    return d.pick(*moves, *[f"{d.x}.mT.clone()"] * (d.rank > 1 and d.shape[-1] == d.shape[-2]))


def _put(d: Draw) -> str:
    order = d.distinct_indices(d.size)
    return f"{d.at(order)} {d.pick('=', '+=')} {d.pick(f'{d.x}.clone()', f'{d.x} * 2', _moved(d), d.same())}"


def _diagonal_scatter(d: Draw) -> str:
    return f"{d.x}.diagonal_scatter({d.x}.diagonal(0, -2, -1).flip(-1), 0, -2, -1)"


# Each gives the values of its operand, in memory of its own.
_NEUTRAL: dict[str, Form] = {
    "neutral_number": _neutral_number,
    "neutral_tensor": lambda d: d.pick(f"{d.x} * torch.ones_like({d.x})", f"{d.x} + {d.x}.new_zeros(())"),
    "neutral_power": lambda d: f"{d.x} ** {d.pick(1, 1.0) if 'float' in d.dtype else 1}",
    "neutral_cast": _there_and_back,
    "neutral_copy": lambda d: d.pick(f"torch.empty_like({d.x}).copy_({d.x})", f"{d.x}.to({d.x}.dtype, copy=True)"),
    "neutral_pad": lambda d: f"F.pad({d.x}, (0, 0))",
    "neutral_repeat": lambda d: d.pick(f"{d.x}.repeat({(1,) * d.rank})", f"{d.x}.repeat_interleave(1, {d.dim})"),
    "neutral_cat": lambda d: f"torch.cat([{d.x}{d.pick('', ', ' + d.at(':0'))}], {d.dim})",
    "neutral_split": _split_and_join,
    "neutral_move": lambda d: d.pick(f"{d.x}.flip({d.dim}).flip({d.dim})", f"{d.x}.roll({d.length(d.dim)}, {d.dim})"),
    "neutral_scatter": lambda d: f"{d.x}.slice_scatter({d.at(':1')}, {d.dim}, 0, 1)",
    "neutral_reduction": _over_one,
    "neutral_choice": lambda d: d.pick(f"{d.x}.maximum({d.x})", f"{d.x}.where({d.x}.new_ones(()).bool(), 0)"),
    "neutral_pool": lambda d: f"F.{d.pick('max', 'avg')}_pool1d({d.x}, 1)",
}
_MOVES: dict[str, Form] = {
    "shift_": _shift,
    "update_from_self": lambda d: f"{d.x}.{d.pick('copy_', 'copy_', 'add_', 'mul_')}({_moved(d)})",
    "put_rows": _put,
    "foreach_": lambda d: _foreach(d, "_"),
}
_REDUCTIONS: dict[str, Form] = {
    "aminmax": lambda d: f"{d.x}.aminmax(dim={d.dim})[{d.pick(0, 1)}]",
    "max_index": lambda d: f"{d.x}.{d.pick('max', 'min')}({d.dim}).indices",
    "flat_argmax": lambda d: f"{d.x}.{d.pick('argmax', 'argmin')}()",
    "sum_as": lambda d: f"{d.x}.{d.pick('sum', 'sum', 'prod', 'cumsum')}({d.dim}, dtype=torch.{d.pick(*_DTYPES)})",
    "nansum": lambda d: f"{d.x}.{d.pick('nansum', 'nanmean')}({d.dims()})",
}
_TESTS: dict[str, Form] = {
    **calls("torch", "isnan isinf isfinite signbit"),
    "isin": lambda d: f"torch.isin({d.x}, {d.tensor(3)})",
    "bucketize": lambda d: f"torch.bucketize({d.x}.contiguous(), {d.tensor(5)}.sort().values{d.maybe('right=True')})",
}
_BINARY: dict[str, Form] = {
    **calls("torch", "fmax fmin", Draw.other),
    "heaviside": lambda d: f"torch.heaviside({d.x}, {d.same()})",
}

OPERATORS = [
    *group("neutral", _NEUTRAL, dtypes=NUMBER),
    *group("write", _MOVES, writes=True, dtypes=NUMBER),
    *group("arithmetic", {"foreach": lambda d: _foreach(d, "")}),
    *group("arithmetic", {"ldexp": lambda d: f"torch.ldexp({d.x}, {d.tensor(*d.shape, dtype='int32')})"}),
    *group("view", {"view_dtype": _view_dtype}, dtypes=INTEGER),
    *group("scatter", {"diagonal_scatter": _diagonal_scatter}, ranks=(2, 3), dtypes=ANY),
    *group("cast", {"to": lambda d: f"{d.x}.to(torch.{d.pick(*_DTYPES)})"}, dtypes=ANY),
    *group("reduction", _REDUCTIONS, dtypes=NUMBER),
    *group("comparison", _TESTS, dtypes=NUMBER),
    *group("selection", _BINARY, dtypes=NUMBER),
    *group("logic", {"shift_by": lambda d: f"{d.x} {d.pick('<<', '>>')} {d.same('positive')}"}, dtypes=INTEGER),
]
