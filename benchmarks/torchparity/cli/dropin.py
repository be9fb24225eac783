"""The command line of PyTorch's ``benchmarks/dynamo/<suite>.py``, on torchparity's runner."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from torchparity.axes import MAX_BATCH_SIZE
from torchparity.backends import registry
from torchparity.cli import running
from torchparity.cli.command import DEFAULT_TIMEOUT, RunFlags
from torchparity.cli.main import guarded
from torchparity.errors import UsageError, nearest
from torchparity.experiments.check import config
from torchparity.experiments.check.options import CheckOptions
from torchparity.experiments.check.plan import Planner
from torchparity.results import pytorch_csv

EXPECTED_VARIABLE = "TORCHPARITY_EXPECTED"
_AMP = {"float16": "amp_fp16", "bfloat16": "amp_bf16"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= MAX_BATCH_SIZE:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_BATCH_SIZE}")
    return int(text)


def _parser(suite: str) -> _Parser:
    parser = _Parser(
        allow_abbrev=False,
        description=f"Runs the {suite} suite with the flags of PyTorch's benchmark runner, and writes its CSV file.",
        epilog=f"The exit code is 1 when a model fails, unless the file named in {EXPECTED_VARIABLE} expects that.",
    )
    for name, values, required in (
        ("scenario", ("accuracy", "performance"), True),
        ("mode", ("inference", "training"), True),
        ("dtype", ("float32", "float16", "bfloat16", "amp"), False),
        ("backend", registry.DEFAULT_BACKENDS, False),
    ):
        group = parser.add_mutually_exclusive_group(required=required)
        for value in values:
            group.add_argument(f"--{value}", dest=name, action="store_const", const=value)
    group.add_argument("--backend", help="default: inductor")
    add = parser.add_argument
    add("--amp-dtype", choices=_AMP, help="default: $INDUCTOR_AMP_DT, else float16 on cuda and bfloat16 elsewhere")
    add("-d", "--device", "--devices", default="cpu", help="default: cpu")
    add("--device-index", type=int, help="the GPU")
    add("-n", "--repeat", type=_positive, default=30, help="timing samples")
    add("-t", "--threads", type=_positive)
    add("--batch-size", "--batch_size", type=_positive)
    add("-k", "--filter", action="append", default=[], metavar="REGEX")
    add("-x", "--exclude", action="append", default=[], metavar="REGEX")
    add("--only", metavar="NAME")
    add("--no-skip", action="store_true", help="changes nothing: no model is ever skipped here")
    add("--dashboard", action="store_true", help="changes nothing: it widens a skip list, and there is none here")
    for flag in ("--freezing", "--channels-last", "--dynamic-shapes", "--dynamic-batch-only"):
        add(flag, action="store_true")
    add("--total-partitions", type=_positive, default=1)
    add("--partition-id", type=int, default=0, help="from 0")
    add("--timeout", type=float, default=DEFAULT_TIMEOUT, help="seconds for one model")
    add("--output", type=Path, help="the CSV file; a row is added or replaced for each model")
    add("--output-directory", type=Path, default=Path(), help="what --output is relative to")
    return parser


def flags() -> list[str]:
    return [flag for action in _parser("any")._actions for flag in action.option_strings]


def _parse(suite: str, arguments: Sequence[str]) -> argparse.Namespace:
    valid = flags()
    for word in arguments:
        if (flag := word.partition("=")[0]).startswith("--") and flag not in valid:
            hint = f" Did you mean {match}?" if (match := nearest(flag, valid)) else ""
            raise UsageError(f"{flag} is not supported here; --help lists the flags that are.{hint}")
    args = _parser(suite).parse_args(arguments)
    if not 0 <= args.partition_id < args.total_partitions:
        raise UsageError(f"--partition-id counts from 0, so it must be below {args.total_partitions}")
    if args.amp_dtype and args.dtype != "amp":
        raise UsageError("--amp-dtype goes with --amp")
    return args


def _options(suite: str, args: argparse.Namespace) -> CheckOptions:
    device = args.device if args.device_index is None else f"{args.device}:{args.device_index}"
    dtype, backend = args.dtype or "float32", args.backend or registry.DEFAULT_COMPILER
    if dtype == "amp":
        default = "float16" if device.startswith("cuda") else "bfloat16"
        chosen = args.amp_dtype or os.environ.get("INDUCTOR_AMP_DT") or default
        if chosen not in _AMP:
            raise UsageError(f"INDUCTOR_AMP_DT must be float16 or bfloat16, not {chosen!r}")
        dtype = _AMP[chosen]
    # Scripts pass --freezing in every mode, and PyTorch's runner accepts that.
    freezing = args.freezing and args.mode == "inference" and config.read().backend(backend).supports_freezing
    if args.freezing and not freezing:
        print("--freezing applies only to inference on a compiler, so not to this run", file=sys.stderr)
    return CheckOptions(
        suite=[suite],
        model=[args.only] if args.only else [],
        filter=args.filter,
        exclude=args.exclude,
        backend=[backend],
        dtype=[dtype],
        device=[device],
        mode=[args.mode],
        scenario=[args.scenario],
        repeat=args.repeat,
        shapes=["dynamic_batch" if args.dynamic_batch_only else "dynamic" if args.dynamic_shapes else "static"],
        batch_size=args.batch_size,
        freezing=freezing,
        channels_last=args.channels_last,
    )


def _run(suite: str, arguments: Sequence[str]) -> NoReturn:
    args = _parse(suite, arguments)
    experiment = Planner(_options(suite, args)).experiment()
    if not experiment.jobs:
        raise UsageError("the selection is empty: there is no case to run")
    table = args.output_directory / (args.output or pytorch_csv.file_name(experiment.cases[0]))
    pytorch_csv.existing_rows(table, args.scenario)
    expected = Path(path) if (path := os.environ.get(EXPECTED_VARIABLE)) else None
    running.Gating(expected).read()
    # Parallel calls share the CSV file, so each keeps its other records in a folder of its own.
    records = table.with_name(f"{table.stem}.runs")
    records.mkdir(parents=True, exist_ok=True)
    out = Path(os.path.relpath(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=records)))
    out.chmod(records.stat().st_mode)
    shard = f"{args.partition_id + 1}/{args.total_partitions}" if args.total_partitions > 1 else None
    run_flags = RunFlags(out=out, threads=args.threads, timeout=args.timeout, shard=shard, expected=expected)
    sys.exit(running.run(experiment, run_flags, on_result=lambda result: pytorch_csv.add_rows(table, [result])))


def main(suite: str) -> NoReturn:
    guarded(lambda: _run(suite, sys.argv[1:]))
