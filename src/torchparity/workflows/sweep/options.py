"""The flags of ``sweep``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from torchparity.common import flags as o
from torchparity.common.axes import MAX_BATCH_SIZE

OPTIMIZERS = ("sgd", "momentum", "adam")
DEFAULT_TIME_BUDGET = 30.0


@dataclass(frozen=True, kw_only=True)
class SweepOptions(o.Options):
    model: Annotated[
        list[str], Option(metavar="NAME", help="A short name, such as alexnet or opt-125m, or any TARGET. Repeatable.")
    ] = o.repeatable()
    mode: o.Modes = o.repeatable()
    batch_size: Annotated[
        list[int],
        Option(
            "--batch-size", "-b", min=1, max=MAX_BATCH_SIZE, metavar="N", help="Repeatable. [default: 1, 32 to 8192]"
        ),
    ] = o.repeatable()
    grid: Annotated[
        Path | None, Option(metavar="FILE", help="Lines of model,mode,batch_size, in place of the default grid.")
    ] = None
    seq_len: o.SeqLen = None
    optimizer: Annotated[str, Option(metavar="NAME", help="For training: sgd, momentum or adam.")] = OPTIMIZERS[0]
    predict_only: Annotated[bool, Option("--predict-only", help="Predict the memory of every point, and run none.")] = (
        False
    )
    memory_budget: Annotated[
        str | None, Option(metavar="SIZE", help="What a point may take, such as 8GiB. [default: what is free]")
    ] = None
    time_budget: Annotated[float, Option(metavar="SECONDS", help="What a point's steps may take.")] = (
        DEFAULT_TIME_BUDGET
    )
    repeat: o.Repeat = None
    backend: Annotated[
        list[str],
        Option(metavar="NAME", help="Any back end of `check`, timed if it passes. Repeatable. [default: eager]"),
    ] = o.repeatable()
    dtype: o.DTypes = o.repeatable()
    device: o.Devices = o.repeatable()
    seed: o.Seed = 0
