"""Everything that is written from a finished run."""

from pathlib import Path

from torchparity.results import pytorch_csv, store
from torchparity.results.gate import Gate
from torchparity.results.store import Run


def publish(run: Run, gate: Gate) -> Path:
    """Write the run's tables and reports into its folder. Returns the file that a person should open."""
    benched = [result for result in run.results if result.experiment in ("check", "bench")]
    store.claim(run.folder, pytorch_csv.write_all(run.folder, benched))
    return run.folder / store.RESULTS
