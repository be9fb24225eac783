"""Records what a release promises, in tests/released/VERSION: its interface, and files that it stored.

tests/unit/test_released.py checks every later version against them. Run it once, when a version is released.
"""

import inspect
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import typer.main

import job_table
import torchparity
from torchparity.cli import dropin
from torchparity.cli.main import app
from torchparity.results import folders

ROOT = Path(__file__).resolve().parents[1]
RELEASED = ROOT / "tests" / "released"
# The models of the saved input and of the workaround.
BRANCHING, POOLING = ROOT / "tests" / "faults" / "value_branch_baked.py", ROOT / "examples" / "graph_network.py"
KEPT = (folders.RESULTS, folders.PLAN, folders.ENVIRONMENT, folders.PROBLEMS, folders.EXPECTED)
_TORCHPARITY = [sys.executable, "-m", "torchparity"]
_KNOWN = "--backend torchscript-onnx --expected known.csv --update-expected"
# Each run's folder, with its command and exit code.
RUNS = {
    "check": ("check timm:lcnet_050 --reduced --dynamic-batch --backend torchscript-onnx --performance -n 5", 0),
    "bench": (f"bench --suite operators --model abs --model floor_divide --model permute {_KNOWN}", 0),
    "shard": ("bench --suite torchbench -k 'alexnet|squeezenet' --training --backend aot_eager --shard 2/2", 0),
    "merge": ("merge shard", 1),
    "sweep": ("sweep --model squeezenet --mode eval -b 1 -b 8192 --memory-budget 1GiB -n 2", 0),
    "finetune": ("finetune --task cv_classification --dtype float32 --backend aot_eager --steps 30", 0),
    "amp": ("amp --opt-level O2 --loss-scale dynamic --keep-batchnorm-fp32 False", 0),
    "fuzz": ("fuzz --backend torchscript-onnx --programs 2 --no-explain", 1),
    "generation": ("bench --suite generation --model gpt2 --backend torchscript-onnx --max-new-tokens 4", 0),
}


def interface() -> list[str]:
    """A line for each name that a program may rely on."""
    lines = [f"nox -s {session}" for job in job_table.jobs().values() for session in job.sessions]
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")]
        lines += [f"torchparity {name} {flag}" for flag in flags] or [f"torchparity {name}"]
    lines += [f"benchmarks/dynamo {flag}" for flag in dropin.flags()]
    for name in torchparity.__all__:
        value = getattr(torchparity, name)
        lines.append(f"torchparity.{name}")
        if inspect.isfunction(value) or hasattr(value, "__dataclass_fields__"):
            for place, each in enumerate(inspect.signature(value).parameters.values()):
                where = "by name" if each.kind == each.KEYWORD_ONLY else f"at {place}"
                lines += [] if each.name.startswith("_") else [f"torchparity.{name} {each.name} {where}"]
    return sorted(lines)


def keep_one(command: str, model: Path, backend: str, pattern: str, kept: Path) -> None:
    """Run a command on a copy of the model, so that its file names no folder of this machine."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(model, folder)
        arguments = [command, f"{model.name}:build", "--backend", backend, "--out", "out"]
        subprocess.run([*_TORCHPARITY, *arguments], cwd=folder, check=False)
        (file,) = Path(folder, "out").glob(pattern)
        shutil.copy(file, kept)


def main() -> None:
    home = RELEASED / torchparity.__version__
    if home.exists():
        sys.exit(f"{home} exists, and a release is never recorded again")
    with tempfile.TemporaryDirectory() as name:
        scratch, record = Path(name), Path(name, "record")
        for folder, (command, code) in RUNS.items():
            arguments = [*_TORCHPARITY, *shlex.split(command), "--out", folder]
            if subprocess.run(arguments, cwd=scratch, check=False).returncode != code:
                sys.exit(f"torchparity {command} did not exit with {code}")
            (record / folder).mkdir(parents=True)
            for file in (scratch / folder / kept for kept in KEPT):
                if file.exists():
                    shutil.copy(file, record / folder)
        shutil.copy(scratch / "known.csv", record)
        keep_one("check", BRANCHING, "torchscript-onnx", "inputs/*", record / "input.safetensors")
        keep_one("explain", POOLING, "dynamo-onnx", "workaround.py", record / "workaround.py")
        subprocess.run([*_TORCHPARITY, "init", "--source", "torchparity"], cwd=scratch, check=True)
        shutil.copy(scratch / "pyproject.toml", record / "config.toml")
        (record / "exit-codes.json").write_text(json.dumps({folder: code for folder, (_, code) in RUNS.items()}) + "\n")
        (record / "interface.txt").write_text("".join(f"{line}\n" for line in interface()))
        shutil.copytree(record, home)


if __name__ == "__main__":
    main()
