"""The subgraphs that compilers replace by something quicker, and near misses, which they must leave alone.

A near miss has another axis, dtype, order or scale, or a second user of a value inside it.
"""

from torchparity.workflows.fuzz.programs.builder import Builder
from torchparity.workflows.fuzz.programs.program import DYNAMIC_SIZE, Dtype

_FLOATS: tuple[Dtype, ...] = ("float32", "float32", "float32", "float64", "float16", "bfloat16")
_ALL: tuple[Dtype, ...] = (*_FLOATS, "int64", "int32", "int8", "uint8", "bool")


def _usually(b: Builder, usual: object, *others: object) -> object:
    return b.pick(*others) if b.chance(0.25) else usual


def _size(b: Builder, *sizes: int) -> int:
    return DYNAMIC_SIZE if b.program.is_dynamic else b.pick(*sizes)


def _attention(b: Builder) -> None:
    """All sizes but the batch are equal, so that a wrong axis still fits."""
    batch, size, dtype = _size(b, 1, 2), b.pick(2, 3, 4), b.pick(*_FLOATS[:4])
    q, k, v = (b.argument((batch, size, size, size), dtype, strided=0) for _ in range(3))
    if b.chance(0.5):
        orders = (_usually(b, (0, 2, 1, 3), (0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 3, 1)) for _ in range(3))
        q, k, v = (b.step("permute", f"{{0}}.permute({order})", x) for x, order in zip((q, k, v), orders, strict=True))
    k = b.step("transpose", f"{{0}}.transpose{_usually(b, (-2, -1), (1, 2), (1, 3))}", k)
    scores = b.step("matmul", "{0} @ {1}", q, k)
    scale = _usually(b, 4.0, -4.0, 8, 3.0)
    scores = b.step(*b.pick(("div", f"{{0}} / {scale}"), ("mul", f"{{0}} * {1 / scale:.3}")), scores)  # type: ignore[operator]
    mask = b.pick("", "", "added", "added", "filled")
    if mask == "added":
        added = b.argument(b.pick((size, size), (batch, 1, 1, size)), b.pick(dtype, dtype, "bool"), strided=0)
        scores = b.step("add", f"torch.add({{0}}, {{1}}{_usually(b, '', ', alpha=2')})", scores, added)
    elif mask == "filled":
        kept = b.argument((batch, size), b.pick("int64", "bool"), strided=0)
        hidden = b.step("eq", f"({{0}} == 0).view(-1, 1, 1, {size}).expand_as({{1}})", kept, scores)
        fill = f"{{0}}.new_full((), {_usually(b, '-torch.inf', -4.0, 0.0)})"
        scores = b.step("masked_fill", f"{{0}}.masked_fill({{1}}, {fill})", scores, hidden)
    weights = b.step("softmax", f"{{0}}.softmax({_usually(b, -1, -2, 1)})", scores)
    b.step("matmul", "{0} @ {1}", weights, v)


def _scaled_softmax(b: Builder) -> None:
    rows = _size(b, 3, 9)
    columns = 4 if b.program.is_dynamic else rows
    x = b.argument((rows, columns), b.pick(*_FLOATS, "int32", "int8", "uint8"))
    operator, sign = b.pick(("mul", "*"), ("div", "/"))
    if b.chance(0.5):
        scaled = b.step(operator, f"{{0}} {sign} {b.pick(2, -2, 0.5, -0.25, 3)}", x)
    else:
        scale = b.argument(b.pick((), (rows, 1), (columns,)), b.pick("float32", "float32", "int64"), strided=0)
        scaled = b.step(operator, f"{{0}} {sign} {{1}}", x, scale)
    if b.chance(0.5):
        b.apply(["softmax", "log_softmax", "logsumexp"], scaled)
    else:
        largest = b.step("amax", f"{{0}}.amax({b.pick(0, 1, -1)}, {b.pick(True, False)})", scaled)
        b.step("sub", f"torch.sub({{0}}, {{1}}{_usually(b, '', ', alpha=2')})", scaled, largest)


def _product_and_sum(b: Builder) -> None:
    rows, inner, columns = _size(b, 1, 3, 4), b.pick(1, 3, 8), b.pick(1, 3, 4)
    dtype = b.pick(*_FLOATS, "int32", "int8")
    left, right = b.argument((rows, inner), dtype), b.argument((inner, columns), dtype)
    added = b.argument(b.pick((columns,), (rows, 1), (rows, columns), (), (2, 1, 1)), b.pick(dtype, dtype, "float32"))
    if b.chance(0.25):
        b.step("addmm", f"torch.addmm({{2}}, {{0}}, {{1}}, beta={b.pick(0, 1, 2)}, alpha=2)", left, right, added)
        return
    operands = b.rng.sample([b.step("mm", "{0} @ {1}", left, right), added], 2)
    b.step("add_scaled", f"torch.{b.pick('add', 'add', 'sub')}({{0}}, {{1}}{b.pick('', ', alpha=2')})", *operands)


