"""Everything that is written from a finished run."""

from pathlib import Path

from torchparity import collector
from torchparity.files import write_text
from torchparity.report import actions, junit, markdown, overview, webpage
from torchparity.results import store
from torchparity.results.gate import Gate
from torchparity.results.store import Run

PAGE, SUMMARY, JUNIT = "report.html", "summary.md", "junit.xml"


def publish(run: Run, gate: Gate) -> Path:
    """Write the run's reports into its folder. Returns the file that a person should open."""
    store.claim(run.folder, [run.folder / name for name in (PAGE, SUMMARY, JUNIT)])
    with collector.paused():
        write_text(run.folder / JUNIT, junit.render(run, gate))
        document = overview.describe(run, gate)
        write_text(run.folder / SUMMARY, markdown.render(document))
        write_text(run.folder / PAGE, webpage.render(document))
    actions.announce(document)
    return run.folder / PAGE
