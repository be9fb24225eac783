"""The harness's own cost for a case, the parent's memory over 100 cases, and the balance of eight shards."""

import statistics
import sys
import tempfile
from pathlib import Path

from torchparity.runner import jobs
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner
from watch import target, watch

CASES = 100
# The model and the back end cost next to nothing, so what is left is the worker, the verdict and the record.
SOURCE = """
import torch

class Itself:
    def prepare(self, request):
        return request.module

def __getattr__(name):
    return lambda: (torch.nn.Linear(8, 8), (torch.randn(4, 8),))
"""


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tiny.py")
        file.write_text(SOURCE)
        command = [sys.executable, "-m", "torchparity", "check", "--backend", f"{file}:Itself", "--jobs", "1"]
        command += ["--out", f"{folder}/out", *(f"{file}:model_{number}" for number in range(CASES))]
        seconds = watch(command).seconds
        parent = watch(command, memory=True).parent_bytes
    # The first half of the samples holds the start; the last few hold the writing of the report.
    middle, late = (parent[int(len(parent) * share)] / 2**20 for share in (0.5, 0.9))
    print(f"{CASES} cases in {seconds:.1f} s, imports included; parent {middle:.1f} MiB halfway, {late:.1f} MiB late")
    planned = Planner(CheckOptions(suite=["timm_models"], backend=["dynamo-onnx", "torchscript-onnx"])).experiment()
    costs = [sum(job.cost for job in jobs.select(planned.jobs, (i, 8))) for i in range(1, 9)]
    print("recorded seconds of eight timm shards:", ", ".join(f"{cost:.0f}" for cost in costs))
    held = [
        target("time for a case", seconds / CASES, 1, " s"),
        target("growth of the parent", late - middle, 1, " MiB"),
        target("furthest shard from the mean", 100 * max(abs(c / statistics.fmean(costs) - 1) for c in costs), 10, "%"),
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
