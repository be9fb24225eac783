"""Merges the results of a tier's jobs and, for those that measure it, their coverage."""

import argparse
import importlib.util
import io
import shutil
import subprocess
import sys
from pathlib import Path

import coverage

import job_table

REPORTS = Path("reports")


def merge_results(job: job_table.Job, source: Path) -> list[str]:
    """Returns what is wrong. The merge itself names a missing shard, and a test that ran nowhere or twice."""
    present = [source / session for session in job.sessions if (source / session / "plan.json").exists()]
    problems = [f"{source / session} has no results" for session in job.sessions if source / session not in present]
    if present:
        print(f"\n{job.name}", flush=True)
        command = [sys.executable, "-m", "torchparity", "merge", *present, "--out", REPORTS / "merged" / job.name]
        if subprocess.run(list(map(str, command)), check=False).returncode:
            problems.append(f"{job.name} failed")
    return problems


def package_folders() -> dict[str, Path]:
    torch = importlib.util.find_spec("torch")
    assert torch and torch.origin, "the report needs the source of torch.onnx"
    return {"torchparity": Path("src/torchparity").resolve(), "torch.onnx": Path(torch.origin).with_name("onnx")}


def merge_coverage(sessions: list[Path]) -> list[str]:
    folders = package_folders()
    data = [sorted((session / "coverage").glob(".coverage*")) for session in sessions]
    problems = [f"{session} has no coverage data" for session, files in zip(sessions, data, strict=True) if not files]
    if not any(data):
        return problems
    (REPORTS / ".coverage").unlink(missing_ok=True)
    merged = coverage.Coverage(data_file=REPORTS / ".coverage")
    merged.set_option("run:parallel", False)
    # The shards ran in other folders, perhaps on other machines.
    patterns = {"torchparity": "*/src/torchparity", "torch.onnx": "*/torch/onnx"}
    merged.set_option("paths", {name: [str(folder), patterns[name]] for name, folder in folders.items()})
    merged.combine([str(file) for files in data for file in files], strict=True, keep=True)
    files = {name: sorted(map(str, folder.rglob("*.py"))) for name, folder in folders.items()}
    everything = [file for group in files.values() for file in group]
    merged.get_data().touch_files(everything)  # A file that nothing imported counts too.
    merged.save()
    shutil.rmtree(REPORTS / "coverage-html", ignore_errors=True)
    merged.xml_report(everything, outfile=str(REPORTS / "coverage.xml"))
    merged.html_report(everything, directory=str(REPORTS / "coverage-html"))
    print()
    for name, floor in job_table.coverage_floors().items():
        percent = merged.report(files[name], file=io.StringIO())
        print(f"coverage of {name}: {percent:.1f}% (floor {floor:g}%)")
        if percent < floor:
            problems.append(f"coverage of {name} is below its floor")
    print(f"report: {REPORTS / 'coverage-html' / 'index.html'}")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tier", choices=job_table.TIERS, required=True)
    parser.add_argument(
        "--from", dest="source", type=Path, default=REPORTS, help="the folder with one for each session"
    )
    args = parser.parse_args()
    jobs = [job for job in job_table.jobs().values() if job.tier == args.tier and "{out}" in job.run]
    REPORTS.mkdir(exist_ok=True)
    problems = [problem for job in jobs for problem in merge_results(job, args.source)]
    problems += merge_coverage([args.source / session for job in jobs if job.covered for session in job.sessions])
    for problem in problems:
        print(f"FAILED: {problem}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
