"""``torchparity fuzz``."""

from dataclasses import replace
from typing import Annotated

import typer

from torchparity.cli.command import RunFlags, Without
from torchparity.workflows.fuzz.options import MAX_SECONDS, FuzzOptions


def fuzz(options: FuzzOptions, flags: Annotated[RunFlags, Without({"threads", "take_turns", "timeout"})]) -> None:
    """Find a back end's faults with random programs.

    Each wrong result or crash is shrunk to a few lines, and written to DIR/findings as a target for `check`
    and `explain`, with the draft of a bug report.
    """
    from torchparity.cli import running
    from torchparity.runner import machine
    from torchparity.workflows.fuzz import plan

    # Each check has its own time limit, so a case needs none.
    flags = replace(flags.writing_to("fuzz"), timeout=2 * MAX_SECONDS)
    assert flags.out
    _, shards = running.run_options(flags).shard or (1, 1)
    experiment = plan.experiment(options, shards * (flags.jobs or machine.cores()), flags.out)
    raise typer.Exit(running.run(experiment, flags))
