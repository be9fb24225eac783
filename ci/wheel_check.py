"""Builds the sdist and the wheel, installs the wheel into a clean environment, and uses it from an empty folder."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMMANDS = (
    "--version",
    "bench --quick --out quick",
    "bench --suite operators --model abs --backend dynamo-onnx --out operators",
    "init",
    "check --out checked",
    "explain parity/example.py:build --backend dynamo-onnx",
    "bisect --help",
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
    print(f"{wheel.name} installs, and its {len(COMMANDS)} commands ran")


if __name__ == "__main__":
    main()
