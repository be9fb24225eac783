"""The time and memory of predicting the default sweep, and the time of the small real grid. Needs an idle machine."""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

from watch import target, watch

GRID = Path(__file__).parents[1] / "ci" / "sweep-grid.csv"
PUBLISHED_ALEXNET_GIB = 0.5618  # training at batch 32, from the MODeL project
POINTS = 440


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-grid", action="store_true", help="only predict")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        sweep = [sys.executable, "-m", "torchparity", "sweep", "--out", out]
        peak = watch([*sweep, "--predict-only"], memory=True).peak_bytes
        seconds = watch([*sweep, "--predict-only"]).seconds
        with Path(out, "sweep.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))
        alexnet = next(r for r in rows if (r["model"], r["mode"], r["batch_size"]) == ("alexnet", "training", "32"))
        gib = int(alexnet["predicted_peak_bytes"]) / 2**30
        print(f"{len(rows)} rows; alexnet, training, batch 32: {gib:.4f} GiB")
        held = [
            len(rows) == POINTS,
            target("predicting the default grid", seconds, 300, " s"),
            target("its peak memory", peak / 1e9, 4, " GB"),
            target("alexnet against the published figure", 100 * abs(gib / PUBLISHED_ALEXNET_GIB - 1), 2, "%"),
        ]
        if not arguments.skip_grid:
            held.append(target("the small real grid", watch([*sweep, "--grid", str(GRID)]).seconds, 300, " s"))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
