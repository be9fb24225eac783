"""``torchparity merge``."""

from pathlib import Path
from typing import Annotated

import typer

from torchparity import collector
from torchparity.cli import options as o
from torchparity.errors import UsageError


@collector.paused(to_the_end=True)
def merge(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", show_default=False)],
    out: o.Out = None,
    expected: o.Expected = None,
    update_expected: o.UpdateExpected = False,
) -> None:
    """Join shards, and hold them against their plan.

    A missing or doubled case is red, and so are shards of different plans or package versions. Without
    --expected, the expectations are those that the shards ran with.
    """
    from torchparity.cli import running
    from torchparity.report import terminal
    from torchparity.results import merge as merging
    from torchparity.results import store

    out = out or Path("reports/merge")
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
