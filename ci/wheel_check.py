"""Builds the sdist and the wheel, installs the wheel into a clean environment, and uses it from an empty folder.

It then follows the manual's task pages with that wheel. The last commit, installed from a git URL, runs those too,
and the quick bench.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import manual

ROOT = Path(__file__).resolve().parents[1]
COMMANDS = (
    "--version",
    "bench --quick --out quick",
    "bench --suite operators --model abs --backend dynamo-onnx --out operators",
    "init",
    "check --out checked",
    "explain parity/example.py:build --backend dynamo-onnx",
    "bisect --help",
    "fuzz --backend eager --programs 16 --out fuzz",
    "sweep --model alexnet --mode eval -b 1 --out sweep",
    "finetune --task cv_classification --dtype float32 --out finetune",
    "amp --opt-level O2 --loss-scale dynamic --out amp",
    "merge quick --out merged",
    "report merged",
    "compare quick merged",
)


def run(command: list[str], folder: Path) -> None:
    print("$", shlex.join(command), flush=True)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    if code := subprocess.run(command, cwd=folder, env=environment, check=False).returncode:
        sys.exit(f"exit code {code}: {shlex.join(command)}")


def follow_the_manual(programs: Path, folder: Path) -> None:
    for page in manual.TASK_PAGES:
        print(f"# {page}", flush=True)
        manual.follow(ROOT / page, folder / Path(page).stem, programs)


def gate_a_fresh_clone(programs: Path, scratch: Path) -> None:
    """The session that ``init`` writes must install the project and its dependency, which this environment lacks."""
    project = shutil.copytree(ROOT / "examples" / "shop", scratch / "shop")
    run([str(programs / "torchparity"), "init"], project)
    config = project / "pyproject.toml"
    config.write_text(config.read_text().replace("parity/example.py:build", "shop.model:build"))
    author = ["-c", "user.name=check", "-c", "user.email=check@example.org"]
    for arguments in (
        ["init", "-q"],
        ["add", "."],
        [*author, "commit", "-qm", "Add the gate"],
        ["clone", "-q", ".", "../clone"],
    ):
        run(["git", *arguments], project)
    run([sys.executable, "-m", "nox", "-s", "parity"], scratch / "clone")
    if changes := subprocess.check_output(["git", "status", "--porcelain"], cwd=scratch / "clone", text=True):
        sys.exit(f"the gate leaves files that git does not ignore:\n{changes}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        dist, programs, empty = scratch / "dist", scratch / "environment" / "bin", scratch / "empty földer"
        empty.mkdir()
        run([sys.executable, "-m", "build", "--outdir", str(dist), str(ROOT)], scratch)  # the wheel from the sdist
        (wheel,) = dist.glob("*.whl")
        run([sys.executable, "-m", "venv", str(programs.parent)], scratch)
        pins = str(ROOT / "ci" / "requirements.txt")
        run([str(programs / "pip"), "install", "--quiet", "--constraint", pins, f"{wheel}[train]"], scratch)
        for command in COMMANDS:
            run([str(programs / "torchparity"), *shlex.split(command)], empty)
        follow_the_manual(programs, scratch / "from the wheel")
        run(
            [str(programs / "pip"), "install", "--quiet", "--no-deps", "--force-reinstall", f"git+{ROOT.as_uri()}"],
            scratch,
        )
        run([str(programs / "torchparity"), "bench", "--quick", "--out", "quick from git"], empty)
        follow_the_manual(programs, scratch / "from git")
        gate_a_fresh_clone(programs, scratch)
    print(f"{wheel.name} installs, its {len(COMMANDS)} commands ran, and the manual's tasks work")


if __name__ == "__main__":
    main()
