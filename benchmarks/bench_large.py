"""Memory and time of checks of large models. Name any of harness, exporters, 3b and 1b. The last needs 16 GB."""

import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from torchparity.results.record import Activity, Result, Stage, Status
from torchparity.results.store import Run
from torchparity.runner.execute import execute
from torchparity.runner.jobs import RunOptions
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner
from watch import target

SUBJECTS = Path(__file__).with_name("bench_large_subjects.py")
SMALL_PARAMETERS = 95_691_776
# A bare script builds the model, exports or compiles it, and calls that. All eager calls count as the harness's,
# except those with which loading generates the tokens.
HARNESS = (Stage.EAGER, Stage.REFERENCE, Stage.COMPARE)


class Sampler:
    """Follows a run, as the terminal's progress does."""

    def __init__(self) -> None:
        self.peak_bytes = 0  # of all processes together. Pages that they share count for each.
        self.seconds: dict[Stage, float] = defaultdict(float)

    def started(self, run: Run, remaining: int) -> None:
        self._last = time.monotonic()

    def activity(self, current: list[Activity]) -> None:
        for each in current:
            self.seconds[each.stage] += time.monotonic() - self._last
        self._last = time.monotonic()
        with suppress(psutil.Error):  # A process has just ended.
            *others, largest = sorted([psutil.Process(), *psutil.Process().children(recursive=True)], key=_resident)
            self.peak_bytes = max(self.peak_bytes, _peak(largest) + sum(map(_resident, others)))

    def note(self, message: str) -> None:
        print(message)

    def result(self, result: Result) -> None:
        if result.status != Status.PASS:
            raise SystemExit(f"{result.case_id}: {result.status}, {result.detail}")


def _resident(process: psutil.Process) -> int:
    return process.memory_info().rss


def _peak(process: psutil.Process) -> int:
    """The kernel's own count, which misses nothing between two samples."""
    with suppress(FileNotFoundError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                return int(line.split()[1]) * 1024
    return 0


def check(subject: str, backend: str, **options: Any) -> int:
    """Returns the peak."""
    experiment = Planner(CheckOptions(targets=[f"{SUBJECTS}:{subject}"], backend=[backend], **options)).experiment()
    with tempfile.TemporaryDirectory() as out:
        (result,) = execute(experiment, RunOptions(Path(out), threads=1, timeout=7200), sampler := Sampler()).results
    assert result.accuracy
    seconds, accuracy = sum(sampler.seconds.values()), result.accuracy
    share = sum(sampler.seconds[stage] for stage in HARNESS) / seconds
    print(
        f"{subject}: {len(accuracy.inputs) + accuracy.searched} inputs, a sensitivity of {accuracy.sensitivity:.1g}, "
        f"{sampler.peak_bytes / 1e9:.2f} GB and {seconds:.0f} s ({result.cpu_seconds:.0f} s of processor time), "
        f"of which the harness takes {share:.0%}"
    )
    print("  " + ", ".join(f"{stage} {spent:.0f} s" for stage, spent in sampler.seconds.items()), *accuracy.notes)
    return sampler.peak_bytes


def harness() -> bool:
    backend, held = f"{SUBJECTS}:AddsNothing", []
    idle = check("tiny", backend)
    for dtype, size in (("float32", 4), ("bfloat16", 2)):
        ratio = (check(f"small_{dtype}", backend) - idle) / (SMALL_PARAMETERS * size)
        held.append(target(f"the harness's peak in {dtype}, in multiples of the weights", ratio, 1.5))
    return all(held)


def exporters() -> bool:
    """The peak with TorchScript lies inside ``torch.onnx.export``."""
    held = []
    for backend, limit in (("dynamo-onnx", 3), ("torchscript-onnx", 5.5)):
        idle, peak = (check(each, backend, generate=True, max_new_tokens=4) for each in ("tiny", "small_float32"))
        ratio = (peak - idle) / (SMALL_PARAMETERS * 4)
        held.append(target(f"--generate on {backend}, in multiples of the weights", ratio, limit))
    return all(held)


def compiled() -> bool:
    return target("3B parameters in bfloat16, on inductor", check("llama_3b", "inductor") / 1e9, 12, " GB")


def generating() -> bool:
    peak = check("llama_1b", "dynamo-onnx", generate=True)
    return target("1B parameters with --generate, on dynamo-onnx", peak / 1e9, 16, " GB")


def main() -> int:
    parts = {"harness": harness, "exporters": exporters, "3b": compiled, "1b": generating}
    if not set(sys.argv[1:]) <= parts.keys():
        raise SystemExit(__doc__)
    held = [parts[name]() for name in sys.argv[1:] or parts]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
