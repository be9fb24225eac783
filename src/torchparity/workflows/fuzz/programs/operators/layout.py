"""Operators that view, move, pick or write values."""

import math

from torchparity.workflows.fuzz.programs.draw import Draw
from torchparity.workflows.fuzz.programs.operators.elementwise import bounds
from torchparity.workflows.fuzz.programs.operators.entry import ANY, NUMBER, Form, calls, group, methods

_MATRICES = (2, 2, 3, 3, 4)


def _listed(items: list[str]) -> str:
    return ", ".join(items)


def _new_shape(d: Draw) -> str:
    lengths = d.lengths()
    first = d.divisor(math.prod(d.shape))
    shapes = [["-1"], [str(first), "-1"], ["-1", str(first)], lengths[::-1], [*lengths[:1], "-1"], ["1", *lengths]]
    return _listed(d.pick(*shapes))


def _expand(d: Draw) -> str:
    lengths = [str(d.pick(2, 3)) if size == 1 else "-1" for size in d.shape]
    return f"{d.x}.expand({_listed(lengths if 1 in d.shape and d.flag() else [str(d.pick(1, 2, 3)), *lengths])})"


def _narrow(d: Draw) -> str:
    start = d.between(0, d.size - 1)
    return f"{d.x}.narrow({d.dim}, {d.pick(start, start - d.size)}, {d.between(1, d.size - start)})"


def _pieces(d: Draw) -> str:
    other = d.tensor(*d.along(d.pick(1, 2, d.size)), dtype=d.pick(d.dtype, d.dtype, d.dtype, "float32", "int64"))
    return _listed(d.pick([d.x, other], [other, d.x], [d.x, other, d.x], [d.x, d.x], [d.x]))


def _pad(d: Draw) -> str:
    widths = tuple(d.pick(0, 1, 1, 2, -1) for _ in range(2 * d.between(1, min(2, d.rank))))
    return f"F.pad({d.x}, {widths}{d.maybe(f'value={d.fill()}')})"


def _pad_edges(d: Draw) -> str:
    widths = tuple(d.pick(0, 1, 1, 2) for _ in range(2 * d.pick(max(1, d.rank - 2), d.rank - 1)))
    return f"F.pad({d.x}, {widths}, mode={d.pick('reflect', 'replicate', 'circular')!r})"


def _scatter(d: Draw) -> str:
    shape = d.along(count := d.between(1, d.size))
    return f"{d.dim}, {d.distinct_indices(count, like=shape)}, {d.tensor(*shape) if d.flag() else d.fill()}"


def _scatter_many(d: Draw) -> str:
    shape = d.along(d.between(1, 4))
    return f"{d.dim}, {d.indices(*shape)}, {d.tensor(*shape)}"


def _scatter_reduce(d: Draw) -> str:
    reduction = d.pick("sum", "amax", "amin", "prod", "mean")
    return f"{d.x}.scatter_reduce({_scatter_many(d)}, {reduction!r}{d.maybe('include_self=False')})"


def _index_add(d: Draw) -> str:
    count = d.between(1, 4)
    return f"{d.dim}, {d.indices(count)}, {d.tensor(*d.along(count))}{d.maybe('alpha=2')}"


def _index_copy(d: Draw) -> str:
    count = d.between(1, d.size)
    return f"{d.dim}, {d.distinct_indices(count)}, {d.tensor(*d.along(count))}"


def _index_put(d: Draw) -> str:
    rows = d.indices(3, high=d.shape[0])
    return f"{d.x}.index_put(({rows},), {d.tensor(3, *d.shape[1:])}, accumulate=True)"


def _two_indices(d: Draw) -> str:
    first, last = d.indices(3, high=d.shape[0]), d.indices(*d.pick((3,), (2, 1)), high=d.shape[-1])
    return f"{d.x}[{first}, ..., {last}]"


def _without_dim(d: Draw) -> str:
    return d.tensor(*(size for dim, size in enumerate(d.shape) if dim != d.dim % d.rank))


def _assign_slice(d: Draw) -> str:
    return f"{d.at(d.span())} = {d.tensor(*d.along(1)) if d.flag() else d.fill()}"


