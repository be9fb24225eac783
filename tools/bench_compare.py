"""How often ``compare`` fails for a rerun, and for a planted 25% slow-down. Needs an idle machine.

Each of 21 runs is a `torchparity check` of its own. It times two models on ``torchscript-onnx``, and on a
back end that draws every call of it out by a quarter. Each run is compared with the next one twice: as it
is, and with the drawn-out timing of one model in place of the true one.
"""

import argparse
import itertools
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from torchparity.results import compare, folders, store
from torchparity.results.store import Run
from watch import target, watch

COMPARISONS = 20
SUBJECTS = Path(__file__).with_name("bench_compare_subjects.py")
MODELS = [f"{SUBJECTS}:convolutional", f"{SUBJECTS}:transformer"]
BACKEND, SLOWED = "torchscript-onnx", f"{SUBJECTS}:Slowed"


def measure(out: Path, flags: list[str]) -> Run:
    if not folders.has_run(out):
        cases = [*MODELS, "--backend", BACKEND, "--backend", SLOWED, "--scenario", "performance"]
        watch([sys.executable, "-m", "torchparity", "check", *cases, "--out", str(out), *flags])
    return store.load(out)


def true_results(run: Run, *, slowed_model: str | None = None) -> Run:
    slowed = {result.model: result.performance for result in run.results if result.backend == SLOWED}
    results = [
        result.model_copy(update={"performance": slowed[result.model]}) if result.model == slowed_model else result
        for result in run.results
        if result.backend == BACKEND
    ]
    return replace(run, results=results, plan=None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `torchparity check`.")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and reuse those that it holds")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        runs = [measure(folder / str(number), flags) for number in range(COMPARISONS + 1)]
    false_alarms = missed = 0
    for (old, new), model in zip(itertools.pairwise(runs), itertools.cycle(MODELS)):
        rerun = compare.compare(true_results(old), true_results(new))
        planted = compare.compare(true_results(old), true_results(new, slowed_model=model))
        caught = any(change.case.model == model for change in planted.failing)
        false_alarms += not rerun.passed
        missed += not caught
        changes = " ".join(f"{timing.ratio - 1:+6.1%}" for timing in rerun.timings)
        seen = next(timing.ratio for timing in planted.timings if timing.case.model == model)
        print(
            f"rerun {changes} {'green' if rerun.passed else 'RED  '}  planted {seen - 1:+6.1%}",
            "" if caught else "MISSED",
        )
    held = [target(f"red reruns of {COMPARISONS}", false_alarms, 1), target("missed slow-downs", missed, 2)]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
