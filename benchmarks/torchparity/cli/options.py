"""Flags that several commands share, each declared once so that all spell it alike."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from torchparity.axes import DTYPES, MAX_BATCH_SIZE
from torchparity.errors import UsageError

DEFAULT_TIMEOUT = 1800.0

# Running cases
Out = Annotated[Path | None, Option("--out", metavar="DIR", help="Where results go. [default: reports/COMMAND]")]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", min=1, max=1024, metavar="N", help="Workers at a time. [default: cores]")
]
Threads = Annotated[
    int | None, Option("--threads", min=1, max=1024, metavar="N", help="Threads when timing. [default: cores]")
]
Timeout = Annotated[float, Option("--timeout", min=0.001, metavar="SECONDS", help="Limit for one case.")]
Resume = Annotated[bool, Option("--resume", help="Finish the run in --out.")]
ListCases = Annotated[bool, Option("--list", help="Print the cases, and run none.")]
Shard = Annotated[str | None, Option("--shard", metavar="I/N", help="Run the I-th of N balanced parts, from 1.")]
Expected = Annotated[Path | None, Option("--expected", metavar="FILE", help="Known results; any other is red.")]
UpdateExpected = Annotated[bool, Option("--update-expected", help="Rewrite the rows of --expected that ran.")]

# Axes
Backends = Annotated[
    list[str] | None,
    Option(
        "--backend",
        metavar="NAME",
        help="dynamo-onnx, torchscript-onnx, inductor, another torch.compile back end, a name from the config, "
        "or module:object. Repeatable. [default: the first three]",
    ),
]
DTypes = Annotated[list[str] | None, Option("--dtype", metavar="DTYPE", help=f"{', '.join(DTYPES)}. Repeatable.")]
Devices = Annotated[
    list[str] | None,
    Option("--device", metavar="DEVICE", help="A torch device. Repeat it for a worker on each card. [default: cpu]"),
]
Modes = Annotated[
    list[str] | None, Option("--mode", metavar="MODE", help="inference (eval) or training (train). Repeatable.")
]
Training = Annotated[bool, Option("--training", help="Compare gradients and buffers too; short for --mode training.")]
Scenarios = Annotated[
    list[str] | None, Option("--scenario", metavar="NAME", help="accuracy or performance. Repeatable.")
]
Performance = Annotated[bool, Option("--performance", help="Time the back ends as well.")]
Repeat = Annotated[
    int | None, Option("--repeat", "-n", min=1, max=100_000, metavar="N", help="Timing samples. [default: at least 10]")
]
Shapes = Annotated[
    list[str] | None, Option("--shapes", metavar="KIND", help="static, dynamic or dynamic_batch. Repeatable.")
]
DynamicBatch = Annotated[bool, Option("--dynamic-batch", help="Export once and run at several batch sizes.")]
BatchSize = Annotated[
    int | None, Option("--batch-size", "-b", min=1, max=MAX_BATCH_SIZE, metavar="N", help="Batch size.")
]
SeqLen = Annotated[int | None, Option("--seq-len", min=1, max=2**20, metavar="N", help="Tokens for a text model.")]
Freezing = Annotated[bool, Option("--freezing", help="Let inductor fold the weights in, for inference.")]
ChannelsLast = Annotated[bool, Option("--channels-last", help="Use the channels-last memory format.")]
Reduced = Annotated[bool, Option("--reduced", help="Build a library's model with few layers.")]
Pretrained = Annotated[bool, Option("--pretrained", help="Download real weights in place of seeded ones.")]
Seed = Annotated[int, Option("--seed", min=0, max=2**32 - 2, metavar="N", help="Seed of weights and inputs.")]
KeepExports = Annotated[bool, Option("--keep-exports", help="Keep the checked ONNX files, in exports/ under --out.")]
Precision = Annotated[
    str | None, Option("--precision", metavar="DTYPE", help="Accept float16 or bfloat16 rounding from the back end.")
]
Tolerance = Annotated[
    float | None,
    Option("--tolerance", metavar="SHARE", help="Accept errors up to this share of an output's largest value."),
]
ToleranceReason = Annotated[
    str | None, Option("--tolerance-reason", metavar="TEXT", help="Why; shown with the result.")
]


def devices(given: list[str] | None) -> tuple[str, list[str]]:
    """The kind of device, which is an axis, and its cards, which are not.

    Example:
        >>> devices(["cuda:0", "cuda:1"])
        ('cuda', ['cuda:0', 'cuda:1'])
    """
    parts = [re.fullmatch(r"([a-z_][a-z0-9_]*)(?::(\d{1,3}))?", text.strip().lower()) for text in given or ["cpu"]]
    found = [part for part in parts if part]
    if len(found) < len(parts):
        raise UsageError(
            f"--device takes a torch device such as cpu, cuda or xpu:1, not {(given or [])[parts.index(None)]!r}"
        )
    kind = found[0][1]
    if any(part[1] != kind for part in found):
        raise UsageError("one run uses one kind of device; repeat --device only to name several cards")
    return kind, [] if kind == "cpu" else list(dict.fromkeys(f"{kind}:{int(part[2] or 0)}" for part in found))
