"""The flags of ``amp``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from torchparity.common import flags as o

DEFAULT_STEPS = 5


@dataclass(frozen=True, kw_only=True)
class AmpOptions(o.Options):
    opt_level: Annotated[
        list[str], Option(metavar="LEVEL", help="O0 float32, O1 autocast, O2 half with master weights, O3 pure half.")
    ] = o.repeatable()
    loss_scale: Annotated[
        list[str], Option(metavar="SCALE", help="default, dynamic or a number. [default: default, 1.0, 128.0, dynamic]")
    ] = o.repeatable()
    keep_batchnorm_fp32: Annotated[list[str], Option(metavar="VALUE", help="default, True or False.")] = o.repeatable()
    optimizer: Annotated[
        list[str], Option(metavar="NAME", help="sgd (compared bit for bit) or fused-adam (timed).")
    ] = o.repeatable()
    dtype: Annotated[list[str], Option("--dtype", metavar="DTYPE", help="float16 or bfloat16. [default: float16]")] = (
        o.repeatable()
    )
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="A torchvision name, or a TARGET. [default: resnet50; on a CPU, small-resnet]"),
    ] = None
    dataset: Annotated[
        Path | None, Option(metavar="DIR", help="Images, in a folder for each class. [default: seeded noise]")
    ] = None
    batch_size: o.BatchSize = None
    steps: Annotated[int, Option(min=1, max=100_000, metavar="N", help="Training steps.")] = DEFAULT_STEPS
    seed: o.Seed = 0
    baseline: Annotated[Path | None, Option(metavar="DIR", help="An earlier run, whose bits must be matched.")] = None
    nproc: Annotated[int, Option(min=1, max=64, metavar="N", help="Processes, with DistributedDataParallel.")] = 1
    device: o.Devices = o.repeatable()
    threads: Annotated[int, Option(min=1, max=1024, metavar="N", help="Threads of each process.")] = 1
