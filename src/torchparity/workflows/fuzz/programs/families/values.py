"""Short programs on unusual values, sizes and layouts, which reach the corners of generated kernels."""

from torchparity.workflows.fuzz.programs.builder import Builder
from torchparity.workflows.fuzz.programs.operators import KINDS, OPERATORS, of_kinds
from torchparity.workflows.fuzz.programs.program import Dtype

NARROW: tuple[Dtype, ...] = ("uint8", "int8", "int16")
HALF: tuple[Dtype, ...] = ("float16", "bfloat16")

_POINTWISE = of_kinds("arithmetic", "rounding", "selection", "comparison", "logic", "cast")
_MOVING = of_kinds("copy", "concatenation", "indexing", "scatter", "transpose", "slice")
_ON_INTEGERS = [
    *(name for name in _POINTWISE * 2 + _MOVING if OPERATORS[name].dtypes != ("float32",)),
    *"to to to to pow pow sign relu hardtanh div max_pool2d avg_pool2d matmul mm cumsum sort topk".split(),  # noqa: SIM905
]
# The answer of these on NaN and infinities does not depend on the formula that a kernel takes.
_ON_SPECIAL_VALUES = """
    add sub mul div pow square neg abs floor_divide div_rounded remainder fmod floor ceil round trunc frac sign exp
    expm1 log log1p sqrt sin atan asinh sinh erf tanh sigmoid atan2 hypot logaddexp xlogy maximum minimum fmax fmin
    clamp clamp_tensor where masked_fill nan_to_num relu relu6 leaky_relu hardtanh threshold hardshrink softshrink elu
    softplus hardsigmoid gt le eq ne isnan isinf isfinite isin bucketize heaviside bool logical_not to sum mean prod
    nansum amax amin max min aminmax argmax argmin max_index flat_argmax any all count_nonzero logsumexp norm cumsum
    cummax sort median softmax log_softmax max_pool1d max_pool2d adaptive_max_pool2d scatter_reduce tril pad
""".split()  # noqa: SIM905
_LARGE = (2**31 - 1, 2**31, 2**30, 2**31 // 7, 2**32 + 3, 2**24 + 1, 65_537, 46_341, 255)


def _chain(b: Builder, operators: list[str], x: str, *lengths: int) -> str:
    for _ in range(b.pick(*lengths)):
        x = b.apply(operators, x)
    return x


def integers(b: Builder) -> None:
    b.usual = "whole"
    x = b.argument(b.shape(1, 2, 2, 3, 4), b.pick(*NARROW, *NARROW, "int32", "int64", "bool"))
    x = _chain(b, _ON_INTEGERS, x, 2, 2, 3)
    if b.chance(0.25):
        b.apply(KINDS["reduction"], x)


def half_precision(b: Builder) -> None:
    x = b.argument(b.shape(1, 2, 2, 3, 4), b.pick(*HALF))
    for _ in range(b.pick(1, 2, 2)):
        x = b.apply(KINDS[b.pick(*KINDS)], x)


def not_finite(b: Builder) -> None:
    b.usual = "special"
    x = b.argument(b.shape(1, 2, 2, 3, 4), b.pick("float32", "float32", "float32", "float64", *HALF))
    for _ in range(b.pick(2, 3)):  # Side by side, since one operator often takes a NaN away from the next.
        b.apply(_ON_SPECIAL_VALUES, x)


def reductions(b: Builder) -> None:
    """Over each dimension, with a producer or a consumer that a compiler fuses with it."""
    b.usual = "whole"
    dtypes: tuple[Dtype, ...] = ("float32", "float32", "float64", *HALF)
    if not b.program.has_gradients:
        dtypes += (*NARROW, "uint8", "int8", "int32", "int64", "bool", "bool")
    x = b.argument(b.shape(2, 2, 3, 3, 4), b.pick(*dtypes), strided=0.4)
    x = _chain(b, _POINTWISE + _MOVING, x, 0, 0, 1)
    for _ in range(2):
        reduced = b.apply(KINDS["reduction"] * 3 + of_kinds("scan", "normalisation"), x)
    if b.chance(0.25):
        b.step(*b.pick(("sub", "{0} - {1}"), ("eq", "{0} == {1}")), x, reduced)


def index_arithmetic(b: Builder) -> None:
    """On positions and constants, which a compiler computes with symbols of its own that never wrap or round."""
    x = b.argument(b.shape(1, 2), b.pick("int64", "int32", "float32"), strided=0)
    dtype = f"dtype=torch.{b.pick('int64', 'int64', 'int64', 'int32', 'int32', 'int16', 'uint8', 'float32')}"
    if b.chance(0.75):
        index = b.step("arange", f"torch.arange({{0}}.shape[-1], {dtype}, device={{0}}.device)", x)
    else:
        index = b.step("full_like", f"torch.full_like({{0}}, {b.pick(3, 100, 127, 2.5, -7, 2**24 + 1)}, {dtype})", x)
    for _ in range(b.pick(2, 3, 3, 4)):
        large, small = b.pick(*_LARGE, 37, 100, 37, 100), b.pick(2, 3, 5, 7, -2, -3, 256)
        forms = [
            ("mul", f"{{0}} * {b.pick(large, small)}"),
            ("add", f"{{0}} + {b.pick(large, large - 8)}"),
            ("sub", b.pick(f"{{0}} - {b.pick(large, 4, 9)}", f"{b.pick(large, 4)} - {{0}}")),
            ("square", "{0} * {0}"),
            ("floor_divide", f"{{0}} // {small}"),
            ("remainder", f"{{0}} % {b.pick(small, large)}"),
            ("div_rounded", f"torch.div({{0}}, {small}, rounding_mode='trunc')"),
            ("to", f"{{0}}.to(torch.{b.pick(*NARROW, 'int32', 'int32', 'int64', 'float32', 'bool')})"),
            ("clamp", f"{{0}}.clamp({b.pick('min', 'max')}={b.pick(small, large)})"),
            ("abs", "{0}.abs()"),
        ]
        index = b.step(*b.pick(*forms, forms[0], forms[7]), index)
    uses = [
        ("add", "{1} + {0}"),
        ("where", f"torch.where({{0}} > {b.pick(0, 3, 100)}, {{1}}, 0)"),
        ("index", "{1}[..., {0}.long() % {1}.shape[-1]]"),
    ]
    b.step(*b.pick(*uses), index, x)
