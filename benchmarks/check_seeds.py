"""The quick bench's accuracy cases over many seeds. Any that fails is a false alarm, or a real find."""

import argparse
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from torchparity.cli.commands.bench import quick_options
from torchparity.models.suites.registry import QUICK_MODELS
from torchparity.report.terminal import Progress
from torchparity.results.record import Status
from torchparity.runner.execute import execute
from torchparity.runner.jobs import RunOptions
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    seeds = range(1, args.seeds + 1)
    planners = [Planner(quick_options(CheckOptions(scenario=["accuracy"], seed=seed))) for seed in seeds]
    experiment = planners[0].experiment([case for planner in planners for case in planner.cases])
    with tempfile.TemporaryDirectory() as out, closing(Progress()) as progress:
        results = execute(experiment, RunOptions(Path(out), jobs=args.jobs), progress).results
    for _, model in QUICK_MODELS:
        own = [result for result in results if result.model == model]
        checks = [result.accuracy for result in own if result.accuracy]
        print(
            f"{model}: {sum(result.status == Status.PASS for result in own)} of {len(own)} pass; the largest error is "
            f"{max(check.worst_error or 0 for check in checks):.2f} of that allowed, and the worst sensitivity is "
            f"{max(check.sensitivity or 0 for check in checks):.1e}"
        )
    return 0 if all(result.status == Status.PASS for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