def _constant(b: Builder) -> None:
    x = b.argument((_size(b, 3, 9), b.pick(4, 9)), b.pick("float32", "int64"), strided=0)
    value, dtype = b.pick(0, 1, 1, 3, 100, 0.1, 2.5, -1), f"torch.{b.pick(*_ALL)}"
    full = b.step("new_full", f"torch.full({{0}}.shape, {value}, dtype={dtype}, device={{0}}.device)", x)
    what = b.pick("scan", "scatter", "any")
    if what == "scan":
        full = b.step(
            "cumsum", f"{{0}}.cumsum({b.pick(0, 1)}{_usually(b, '', f', dtype=torch.{b.pick(*_ALL)}')})", full
        )
    elif what == "scatter":
        index = f"{{1}}[:, :{_usually(b, 1, 2)}].long() % 3"
        full = b.step("scatter", f"{{0}}.scatter(1, {index}, {b.pick(2, 0.3, 2**24 + 1, True)})", full, x)
    else:
        full = b.apply(["to", "view_dtype", "pad", "cat", "sum", "tril", "assign_row", "pow", "add", "neg"], full)
    b.step(*b.pick(("add", "{0} + {1}"), ("mul", "{0} * {1}"), ("sub", "{0} - {1}")), *b.rng.sample([x, full], 2))


def _joined(b: Builder) -> None:
    rows = _size(b, 3, 4)
    dtype: Dtype = b.pick("float32", "float32", "int64")
    widths, dim = [b.pick(2, 4), b.pick(3, 4)], _usually(b, 1, -1, 0)
    parts = [b.argument((rows, width), b.pick(dtype, dtype, dtype, "float16", "int32")) for width in widths]
    if b.chance(0.5):
        parts[0] = b.apply(["neg", "abs", "mul"], parts[0])
    joined = b.step("cat", f"torch.cat([{{0}}, {{1}}], {dim})", *parts)
    what = b.pick("split", "slice", "pointwise")
    if what == "split":
        sizes = _usually(b, widths, widths[::-1])
        pieces = f"{{0}}.split({sizes}, {_usually(b, dim, 1, -1)})"
        piece = b.step("split", f"{pieces}[{b.pick(0, 1)}]", joined)
        if b.chance(0.5):
            b.apply(["neg", "add", "add_"], piece)
    elif what == "slice":
        part = b.step("slice", f"{{0}}[:, {_usually(b, 0, 1)}:{b.pick(1, 2, 5, -1)}{_usually(b, '', ':2')}]", joined)
        b.step("cat", "torch.cat([{0}, {1}], 1)", joined, part)
    else:
        view = b.step("view", f"{{0}}.view({b.pick('-1', '-1, 1')})", joined) if b.chance(0.5) else joined
        b.step(*b.pick(("relu", "torch.relu({0})"), ("tanh", "{0}.tanh()"), ("relu_", "{0}.relu_()")), view)


def _pair(b: Builder) -> None:
    """Two steps that may undo each other, or be one operator."""
    size = _size(b, 3, 4)
    x = b.argument((size, 4, 4), b.pick(*_FLOATS), "positive")
    if b.chance(0.5):
        x = b.apply(["mul", "abs", "sqrt"], x)
    casts = [("to", f"{{0}}.to(torch.{dtype})") for dtype in (b.pick(*_ALL), b.value(x).dtype)]
    orders = [("permute", f"{{0}}.permute({b.pick((0, 2, 1), (1, 2, 0), (2, 0, 1), (-1, 0, 1))})") for _ in range(2)]
    views = [("view", "{0}.view(-1, 4)"), ("view", f"{{0}}.view({_usually(b, '-1, 4, 4', '4, -1, 4')})")]
    roots = [("sqrt", "{0}.sqrt()"), b.pick(("reciprocal", "{0}.reciprocal()"), ("div", "1 / {0}"))]
    for operator, template in b.pick(casts, casts, orders, views, roots):
        x = b.step(operator, template, x)


def _shared_reduction(b: Builder) -> None:
    if b.chance(0.5):
        x = b.argument((_size(b, 8), 600), b.pick(*_ALL), "whole")
        b.apply(["amax", "amin"], x)
        b.step(*b.pick(*((name, f"{{0}}.{name}()") for name in ("max", "min", "amax", "amin"))), x)
    else:
        x, dim = b.argument((_size(b, 4, 9), 9), b.pick(*_FLOATS)), b.pick(0, 1)
        b.step("var", f"{{0}}.var({dim})", x)
        b.step("std", f"{{0}}.std({_usually(b, dim, 1 - dim)}{_usually(b, '', ', correction=0', ', keepdim=True')})", x)


def _scatter_back(b: Builder) -> None:
    x = b.argument((_size(b, 6), 6), b.pick("float32", "int64"))
    start, dim = b.pick(0, 1, 2), b.pick(0, 1)
    part = b.step("narrow", f"{{0}}.narrow({dim}, {start}, 3)", x)
    if b.chance(0.5):
        part = b.apply(["neg", "mul", "flip", "clone"], part)
    start = b.pick(start, start, 0, 3)
    b.step("slice_scatter", f"{{0}}.slice_scatter({{1}}, {dim}, {start}, {start + 3})", x, part)


def _layer_and_activation(b: Builder) -> None:
    x = b.argument((_size(b, 1, 2), b.pick(2, 4), 4, 5), "float32")
    x = b.apply(["conv2d", "conv2d", "conv_transpose2d", "linear"], x)
    for _ in range(2):
        x = b.apply(["batch_norm", "add", "mul", "relu", "hardtanh", "gelu", "pad", "add_"], x)


_SUBGRAPHS = [
    *[_attention, _scaled_softmax, _product_and_sum, _constant, _joined] * 3,
    *[_pair, _pair, _shared_reduction, _scatter_back, _layer_and_activation],
]


def subgraph(b: Builder) -> None:
    b.pick(*_SUBGRAPHS)(b)
    inner = [step.name for step in b.program.steps[:-1] if step.name]
    if inner and b.chance(0.2):
        b.returns(b.pick(*inner))
