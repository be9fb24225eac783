"""Memory and time on inputs of ten times the usual size."""

import os
import resource
import sys
import tempfile
from pathlib import Path

from torchparity.results import store
from watch import target, watch

TORCHPARITY = [sys.executable, "-m", "torchparity"]
SUBJECTS = Path(__file__).with_name("bench_scale_subjects.py")


def check(subject: str, size: int) -> tuple[int, float]:
    """The peak bytes of all the run's processes, and the processor seconds of its case."""
    os.environ["SIZE"] = str(size)
    with tempfile.TemporaryDirectory() as out:
        command = [*TORCHPARITY, "check", f"{SUBJECTS}:{subject}", "--backend", "torchscript-onnx", "--out", out]
        peak = watch(command, memory=True).peak_bytes
        (result,) = store.load(Path(out)).results
    print(f"{subject}, {size}: {peak / 1e9:.2f} GB and {result.cpu_seconds:.1f} s")
    return peak, result.cpu_seconds


def refusal_seconds(size: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        grid = Path(folder, "grid.csv")
        grid.write_text("alexnet,eval,32\n" * (size // 16))
        return watch([*TORCHPARITY, "sweep", "--grid", str(grid), "--out", folder], exit_codes=(2,)).seconds


def main() -> int:
    held = [target("refusing a grid of 33 MB", refusal_seconds(33_000_000), 2, " s")]
    (few, _), (many, _) = check("many_inputs", 20), check("many_inputs", 200)
    held.append(target("memory that 180 more inputs add", (many - few) / 1e6, 50, " MB"))
    (_, short), (_, long) = check("many_tensors", 100), check("many_tensors", 200)
    held.append(target("time for 200 tensors over that for 100", long / short, 2.2))
    # Sampling may miss a short peak, which the kernel's own count for the largest process does not.
    peak = max(check("large_output", 400)[0], 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    held.append(target("memory for an output of 400 MB, in multiples of its size", peak / 400e6, 6))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