_VIEWS: dict[str, Form] = {
    "view": lambda d: f"{d.x}.view({_new_shape(d)})",
    "unsqueeze": lambda d: f"{d.x}.unsqueeze({d.between(-d.rank - 1, d.rank)})",
    "squeeze": lambda d: f"{d.x}.squeeze({d.pick('', d.dim, *(i for i, size in enumerate(d.shape) if size == 1))})",
    "unflatten": lambda d: f"{d.x}.unflatten({d.dim}, ({d.divisor(d.size)}, -1))",
    "expand": _expand,
    "detach": lambda d: f"{d.x}.detach()",
    "unfold": lambda d: f"{d.x}.unfold({d.dim}, {d.between(1, min(3, d.size))}, {d.pick(1, 2, 3)})",
}
_MAYBE_VIEWS: dict[str, Form] = {
    "reshape": lambda d: f"{d.x}.reshape({_new_shape(d)})",
    "flatten": lambda d: f"{d.x}.flatten({d.pick('', d.dim, '0, 1')})",
    "contiguous": lambda d: f"{d.x}.contiguous()",
}
_TRANSPOSES: dict[str, Form] = {
    "transpose": lambda d: f"{d.x}.transpose({d.dim}, {d.dim2})",
    "permute": lambda d: f"{d.x}.permute({tuple(d.rng.sample(range(d.rank), d.rank))})",
    "movedim": lambda d: f"{d.x}.movedim({d.dim}, {d.dim2})",
    "diagonal": lambda d: f"{d.x}.diagonal({d.pick(0, 0, 1, -1)}, {d.dim}, {d.dim2})",
}
_SLICES: dict[str, Form] = {
    "slice": lambda d: d.at(d.span()),
    "select": lambda d: d.at(d.position()),
    "narrow": _narrow,
    "split": lambda d: f"{d.x}.split({d.between(1, d.size)}, {d.dim})[{d.pick(0, 1, -1)}]",
    "chunk": lambda d: f"{d.x}.chunk({d.pick(2, 2, 3)}, {d.dim})[{d.pick(0, 1, -1)}]",
    "tensor_split": lambda d: f"{d.x}.tensor_split({d.pick(2, 3)}, {d.dim})[{d.pick(0, 1, -1)}]",
    "unbind": lambda d: f"{d.x}.unbind({d.dim})[{d.position()}]",
}
_COPIES: dict[str, Form] = {
    "clone": lambda d: f"{d.x}.clone()",
    "flip": lambda d: f"{d.x}.flip({d.dim})",
    "roll": lambda d: f"{d.x}.roll({d.pick(1, -1, 2, 0, 5, -6)}{d.pick('', f', {d.dim}', f', {d.dim}')})",
    "repeat": lambda d: f"{d.x}.repeat({tuple(d.pick(1, 1, 2) for _ in range(d.rank + d.pick(0, 0, 1)))})",
    "tile": lambda d: f"{d.x}.tile({tuple(d.pick(1, 2, 3) for _ in range(d.pick(1, 2)))})",
    "repeat_interleave": lambda d: f"{d.x}.repeat_interleave({d.pick(1, 2, 3)}{d.pick('', f', {d.dim}')})",
}
_MATRIX_COPIES: dict[str, Form] = {
    **methods("tril triu", lambda d: d.pick(0, 0, 1, -1, 2)),
    "rot90": lambda d: f"{d.x}.rot90({d.pick(1, 2, 3, -1)})",
    "diag_embed": lambda d: f"{d.x}.diag_embed({d.pick(0, 1, -1)})",
}
_JOINS: dict[str, Form] = {
    "cat": lambda d: f"torch.cat([{_pieces(d)}], {d.dim})",
    "stack": lambda d: f"torch.stack([{_listed(d.rng.sample([d.x, d.same()], 2))}], {d.between(-d.rank - 1, d.rank)})",
    "pad": _pad,
}
_INDEXING: dict[str, Form] = {
    "gather": lambda d: f"{d.x}.gather({d.dim}, {d.indices(*d.along(d.between(1, 4)))})",
    "index_select": lambda d: f"{d.x}.index_select({d.dim}, {d.indices(d.between(1, 4))})",
    "index": lambda d: d.at(d.indices(*d.pick((3,), (1,), (2, 2)), low=-d.size)),
    "take_along_dim": lambda d: f"{d.x}.take_along_dim({d.indices(*d.along(2))}, {d.dim})",
    "take": lambda d: f"{d.x}.take({d.indices(3, high=math.prod(d.shape))})",
}
_SCATTERS: dict[str, Form] = {
    "scatter": lambda d: f"{d.x}.scatter({_scatter(d)})",
    "index_copy": lambda d: f"{d.x}.index_copy({_index_copy(d)})",
    "index_fill": lambda d: f"{d.x}.index_fill({d.dim}, {d.indices(2)}, {d.fill()})",
    "select_scatter": lambda d: f"{d.x}.select_scatter({_without_dim(d)}, {d.dim}, {d.position()})",
    "slice_scatter": lambda d: f"{d.x}.slice_scatter({d.tensor(*d.along((d.size + 1) // 2))}, {d.dim}, step=2)",
}
_ACCUMULATIONS: dict[str, Form] = {
    "scatter_add": lambda d: f"{d.x}.scatter_add({_scatter_many(d)})",
    "scatter_reduce": _scatter_reduce,
    "index_add": lambda d: f"{d.x}.index_add({_index_add(d)})",
    "index_put": _index_put,
}
_EXACT_WRITES: dict[str, Form] = {
    **methods("neg_ abs_ relu_ zero_"),
    "fill_": lambda d: f"{d.x}.fill_({d.fill()})",
    "copy_": lambda d: f"{d.x}.copy_({d.other()})",
    "clamp_": lambda d: f"{d.x}.clamp_({bounds(d)})",
    "masked_fill_": lambda d: f"{d.x}.masked_fill_({d.mask()}, {d.fill()})",
    "scatter_": lambda d: f"{d.x}.scatter_({_scatter(d)})",
    "index_copy_": lambda d: f"{d.x}.index_copy_({_index_copy(d)})",
    "assign_slice": _assign_slice,
    "assign_row": lambda d: f"{d.at(d.position())} = {_without_dim(d) if d.flag() else d.fill()}",
    "assign_index": lambda d: f"{d.at(d.distinct_indices(d.between(1, d.size)))} = {d.fill()}",
    "assign_mask": lambda d: f"{d.x}[{d.tensor(*d.shape, dtype='bool')}] = {d.fill()}",
}
_ROUNDED_WRITES: dict[str, Form] = {
    **methods("add_ sub_ mul_", Draw.operand),
    "add_to_slice": lambda d: f"{d.at(d.span())} {d.pick('+=', '*=')} {d.fill()}",
}
_OTHER_WRITES: dict[str, Form] = {
    **methods("sigmoid_ tanh_"),
    "div_": lambda d: f"{d.x}.div_({d.operand('positive')})",
    "index_add_": lambda d: f"{d.x}.index_add_({_index_add(d)})",
    "scatter_add_": lambda d: f"{d.x}.scatter_add_({_scatter_many(d)})",
}

