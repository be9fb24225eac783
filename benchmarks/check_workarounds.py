"""Each pair of a model in tests/faults and a back end that gets it wrong: does ``explain`` find a workaround?

One counts if its ``command`` passes, and its file exits with 0 where torchparity cannot be imported.
"""

import argparse
import csv
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from watch import target

FAULTS = Path(__file__).parents[1] / "tests" / "faults"
WITHOUT_TORCHPARITY = (
    "import runpy, sys; sys.modules['torchparity'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
)
MOST_MISSED = 30  # per cent


def succeeds(*arguments: str) -> bool:
    return subprocess.run([sys.executable, *arguments], capture_output=True, check=False).returncode == 0


def is_worked_around(model: Path, backend: str, flags: list[str]) -> bool | None:
    """None where this machine or release does not show the fault."""
    with tempfile.TemporaryDirectory() as out:
        common = ["--threads", "1", "--out"]
        succeeds("-m", "torchparity", "explain", f"{model}:build", "--backend", backend, *flags, *common, out)
        found = json.loads(Path(out, "explain.json").read_bytes())
        if found["status"] != "fail_accuracy":
            return None
        workaround, verdict = found["workaround"], "none"
        if workaround:
            passes = succeeds("-m", *shlex.split(workaround["command"]), *common, f"{out}/again")
            stands_alone = succeeds("-c", WITHOUT_TORCHPARITY, workaround["file"])
            verdict = "confirmed" if passes and stands_alone else "its script fails" if passes else "ITS CHECK FAILS"
    summary = workaround["summary"] if workaround else found["advice"]
    print(f"| {model.stem} | {backend} | {found['optimization'] or ''} | {verdict} | {summary} |", flush=True)
    return verdict == "confirmed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the pairs whose NAME/BACKEND has one of these")
    words = parser.parse_args().words or [""]
    pairs = [
        (table.parent / row["file"], row["backend"], row["flag"].split())
        for table in sorted(FAULTS.rglob("expected.csv"))
        for row in csv.DictReader(table.read_text(encoding="utf-8").splitlines())
        if row["status"] == "fail_accuracy" and "<" not in row.get("versions", "")
    ]
    print("| model | back end | optimization | workaround | |\n" + "| --- " * 5 + "|")
    chosen = (pair for pair in pairs if any(word in f"{pair[0].stem}/{pair[1]}" for word in words))
    outcomes = [outcome for pair in chosen if (outcome := is_worked_around(*pair)) is not None]
    print(f"{sum(outcomes)} of {len(outcomes)} pairs got a workaround")
    return 0 if target("pairs without one", 100 * outcomes.count(False) / len(outcomes), MOST_MISSED, "%") else 1


if __name__ == "__main__":
    sys.exit(main())
