"""The search: false alarms on the controls of tests/faults over many seeds, and its time on a tiny model."""

import argparse
import itertools
import os
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch._inductor.utils import fresh_cache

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
MOST_SECONDS = {"torchscript-onnx": 3, "dynamo-onnx": 3, "inductor": 15}  # that the search may add to a tiny model


def check(file: Path, backend: str, seed: int, search: str = "normal") -> Outcome:
    """The files seed themselves, so that call is given the seed under test."""
    seeding = torch.manual_seed
    with mock.patch.object(torch, "manual_seed", lambda _: seeding(seed)):
        model: Target = as_target(runpy.run_path(str(file))["build"]())
    with tempfile.TemporaryDirectory() as folder:
        return run_check(
            model, registry.create(backend), CaseOptions(seed=seed, search=search), Workspace(Path(folder))
        )


def added_seconds(file: Path, backend: str) -> float:
    """Of processor time, which a busy machine does not stretch. It includes that of the C++ compiler."""
    seconds = []
    for search in ("off", "normal"):
        with fresh_cache():
            start = sum(os.times()[:4])
            check(file, backend, 0, search)
            seconds.append(sum(os.times()[:4]) - start)
    return seconds[1] - seconds[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--backend", action="append", choices=list(MOST_SECONDS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dynamo.warm_up()
    held = []
    for backend in arguments.backend or MOST_SECONDS:
        controls = [file for file in sorted(FAULTS.rglob("control_*.py")) if (file.name, backend) not in REFUSED]
        statuses = Counter[bool]()
        for seed, file in itertools.product(range(1, arguments.seeds + 1), controls):
            outcome = check(file, backend, seed)
            statuses[outcome.status == "pass"] += 1
            if outcome.status != "pass":
                print(f"{file.name}, {backend}, seed {seed}: {outcome.status}: {outcome.detail}", flush=True)
        held.append(target(f"{backend}: false alarms in {statuses.total()} checks", statuses[False], 0))
        added, name = max((added_seconds(file, backend), file.name) for file in controls)
        held.append(target(f"{backend}: the most that the search adds ({name})", added, MOST_SECONDS[backend], " s"))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
