"""Each wrong-result model of tests/faults as one layer of a deep model: is it named, and does its reproducer fail?"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODELS = Path(__file__).with_name("bench_explain_models.py")
EXPECTED = Path(__file__).parents[1] / "tests" / "faults" / "expected.csv"
PLANTED, LEAST = "blocks.7.layer", 10
WITHOUT_TORCHPARITY = (
    "import runpy, sys; sys.modules['torchparity'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
)


def explain(row: dict[str, str]) -> bool | None:
    """Whether the fault was found; None when the deep model does not show it."""
    name = row["file"].removesuffix(".py")
    with tempfile.TemporaryDirectory() as out:
        arguments = [f"{MODELS}:{name}", "--backend", row["backend"], *row["flag"].split(), "--out", out]
        subprocess.run([sys.executable, "-m", "torchparity", "explain", *arguments], capture_output=True)
        found = json.loads(Path(out, "explain.json").read_text())
        if found["status"] == "pass":
            print(f"| {name} | {row['backend']} | vanishes | | | |", flush=True)
            return None
        script = [sys.executable, "-c", WITHOUT_TORCHPARITY, found["reproducer"] or ""]
        fails = "AssertionError" in subprocess.run(script, capture_output=True, text=True, cwd=out).stderr
    cells = [name, row["backend"], found["module"], found["stage"], found["operator"], "fails" if fails else "MISSED"]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return bool(fails and found["module"] == PLANTED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", help="only these, by the name of their file without .py")
    chosen = [f"{name}.py" for name in parser.parse_args().faults]
    rows = [row for row in csv.DictReader(EXPECTED.read_text().splitlines()) if row["status"] == "fail_accuracy"]
    print("| fault | back end | module | stage | operator | reproducer |\n" + "| --- " * 6 + "|")
    outcomes = [(row["file"], explain(row)) for row in rows if not chosen or row["file"] in chosen]
    remaining = [(file, found) for file, found in outcomes if found is not None]
    models, named = len({file for file, _ in remaining}), sum(found for _, found in remaining)
    print(f"{named} of the {len(remaining)} cases that remain, of {models} models, were found and reproduced")
    return 0 if named == len(remaining) and (chosen or models >= LEAST) else 1


if __name__ == "__main__":
    sys.exit(main())
