"""``torchparity report``."""

from pathlib import Path
from typing import Annotated

import typer

from torchparity.common import collector


@collector.paused()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR", show_default=False)]) -> None:
    """Write the reports of a run into its folder: report.html, summary.md and junit.xml.

    Every run and every merge writes them by itself. Use this for a run that was interrupted, or one that an
    earlier release made. Under GitHub Actions it also writes the step summary and annotations. The exit code
    is the run's: 0 if it passed, 1 if not.
    """
    from torchparity.report import publish, terminal
    from torchparity.results import gate, store

    run = store.load(folder)
    run.warnings += filter(None, [run.outdated])
    verdict = gate.judge(run)
    terminal.verdict(run, verdict, publish.publish(run, verdict))
    raise typer.Exit(verdict.exit_code)
