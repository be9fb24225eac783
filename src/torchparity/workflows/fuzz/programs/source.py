"""A program as Python source: a target for ``check``, and the model of a stand-alone reproducer."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from torchparity.workflows.fuzz.programs.program import OTHER_SIZE, Input, Program

AXIS = "size"


def literal(each: Input, sample: int) -> str:
    """An input's value as an expression."""
    data = each.data(sample)
    kind: Any = bool if each.dtype == "bool" else int if "int" in each.dtype else float
    values: Any = [kind(value) for value in data.values]
    if each.is_number:
        return str(values[0])
    dtype = "" if each.dtype in ("float32", "int64", "bool") else f", dtype=torch.{each.dtype}"
    if len(values) > 24:
        text = f"torch.tensor({values}{dtype}).reshape({', '.join(map(str, data.shape))})"
    else:
        for size in reversed(data.shape):
            values = [values[start : start + size] for start in range(0, len(values), size)]
        text = f"torch.tensor({values[0]}{dtype})"
    return re.sub(r"\b(nan|inf)\b", r"torch.\1", text) + data.view


def _passed(program: Program, sample: int, moved: str = "") -> dict[str, str]:
    """An expression for each parameter. They are evaluated in this order."""
    views = [step for step in program.steps if step.by_caller]
    codes = {each.name: literal(each, sample) + moved * (not each.is_number) for each in program.arguments}
    codes |= {base: f"({base} := {codes[base]})" for base in {step.operands[0] for step in views}}
    return codes | {step.result: step.view_in(sample) for step in views}


def wrapped(line: str, indent: int) -> str:
    """A line that is broken, if it is long, inside its brackets."""
    margin = " " * indent
    return textwrap.fill(
        line,
        120,
        initial_indent=margin,
        subsequent_indent=margin + "    ",
        break_on_hyphens=False,
        break_long_words=False,
    )


def model(program: Program, weights: Sequence[str] | None = None) -> str:
    """The class ``Model``. ``weights`` are expressions that stand in for the weights' literal values."""
    own = [each for each in program.inputs if each.is_weight]
    values = weights or [literal(each, 0) for each in own]
    buffers = [
        wrapped(f'self.register_buffer("{each.name}", {value})', 8) for each, value in zip(own, values, strict=True)
    ]
    constructor = ["    def __init__(self):", "        super().__init__()", *buffers, ""] if own else []
    returned = ", ".join(f"self.{name}" if name in [each.name for each in own] else name for name in program.outputs)
    lines = zip(program.steps, program.lines({each.name: f"self.{each.name}" for each in own}), strict=True)
    body = [*(line for step, line in lines if not step.by_caller), f"return {returned}"]
    header = f"    def forward(self, {', '.join(program.parameters)}):"
    return "\n".join(["class Model(torch.nn.Module):", *constructor, header, *(f"        {line}" for line in body)])


def part(program: Program) -> str:
    """The model in the form that a reproducer takes."""
    text = model(program, [f'weights["{each.name}"]' for each in program.inputs if each.is_weight])
    if "def __init__" not in text:
        text = text.replace("Module):\n", "Module):\n    def __init__(self):\n        super().__init__()\n\n", 1)
    text = text.replace("class Model(", "class Part(").replace("__init__(self)", "__init__(self, weights)")
    return f"{text}{',' * (len(program.outputs) == 1)}\n"


def data(program: Program, allowed: Sequence[dict[str, float]], device: str) -> str:
    """A reproducer's weights, inputs and tolerances, as an expression."""

    def entries(codes: dict[str, str]) -> str:
        return "{" + ", ".join(f'"{name}": {code}' for name, code in codes.items()) + "},"

    moved = f'.to("{device}")' * (device != "cpu")
    weights = entries({each.name: literal(each, 0) + moved for each in program.inputs if each.is_weight})
    inputs = [wrapped(entries(_passed(program, sample, moved)), 12) for sample in range(program.sample_count)]
    bounds = [f"            {each},".replace(": inf", ": torch.inf") for each in allowed]
    lines = [
        wrapped(f'"weights": {weights}', 8),
        '        "inputs": [',
        *inputs,
        "        ],",
        '        "allowed": [',
        *bounds,
    ]
    return "\n".join(["{", *lines, "        ],", "    }"])


def arguments(program: Program, sample: int, indent: int) -> str:
    """One sample's arguments as a tuple, over several lines."""
    items = [wrapped(f"{code},", indent + 4) for code in _passed(program, sample).values()]
    return "\n".join(["(", *items, f"{' ' * indent})"])


def imports(program: Program) -> str:
    return "import torch" + "\nimport torch.nn.functional as F" * any("F." in line for line in program.lines())


def target(program: Program, summary: str) -> str:
    """A file whose ``build`` returns the program as a target."""
    dims = program.dynamic_dims()
    more = [f"        {arguments(program, sample, 8)}," for sample in range(1, program.sample_count)]
    axes = [f'        dynamic_axes=[Axis("{AXIS}", {dims}, sizes=[{OTHER_SIZE}])],'] if dims else []
    lines = [
        f'"""{summary}"""',
        "",
        imports(program),
        "",
        f"from torchparity import {'Axis, ' * bool(dims)}Target",
        "\n",
        model(program),
        "\n",
        "def build():",
        f"    example = {arguments(program, 0, 4)}",
        "    more_inputs = [",
        *more,
        "    ]",
        "    return Target(",
        "        Model(),",
        "        example,",
        "        more_inputs=more_inputs,",
        *axes,
        *([f"        loss_on={program.loss_on},".replace("'", '"')] if program.loss_on else []),
        "        probes=False,",
        "    )",
    ]
    return "\n".join(lines) + "\n"
