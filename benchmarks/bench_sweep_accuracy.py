"""A sweep's predictions against real runs, as a Markdown table.

The sweep measures tensor memory with the ledger that also predicts it. So this script runs each point once
more, in a plain loop, and reads the CPU allocator's own records from the profiler.
"""

import argparse
import csv
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from torchparity.measure.memory import tensor_bytes
from torchparity.models import tree
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites import sweep_models
from watch import target, watch

GRID = Path(__file__).parents[1] / "ci" / "sweep-grid.csv"


def allocator_peaks(model: str, training: bool, batch: int) -> tuple[int, int]:
    """The allocator's highest level at the end of an operator, and at any time: the latter has the workspaces."""
    built = sweep_models.build(model, CaseOptions(batch_size=batch, training=training)).target
    module = built.module.train(training)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.0)
    held = tensor_bytes([*module.parameters(), *module.buffers(), *built.args])
    with torch.profiler.profile(profile_memory=True) as profiler, torch.set_grad_enabled(training):
        output = module(*built.args, **built.kwargs)
        if training:
            leaves = [leaf for leaf in tree.leaves(output, "out").values() if torch.is_tensor(leaf)]
            torch.stack([leaf.mean() for leaf in leaves]).sum().backward()
            optimizer.step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event for event in events if event.name() == "[memory]"]
    levels = np.array([0, *itertools.accumulate(event.nbytes() for event in changes)])
    ends = [0]
    for event in events:
        if event.name().startswith("aten::") and event.start_ns() >= ends[-1]:  # not within another operator
            ends.append(event.end_ns())
    between = levels[np.searchsorted([event.start_ns() for event in changes], ends, side="right")]
    return held + int(between.max()), held + int(levels.max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="a sweep of short names in eager, float32 and SGD, on the CPU")
    folder = parser.parse_args().results
    with tempfile.TemporaryDirectory() as out:
        if folder is None:
            watch([sys.executable, "-m", "torchparity", "sweep", "--grid", str(GRID), "--repeat", "1", "--out", out])
        with Path(folder or out, "sweep.csv").open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["status"] == "pass"]
    print("| model | mode | batch | predicted | measured | allocator | error | with workspaces | process |")
    print("| --- | --- |" + " ---: |" * 7)
    errors = []
    for row in rows:
        predicted, measured, process = (int(row[f"{name}_peak_bytes"]) for name in ("predicted", "measured", "process"))
        tensors, everything = allocator_peaks(row["model"], row["mode"] == "training", int(row["batch_size"]))
        errors.append(max((100 * (predicted / real - 1) for real in (measured, tensors)), key=abs))
        sizes = [f"{size / 2**20:.1f}" for size in (predicted, measured, tensors, everything, process)]
        cells = [row["model"], row["mode"], row["batch_size"], *sizes[:3], f"{errors[-1]:+.1f}%", *sizes[3:]]
        print(f"| {' | '.join(cells)} |", flush=True)
    models = {row["model"] for row in rows}
    print(f"\n{len(rows)} points over {len(models)} models; sizes in MiB")
    return 0 if target("worst error", max(map(abs, errors)), 10, "%") and len(rows) >= 20 and len(models) >= 6 else 1


if __name__ == "__main__":
    sys.exit(main())
