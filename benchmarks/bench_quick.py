"""The quick bench against a bare script, its peak memory, and the time of ``--help``. Needs an idle machine."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from watch import compile_torchparity, target, watch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    compile_torchparity()
    torchparity = [sys.executable, "-m", "torchparity"]
    bare = [sys.executable, str(Path(__file__).with_name("bare_quick_bench.py"))]
    with tempfile.TemporaryDirectory() as out:
        quick = [*torchparity, "bench", "--quick", "--out", out]
        peak = watch(quick, memory=True).peak_bytes  # This also fills the disk cache for both sides.
        pairs = [(watch(quick), watch(bare)) for _ in range(rounds)]
    sides = list(zip(*pairs, strict=True))
    ours, theirs = (statistics.median(usage.seconds for usage in side) for side in sides)
    print(f"quick bench {ours:.1f} s, bare script {theirs:.1f} s (medians of {rounds})")
    our_cpu, their_cpu = (statistics.median(usage.cpu_seconds for usage in side) for side in sides)
    print(f"processor time: {our_cpu:.1f} s and {their_cpu:.1f} s")
    help_seconds = statistics.median(watch([*torchparity, "--help"]).seconds for _ in range(5))
    held = [
        target("time against the bare script", ours / theirs, 1.2, "x"),
        target("peak memory", peak / 1e9, 4, " GB"),
        target("--help", help_seconds, 0.5, " s"),
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
