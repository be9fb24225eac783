"""The quick bench against a bare script, its peak memory, and the time of ``--help``. Needs an idle machine."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from watch import target, watch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    torchparity = [sys.executable, "-m", "torchparity"]
    bare = [sys.executable, str(Path(__file__).with_name("bare_quick_bench.py"))]
    with tempfile.TemporaryDirectory() as out:
        quick = [*torchparity, "bench", "--quick", "--out", out]
        peak = watch(quick, memory=True).peak_bytes  # This also fills the disk cache for both sides.
        pairs = [(watch(quick).seconds, watch(bare).seconds) for _ in range(rounds)]
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(f"quick bench {ours:.1f} s, bare script {theirs:.1f} s (medians of {rounds})")
    help_seconds = statistics.median(watch([*torchparity, "--help"]).seconds for _ in range(5))
    held = [
        target("time against the bare script", ours / theirs, 1.4, "x"),
        target("peak memory", peak / 1e9, 4, " GB"),
        target("--help", help_seconds, 0.5, " s"),
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
