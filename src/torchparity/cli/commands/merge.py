"""``torchparity merge``."""

from pathlib import Path
from typing import Annotated

import typer

from torchparity.cli.command import SCHEDULING, RunFlags
from torchparity.common import collector
from torchparity.common.errors import UsageError


@collector.paused()
def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="DIR", show_default=False)],
    flags: Annotated[RunFlags, SCHEDULING],
    join: Annotated[bool, typer.Option("--join", help="Accept runs of different plans, such as two suites.")] = False,
) -> None:
    """Combine shards, and check that every planned case has exactly one result.

    A missing or doubled case fails the run, and so do shards of different plans, models or package versions.
    Without --expected, the expectations are those that the shards ran with.
    """
    from torchparity.cli import running
    from torchparity.report import terminal
    from torchparity.results import folders, store
    from torchparity.results import merge as merging
    from torchparity.results.expectations import Expectations

    out, gating = flags.out or Path("reports/merge"), running.Gating.of(flags, Expectations())
    if out.resolve() in [folder.resolve() for folder in sources]:
        raise UsageError(f"--out {out} is one of the folders to merge; choose another")
    gating.read()
    shards = [store.load(folder) for folder in sources]
    merged = merging.join(shards, out) if join else merging.merge(shards, out)
    assert merged.plan
    running.refuse_collisions(out, merged.plan, gating)
    with folders.locked(out):
        if aside := folders.move_aside(out):
            terminal.say(f"moved the earlier results in {out} to {aside}", "yellow", errors=True)
        store.save(merged)
        inherited = merging.gather(shards, out)
        raise typer.Exit(running.conclude(merged, gating if gating.file else running.Gating(configured=inherited)))
