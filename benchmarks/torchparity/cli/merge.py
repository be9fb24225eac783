"""``torchparity merge``."""

from pathlib import Path
from typing import Annotated

import typer

from torchparity import collector
from torchparity.cli.command import SCHEDULING, RunFlags
from torchparity.errors import UsageError


@collector.paused(to_the_end=True)
def merge(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", show_default=False)],
    flags: Annotated[RunFlags, SCHEDULING],
) -> None:
    """Combine shards, and check that every planned case has exactly one result.

    A missing or doubled case fails the run, and so do shards of different plans or package versions. Without
    --expected, the expectations are those that the shards ran with.
    """
    from torchparity.cli import running
    from torchparity.report import terminal
    from torchparity.results import merge as merging
    from torchparity.results import store

    out, expected, update_expected = flags.out or Path("reports/merge"), flags.expected, flags.update_expected
    if out.resolve() in [folder.resolve() for folder in folders]:
        raise UsageError(f"--out {out} is one of the folders to merge; choose another")
    running.Gating(expected, update_expected).read()
    shards = [store.load(folder) for folder in folders]
    merged = merging.merge(shards, out)
    with store.locked(out):
        if aside := store.move_aside(out):
            terminal.say(f"moved the earlier results in {out} to {aside}", "yellow", errors=True)
        store.save(merged)
        inherited = merging.gather(shards, out)
        gating = running.Gating(expected, update_expected) if expected else running.Gating(configured=inherited)
        raise typer.Exit(running.conclude(merged, gating))
