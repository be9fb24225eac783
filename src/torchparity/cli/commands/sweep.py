"""``torchparity sweep``."""

from typing import Annotated

import typer

from torchparity.cli.command import RunFlags, Without
from torchparity.common.errors import UsageError
from torchparity.workflows.sweep.options import SweepOptions


def sweep(
    options: SweepOptions,
    flags: Annotated[RunFlags, Without({"take_turns"})],
    append_log: Annotated[bool, typer.Option("--append-log", help="Add new points to the results in --out.")] = False,
) -> None:
    """Sweep models x modes x batch sizes for memory and throughput.

    Every point gets a predicted peak memory, worked out without allocating. Those within the memory and
    time budgets are then run. The default grid has 440 points; --list prints them.
    """
    from torchparity.cli import running
    from torchparity.workflows.check import config
    from torchparity.workflows.sweep import grid, plan

    known = config.read()
    points = grid.select(options.grid, options.model, options.mode, options.batch_size, known.targets)
    experiment = plan.experiment(points, options, known)
    try:
        raise typer.Exit(running.run(experiment, flags.writing_to("sweep"), append=append_log))
    except UsageError as error:
        # Only a worker can tell that a library lacks a model, and only the grid knows on which line it stands.
        where = next((point.where for point in points if point.model == error.model), "")
        raise UsageError(f"{where}: {error}" if where else str(error)) from None
