"""Everything that is written from a finished run."""

from pathlib import Path

from torchparity.results import store
from torchparity.results.gate import Gate
from torchparity.results.store import Run


def publish(run: Run, gate: Gate) -> Path:
    """Write the run's reports into its folder. Returns the file that a person should open."""
    return run.folder / store.RESULTS
