"""Merging and reporting 50,000 results, and using their page in Chromium.

The results are those of a small real run, copied under other model names, each with its log.
"""

import argparse
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

from torchparity.report.formats.markdown import SUMMARY_LIMIT
from torchparity.results import folders, store
from torchparity.results.record import Case, Result
from torchparity.results.store import Run
from watch import target, watch

RESULTS = 50_000
TORCHPARITY = [sys.executable, "-m", "torchparity"]
_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def real_run(out: Path) -> Run:
    subjects, faults = Path(__file__).with_name("bench_compare_subjects.py"), Path(__file__).parents[1] / "tests/faults"
    models = [f"{subjects}:convolutional", f"{subjects}:transformer", f"{faults}/cumsum_of_bool.py:build"]
    backends = ["--backend", "torchscript-onnx", "--backend", "dynamo-onnx"]
    watch([*TORCHPARITY, "check", *models, *backends, "--performance", "--out", str(out)], exit_codes=(1,))
    return store.load(out)


def renamed(result: Result, copy: int) -> tuple[Case, Result]:
    axes = {name: getattr(result, name) for name in Case.model_fields if name != "case_id"}
    case = Case(**axes | {"model": f"{Path(result.model).name}_{copy}"})
    names = {"case_id": case.case_id, "model": case.model, "log": folders.log_name(case.case_id)}
    return case, result.model_copy(update=names)


def write_shards(run: Run, folder: Path, count: int) -> list[str]:
    assert run.plan
    originals = [run.results[number % len(run.results)] for number in range(RESULTS)]
    pairs = [renamed(result, number // len(run.results)) for number, result in enumerate(originals)]
    logs = {result.case_id: (run.folder / str(result.log)).read_bytes() for result in run.results}
    for index in range(count):
        shard, results = folder / f"shard-{index + 1}", [result for _, result in pairs[index::count]]
        own = {"shard": (index + 1, count), "selected": [result.case_id for result in results]}
        plan = run.plan.model_copy(update={"cases": [case for case, _ in pairs], **own})
        store.save(Run(shard, plan, run.environment, results))
        (shard / "logs").mkdir()
        for result, original in zip(results, originals[index::count], strict=True):
            (shard / str(result.log)).write_bytes(logs[original.case_id])
    return [str(folder / f"shard-{index + 1}") for index in range(count)]


def browse(page_file: Path) -> dict[str, float]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE).new_page()
        grid = page.locator("#results .table").last
        steps = {
            "open the page": lambda: page.goto(page_file.as_uri()),
            "sort": lambda: grid.locator("th button").first.click(),
            "filter": lambda: grid.locator("input").fill("build_4000"),
            "open a failure": lambda: grid.locator("button.bad").first.click(),
        }
        seconds = {}
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name] = time.perf_counter() - start
        assert "build_4000" in page.locator("dialog").inner_text()
    return seconds


def _children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=10)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the shards here, or reuse those that it holds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, merged = (arguments.keep or Path(scratch)).absolute(), Path(scratch, "merged")
        shards = [str(shard) for shard in folder.glob("shard-*")]
        shards = shards or write_shards(real_run(folder / "real"), folder, arguments.shards)
        before = _children_seconds()
        merge = watch([*TORCHPARITY, "merge", *shards, "--out", str(merged)], memory=True, exit_codes=(1,))
        report = watch([*TORCHPARITY, "report", str(merged)], memory=True, exit_codes=(1,))
        processor = _children_seconds() - before
        print(f"merge with reports {merge.seconds:.1f} s; report {report.seconds:.1f} s; processor {processor:.1f} s")
        print(f"page {(merged / 'report.html').stat().st_size / 1e6:.0f} MB")
        assert (merged / folders.RESULTS).read_bytes().count(b"\n") == RESULTS
        held = [
            target("merge, which writes the reports", merge.seconds, 20, " s"),
            target("merge, then report", merge.seconds + report.seconds, 20, " s"),
            target("peak memory", max(merge.peak_bytes, report.peak_bytes) / 1e9, 1, " GB"),
            target("summary", (merged / "summary.md").stat().st_size / 1024, SUMMARY_LIMIT / 1024, " KiB"),
        ]
        for step, seconds in browse(merged / "report.html").items():
            held.append(target(step, seconds, 5 if step == "open the page" else 1, " s"))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
