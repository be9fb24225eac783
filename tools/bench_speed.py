"""How long the main jobs take, as a share of what release 0.1.0 takes. Needs an idle machine, git and pip.

Both versions run in this environment, one after the other. Tests that 0.1.0 did not have are taken off the new time.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import bench_report
from torchparity.runner.machine import cores
from watch import target

RELEASE, RELEASE_NEEDS = "e47ce45", "pytest-split==0.11.0"
ROOT = Path(__file__).parents[1].resolve()
TINY = """
import torch
def build():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval(), (torch.randn(4, 8),)
"""
BARE = """
import onnxruntime, torch, tiny
model, (x,) = tiny.build()
torch.onnx.export(model, (x,), "tiny.onnx", input_names=["x"], dynamo=True)
onnxruntime.InferenceSession("tiny.onnx").run(None, {"x": x.numpy()})
"""


def seconds(checkout: Path, *arguments: str | Path, folder: Path | None = None) -> float:
    """The exit code is not looked at, since 0.1.0's expectations are for an older torch."""
    environment, start = os.environ | {"PYTHONPATH": str(checkout / "benchmarks")}, time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments], cwd=folder or checkout, env=environment, capture_output=True, check=False
    )
    return time.perf_counter() - start


def results(folder: Path) -> dict[str, float]:
    """The seconds of each case. A test counts as the same one if it has moved to another file."""
    rows = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return {row["case_id"].partition("::")[2] or row["case_id"]: row["seconds"] for row in rows}


def sessions(old: Path, names: list[str]) -> tuple[float, list[float]]:
    """The ratio on the tests that both versions have, and the new sessions' seconds."""
    times = {each: [seconds(each, "-m", "nox", "--no-venv", "-s", name) for name in names] for each in (old, ROOT)}
    ran = {each: {k: v for name in names for k, v in results(each / "reports" / name).items()} for each in times}
    common = ran[old].keys() & ran[ROOT].keys()
    alike = {each: sum(times[each]) - sum(v for k, v in ran[each].items() if k not in common) / cores() for each in ran}
    for each, label in ((old, "0.1.0"), (ROOT, "now")):
        took = " and ".join(f"{value:.0f} s" for value in times[each])
        print(f"{label}: {took} for {len(ran[each])} tests; {alike[each]:.0f} s for the {len(common)} in common")
    return alike[ROOT] / alike[old], times[ROOT]


def shards(old: Path, scratch: Path) -> list[bool]:
    ratio, times = sessions(old, ["onnx_shard-1", "onnx_shard-2"])
    return [target("both ONNX shards", ratio, 0.5), target("the longer over the shorter", max(times) / min(times), 1.1)]


def tests(old: Path, scratch: Path) -> list[bool]:
    return [target("nox -s tests", sessions(old, ["tests"])[0], 0.5)]


def operators(old: Path, scratch: Path) -> list[bool]:
    """On the operators whose names have a length that divides by four, which is about a quarter of them."""
    used: list[float] = []
    for checkout in (old, ROOT):
        command = ["-m", "torchparity", "bench", "--suite", "operators", "--tier", "nightly", "-k", "^(....)+$"]
        command += ["--backend", "dynamo-onnx", "--backend", "torchscript-onnx"]
        command += ["--expected", "ci/expected/operators.csv"]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        seconds(checkout, *command, "--out", out := scratch / f"operators-{len(used)}")
        used.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
        print(f"{len(results(out))} cases in {used[-1]:.0f} processor seconds")
    return [target("operators on both exporters", used[1] / used[0], 0.333)]


def tiny(old: Path, scratch: Path) -> list[bool]:
    (scratch / "tiny.py").write_text(TINY)
    check = ["-m", "torchparity", "check", "tiny.py:build", "--backend", "dynamo-onnx"]
    runs = [(ROOT, ["-c", BARE]), (old, check), (ROOT, check)]
    rounds = [[seconds(checkout, *command, folder=scratch) for checkout, command in runs] for _ in range(5)]
    bare, before, now = map(statistics.median, zip(*rounds, strict=True))
    cases = len(results(scratch / "reports/check"))
    print(f"a bare script {bare:.1f} s; 0.1.0 {before:.1f} s; now {now:.1f} s, for {cases} case")
    return [target("a tiny check beyond the bare script", now - bare, 1.5, " s")]


def reports(old: Path, scratch: Path) -> list[bool]:
    parts = bench_report.write_shards(bench_report.real_run(scratch / "real"), scratch, 10)
    took: list[float] = []
    for checkout in (old, ROOT):
        merged = scratch / f"merged-{len(took)}"
        merge = seconds(checkout, "-m", "torchparity", "merge", *parts, "--out", merged)
        took.append(merge + seconds(checkout, "-m", "torchparity", "report", merged))
        print(f"merge {merge:.1f} s and report {took[-1] - merge:.1f} s, for {len(results(merged))} results")
    return [target("merge and then report", took[1] / took[0], 0.5)]


PARTS: dict[str, Callable[[Path, Path], list[bool]]] = {
    part.__name__: part for part in (tiny, reports, operators, shards, tests)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="repeatable")
    chosen = parser.parse_args().only or PARTS
    with tempfile.TemporaryDirectory() as name:
        old, scratch = Path(name, "old"), Path(name)
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, old], check=True)
        subprocess.run(["git", "-C", old, "checkout", "--quiet", "--detach", RELEASE], check=True)
        install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", str(old / "benchmarks"), RELEASE_NEEDS]
        subprocess.run([sys.executable, *install], check=True)
        held = [each for part in chosen for each in PARTS[part](old, scratch)]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