OPERATORS = [
    *group("view", _VIEWS, dtypes=ANY),
    *group("view", _MAYBE_VIEWS, may_copy=True, dtypes=ANY),
    *group("transpose", _TRANSPOSES, ranks=_MATRICES, dtypes=ANY),
    *group("transpose", methods("t"), ranks=(2,), dtypes=ANY),
    *group("slice", _SLICES, dtypes=ANY),
    *group("copy", _COPIES, dtypes=ANY),
    *group("copy", _MATRIX_COPIES, ranks=_MATRICES, dtypes=ANY),
    *group("copy", calls("F", "pixel_shuffle pixel_unshuffle channel_shuffle", lambda d: 2), ranks=(4,), dtypes=ANY),
    *group("concatenation", _JOINS, dtypes=ANY),
    *group("concatenation", {"pad_edges": _pad_edges}, ranks=(3, 4)),
    *group("indexing", _INDEXING, dtypes=ANY),
    *group("indexing", {"index_twice": _two_indices}, ranks=_MATRICES, dtypes=ANY),
    *group("indexing", {"embedding": lambda d: f"F.embedding({d.indices(2, 3, high=d.shape[0])}, {d.x})"}, ranks=(2,)),
    *group("scatter", _SCATTERS, dtypes=ANY),
    *group("scatter", _ACCUMULATIONS, dtypes=NUMBER),
    *group("write", _EXACT_WRITES, writes=True, dtypes=NUMBER),
    *group("write", _ROUNDED_WRITES, writes=True, dtypes=NUMBER),
    *group("write", _OTHER_WRITES, writes=True),
]
