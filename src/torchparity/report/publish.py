"""Everything that is written from a finished run."""

from pathlib import Path

from torchparity.common import collector
from torchparity.common.files import write_text
from torchparity.report import overview
from torchparity.report.formats import actions, junit, markdown, webpage
from torchparity.results import folders
from torchparity.results.folders import JUNIT, PAGE, SUMMARY
from torchparity.results.gate import Gate
from torchparity.results.store import Run


def publish(run: Run, gate: Gate) -> Path:
    """Write the run's reports into its folder. Returns the file that a person should open."""
    folders.claim(run.folder, folders.REPORTS)
    with collector.paused():
        write_text(run.folder / JUNIT, junit.render(run, gate))
        document = overview.describe(run, gate)
        write_text(run.folder / SUMMARY, markdown.render(document))
        write_text(run.folder / PAGE, webpage.render(document))
    actions.announce(document)
    return run.folder / PAGE
