"""Programs about how a compiled function is used: its later calls, and the outputs that a loss leaves out."""

from dataclasses import replace

from torchparity.workflows.fuzz.programs.builder import LAYOUTS, Builder
from torchparity.workflows.fuzz.programs.families import memory
from torchparity.workflows.fuzz.programs.operators import of_kinds

_FLOATS, _INTEGERS = (0.5, 2.0, -1.5, 1.0, 0.0, 0.25, 3.0), (1, 2, 3, 0, -1, -2)
_WITH_A_FLOAT = [
    ("mul", "{0} * {1}"),
    ("add_scaled", "torch.add({0}, {0}.flip(0), alpha={1})"),
    ("pow", "{0}.abs().add(1) ** {1}"),
    ("clamp", "{0}.clamp(min={1})"),
    ("masked_fill", "{0}.masked_fill({0} > 0, {1})"),
    ("full_like", "torch.full_like({0}, {1})"),
    ("leaky_relu", "F.leaky_relu({0}, {1})"),
    ("lerp", "torch.lerp({0}, {0}.flip(0), {1})"),
    ("pad", "F.pad({0}, (1, 1), value={1})"),
    ("gt", "{0} > {1}"),
    ("softmax", "({0} * {1}).softmax(-1)"),
    ("elu", "F.elu({0}, {1})"),
    ("addcmul", "torch.addcmul({0}, {0}, {0}, value={1})"),
    ("mul", "{0} * ({1} // 0.75 + round({1}))"),
]
_WITH_AN_INTEGER = [
    ("roll", "{0}.roll({1}, -1)"),
    ("slice", "{0}[{1}:].neg()"),
    ("select", "{0}[..., {1}].neg()"),
    ("tril", "{0}.tril({1})"),
    ("pad", "F.pad({0}, ({1}, 1))"),
    ("diagonal", "{0}.diagonal({1}).neg()"),
    ("add", "{0} + {1} // 2 + {1} % 3"),
    ("pow", "{0}.abs().add(1) ** {1}"),
]
_ANY = of_kinds("arithmetic", "reduction", "copy", "concatenation", "indexing", "product", "view", "write")
_WITH_SLOPES = of_kinds("function", "activation", "arithmetic", "reduction", "normalisation")


def later_calls(b: Builder) -> None:
    """With another Python number, other strides, or arguments that begin to share memory."""
    what = b.pick("numbers", "numbers", "strides", "memory")
    if what == "memory":
        memory.shared_arguments(b, at_first=False)
    elif what == "numbers":
        # The second call makes a compiler treat the number as a variable, and the third shows whether it did.
        b.program = replace(b.program, sample_count=3)
        x = b.argument((4, b.pick(4, 9)), "float32", strided=0)
        forms, choices = b.pick((_WITH_A_FLOAT, _FLOATS), (_WITH_A_FLOAT, _FLOATS), (_WITH_AN_INTEGER, _INTEGERS))
        number = b.number(choices)
        for form in b.rng.sample(forms, 2):
            b.step(*form, x, number)
    else:
        x = b.argument(b.shape(2, 3, 4), "float32", strided=0)
        b.apply(_ANY, b.apply(_ANY, x))
        first, *others = b.program.inputs
        samples = (first.samples[0], replace(first.samples[1], layout=b.pick(*LAYOUTS)))
        b.program = replace(b.program, inputs=(replace(first, samples=samples), *others))


def partial_loss(b: Builder) -> None:
    """A compiler sends zeros back through the other outputs, where eager sends nothing."""
    x = b.argument(b.shape(1, 2, 3), "float32")
    x = b.apply(["relu", "relu", "mul", "linear", "abs"], x)
    b.apply(_WITH_SLOPES, x)
    idle = b.apply([*_WITH_SLOPES, *["sqrt", "std", "pow"] * 8], x)
    b.program = replace(b.program, idle=(idle,))
