"""The search: false alarms on the controls of tests/faults over many seeds, and its time on a tiny model."""

import argparse
import runpy
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from torchparity.backends import registry
from torchparity.backends.onnx import dynamo
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.models.case_options import CaseOptions
from torchparity.models.loaded import as_target
from torchparity.models.target import Target
from watch import target

FAULTS = Path(__file__).parents[1] / "tests" / "faults"
REFUSED = {("control_cond_branch.py", "torchscript-onnx")}  # on any seed


def check(file: Path, backend: str, seed: int, search: str = "normal") -> Outcome:
    """The files seed themselves, so that call is given the seed under test."""
    seeding = torch.manual_seed
    with mock.patch.object(torch, "manual_seed", lambda _: seeding(seed)):
        model: Target = as_target(runpy.run_path(str(file))["build"]())
    with tempfile.TemporaryDirectory() as folder:
        return run_check(
            model, registry.create(backend), CaseOptions(seed=seed, search=search), Workspace(Path(folder))
        )


def added_seconds(file: Path) -> float:
    """Of processor time, which a busy machine does not stretch."""
    seconds = []
    for search in ("off", "normal"):
        start = time.process_time()
        check(file, "dynamo-onnx", 0, search)
        seconds.append(time.process_time() - start)
    return seconds[1] - seconds[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    torch.set_num_threads(1)
    dynamo.warm_up()
    controls, statuses = sorted(FAULTS.rglob("control_*.py")), Counter[bool]()
    for seed in range(1, parser.parse_args().seeds + 1):
        for file in controls:  # The exporters take turns, since they share the runtime that might raise the alarm.
            backend = registry.EXPORTERS[seed % 2 and (file.name, registry.EXPORTERS[1]) not in REFUSED]
            outcome = check(file, backend, seed)
            statuses[outcome.status == "pass"] += 1
            if outcome.status != "pass":
                print(f"{file.name}, {backend}, seed {seed}: {outcome.status}: {outcome.detail}", flush=True)
    tiny = [*controls, FAULTS / "hidden" / "empty_cache_first_step.py"]
    held = [
        target(f"false alarms in {statuses.total()} checks", statuses[False], 0),
        target("the most that the search adds to a tiny model", max(map(added_seconds, tiny)), 3, " s"),
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
