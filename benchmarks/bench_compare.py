"""How often ``compare`` fails for a rerun, and for a planted 15% slow-down. Needs an idle machine.

Each comparison is of two runs of `torchparity check` that take turns at timing, as in the workflow that `init` writes.
They time one of two models on ``torchscript-onnx``. For a planted slow-down, the new run draws out each of its calls.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from torchparity.results import folders, store
from torchparity.results.comparing import compare
from watch import target

RERUNS, PLANTED, SLOW_DOWN = 40, 20, 0.15
SUBJECTS = Path(__file__).with_name("bench_compare_subjects.py")
MODELS = [f"{SUBJECTS}:convolutional", f"{SUBJECTS}:transformer"]


def compared(folder: Path, model: str, slow_down: float, flags: list[str]) -> compare.Comparison:
    command = [sys.executable, "-m", "torchparity", "check", model, "--backend", f"{SUBJECTS}:Slowed", *flags]
    command += ["--scenario", "performance", "--take-turns", str(folder / "turns"), "--out"]
    sides = {folder / "old": 0, folder / "new": slow_down}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    runs = [
        subprocess.Popen([*command, str(out)], env=os.environ | {"SLOW_DOWN": str(share)}, **quiet)  # type: ignore[call-overload]
        for out, share in sides.items()
        if not folders.has_run(out)
    ]
    if any([run.wait() for run in runs]):  # noqa: C419 (wait for both)
        raise SystemExit(f"a run in {folder} failed")
    found = compare.compare(store.load(folder / "old"), store.load(folder / "new"))
    (timing,) = found.timings
    print(f"planted {slow_down:+4.0%}, measured {timing.ratio - 1:+6.1%}: {timing.outcome}", flush=True)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `torchparity check`.")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and reuse those that it holds")
    arguments, flags = parser.parse_known_args()
    false_alarms = missed = 0
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(RERUNS + PLANTED):
            is_planted = number % 3 == 2
            folder = (arguments.keep or Path(scratch)) / str(number)
            passed = compared(folder, MODELS[number % 2], SLOW_DOWN * is_planted, flags).passed
            false_alarms += not (is_planted or passed)
            missed += is_planted and passed
    held = [target(f"false alarms in {RERUNS} reruns", false_alarms, 0), target(f"missed of {PLANTED}", missed, 1)]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
