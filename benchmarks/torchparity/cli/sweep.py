"""``torchparity sweep``."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from torchparity.axes import DTYPES, choose
from torchparity.cli import options as o
from torchparity.errors import UsageError

Models = Annotated[
    list[str] | None,
    Option("--model", metavar="NAME", help="A short name, such as alexnet or opt-125m, or any TARGET. Repeatable."),
]
BatchSizes = Annotated[
    list[int] | None,
    Option("--batch-size", "-b", min=1, max=o.MAX_BATCH_SIZE, metavar="N", help="Repeatable. [default: 1, 32 to 8192]"),
]
Grid = Annotated[
    Path | None, Option("--grid", metavar="FILE", help="Lines of model,mode,batch_size, in place of the default grid.")
]
Optimizer = Annotated[str, Option("--optimizer", metavar="NAME", help="For training: sgd, momentum or adam.")]
PredictOnly = Annotated[bool, Option("--predict-only", help="Predict the memory of every point, and run none.")]
MemoryBudget = Annotated[
    str | None,
    Option("--memory-budget", metavar="SIZE", help="What a point may take, such as 8GiB. [default: what is free]"),
]
TimeBudget = Annotated[float, Option("--time-budget", metavar="SECONDS", help="What a point's steps may take.")]
Backends = Annotated[
    list[str] | None,
    Option(
        "--backend", metavar="NAME", help="Any back end of `check`, timed if it passes. Repeatable. [default: eager]"
    ),
]
AppendLog = Annotated[bool, Option("--append-log", help="Add new points to the results in --out.")]


def sweep(
    model: Models = None,
    mode: o.Modes = None,
    batch_size: BatchSizes = None,
    grid: Grid = None,
    seq_len: o.SeqLen = None,
    optimizer: Optimizer = "sgd",
    predict_only: PredictOnly = False,
    memory_budget: MemoryBudget = None,
    time_budget: TimeBudget = 30.0,
    repeat: o.Repeat = None,
    backend: Backends = None,
    dtype: o.DTypes = None,
    device: o.Devices = None,
    seed: o.Seed = 0,
    out: o.Out = None,
    append_log: AppendLog = False,
    jobs: o.Jobs = None,
    threads: o.Threads = None,
    timeout: o.Timeout = o.DEFAULT_TIMEOUT,
    resume: o.Resume = False,
    list_cases: o.ListCases = False,
    shard: o.Shard = None,
    expected: o.Expected = None,
    update_expected: o.UpdateExpected = False,
) -> None:
    """Sweep models x modes x batch sizes for memory and throughput.

    Every point gets a predicted peak memory, worked out without allocating. Those within the memory and
    time budgets are then run. The default grid has 440 points; --list prints them.
    """
    from torchparity.cli import running
    from torchparity.experiments.parity import config
    from torchparity.experiments.sweep import grid as grids
    from torchparity.experiments.sweep import plan
    from torchparity.models import names

    if not (time_budget > 0 and math.isfinite(time_budget)):
        raise UsageError(f"--time-budget takes a number of seconds above 0, not {time_budget}")
    configured, (kind, cards) = config.read(), o.devices(device)
    points = grids.select(grid, model or [], mode or [], batch_size or [], configured.targets)
    for name in {point.model for point in points} & configured.targets.keys():
        names.check(configured.targets[name].target)
    for name in backend or []:
        configured.backend(name)
    axes = plan.Axes(
        backends=backend or [plan.EAGER],
        dtypes=[choose("dtype", text, DTYPES) for text in dtype or ["float32"]],
        device=kind,
        optimizer=choose("optimizer", optimizer, plan.OPTIMIZERS),
        seq_len=seq_len,
        seed=seed,
    )
    settings = plan.Settings(
        predict_only=predict_only,
        memory_budget=None if memory_budget is None else plan.parse_size(memory_budget),
        time_budget=time_budget,
        repeat=repeat or plan.Settings().repeat,
        backends=configured.backends,
        targets={name: table.spec() for name, table in configured.targets.items()},
    )
    options = running.run_options(
        out or Path("reports/sweep"), jobs, threads, timeout, resume, shard, append=append_log
    )
    experiment, gating = plan.experiment(points, axes, settings, cards), running.Gating(expected, update_expected)
    try:
        raise typer.Exit(running.run(experiment, options, gating, list_only=list_cases))
    except UsageError as error:
        # Only a worker can tell that a library lacks a model, and only the grid knows on which line it stands.
        where = next((point.where for point in points if str(error).startswith(f"{point.model}: ")), "")
        raise UsageError(f"{where}: {error}" if where else str(error)) from None
