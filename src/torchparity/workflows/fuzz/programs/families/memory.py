"""Programs about memory: which values share it, and in which order it is read and written."""

from torchparity.workflows.fuzz.programs.builder import Builder
from torchparity.workflows.fuzz.programs.operators import KINDS, VIEW_KINDS, of_kinds
from torchparity.workflows.fuzz.programs.program import DYNAMIC_SIZE, Dtype, Shape

_VIEWS = [name for name in of_kinds(*VIEW_KINDS) if name not in ("reshape", "flatten", "contiguous", "expand")]
_VIEWS += ["slice", "slice", "select", "transpose", "view_dtype", "view_dtype"]
_WRITES = [*KINDS["write"], *["shift_", "update_from_self", "put_rows", "foreach_", "copy_", "assign_slice"] * 3]
_COPIES = [*KINDS["neutral"], *KINDS["scatter"], *["clone", "flip", "roll", "mul", "neg", "cat", "sum", "foreach"] * 2]
_PRODUCERS = ["mul", "add", "abs", "clone", "matmul", "linear", "cumsum", "sum", "cat", "relu", "sort", "gt"]
_OVERLAPPING = [
    ("slice", "{0}[1:]"),
    ("slice", "{0}[:-1]"),
    ("slice", "{0}[..., ::2]"),
    ("select", "{0}[0]"),
    ("view", "{0}.view(-1)"),
    ("transpose", "{0}.transpose(0, -1)"),
    ("view", "{0}.view_as({0})"),
]


def _buffer(b: Builder) -> tuple[Shape, Dtype]:
    """Often square, so that its rows, columns and transpose fit each other."""
    size = DYNAMIC_SIZE if b.program.is_dynamic else b.pick(2, 3, 4, 4, 8, 9, 17)
    shapes = [(size,), (size, 4), (2, size, 4)] + [(size, size), (size, size)] * (not b.program.is_dynamic)
    return b.pick(*shapes), "float32" if b.program.has_gradients else b.pick("float32", "int32", "int32", "int64")


def _read_and_write(b: Builder, views: list[str], turns: int) -> None:
    copies: list[str] = []
    for _ in range(turns):
        view, action = b.pick(*views, views[-1]), b.rng.random()
        if action < 0.35:
            views.append(b.apply(_VIEWS, view))
        elif action < 0.6:
            copies.append(b.apply(_COPIES, view))
        elif copies and action < 0.75:
            copy = b.pick(*copies)
            fitting = [name for name in views if b.value(name).shape == b.value(copy).shape] or [copy]
            b.step(*b.pick(("copy_", "{0}.copy_({1})"), ("add_", "{0}.add_({1})")), b.pick(*fitting), copy)
        else:
            b.apply(_WRITES, b.pick(view, view, view, *copies[-1:]))
    b.apply(_WRITES, views[-1])
    if b.chance(0.5):
        b.apply(_COPIES, b.pick(*views))


def views_and_writes(b: Builder) -> None:
    x = b.argument(*_buffer(b), strided=0.15)
    if b.program.has_gradients or b.chance(0.4):
        x = b.apply(["clone", "mul", "neg", "abs"], x)
    _read_and_write(b, [x], b.pick(2, 3, 4, 5))


def shared_arguments(b: Builder, *, at_first: bool = True) -> None:
    """The caller passes a buffer and views of it. Without ``at_first``, it does so only after the first call."""
    x = b.argument(*_buffer(b), strided=0)
    chosen = b.rng.sample(_OVERLAPPING, b.pick(1, 2))
    views = [b.step(*view, x, by_caller="always" if at_first else "later") for view in chosen]
    _read_and_write(b, [x, *views], b.pick(0, 1, 2))
    b.apply(_COPIES, b.pick(x, *views))


def neutral(b: Builder) -> None:
    """A result that is returned beside its operand must not be that operand's memory."""
    dtype: Dtype = "float32" if b.program.has_gradients else b.pick("float32", "float32", "int64", "float16")
    x = b.argument(_buffer(b)[0], dtype, strided=0.1)
    if b.chance(0.6):
        x = b.apply(_PRODUCERS, x)
        b.returns(x)
    for _ in range(2):
        same = b.apply([*KINDS["neutral"], "neutral_number", "neutral_number", "clone"], x)
    if b.chance(0.25) and not b.program.has_gradients:
        b.returns(x, same)
        b.apply(_WRITES, b.pick(x, same))
