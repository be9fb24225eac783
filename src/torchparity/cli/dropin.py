"""The command line of PyTorch's ``benchmarks/dynamo/<suite>.py``, on torchparity's runner."""

import argparse
import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from torchparity.backends import registry
from torchparity.cli import running
from torchparity.cli.command import DEFAULT_TIMEOUT, RunFlags
from torchparity.cli.main import guarded
from torchparity.common.axes import COMPILE_MODES, MAX_BATCH_SIZE
from torchparity.common.errors import UsageError, nearest
from torchparity.common.tables import read_table
from torchparity.report import terminal
from torchparity.results import folders
from torchparity.results.pytorch import pytorch_csv
from torchparity.runner import execute
from torchparity.workflows.check import config
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner

EXPECTED_VARIABLE = "TORCHPARITY_EXPECTED"
_AMP = {"float16": "amp_fp16", "bfloat16": "amp_bf16"}
_WITHOUT_EFFECT = {
    "--no-skip": "every model that can be built is run",
    "--dashboard": "it widens a skip list, and there is none here",
    "--ci": "the verdict is the same everywhere",
    "--timing": "it adds to that runner's log; times are in the report",
    "--explain": "it adds to that runner's log; graphs and graph breaks are in the CSV file",
    "--print-compilation-time": "it adds to that runner's log; the time is in the table and the CSV file",
    "--no-translation-validation": "translation validation is never turned on here",
}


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
    group.add_argument("--export", dest="backend", action="store_const", const="export")
    group.add_argument("--export-aot-inductor", dest="backend", action="store_const", const="aot-inductor")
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
    add("--exclude-exact", action="append", default=[], metavar="NAME")
    add("--only", metavar="NAME[,NAME]")
    add("--batch-size-file", type=Path, metavar="FILE", help="a line of NAME,SIZE for each model that has its own")
    add("--inductor-compile-mode", choices=COMPILE_MODES)
    add("--disable-cudagraphs", action="store_true", help="without it, inductor uses CUDA graphs on cuda")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--cold-start-latency", "--cold_start_latency", action="store_true", help="compile with empty caches")
    start("--warm-start-latency", "--warm_start_latency", action="store_true", help="run twice; the second counts")
    for flag, why in _WITHOUT_EFFECT.items():
        add(flag, action="store_true", help=f"changes nothing: {why}")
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


def compile_mode(asked: str | None, *, cuda_graphs: bool) -> str | None:
    """That runner uses CUDA graphs on CUDA unless it is told not to.

    Example:
        >>> compile_mode(None, cuda_graphs=True), compile_mode("max-autotune", cuda_graphs=False)
        ('reduce-overhead', 'max-autotune-no-cudagraphs')
    """
    if asked == "max-autotune" and not cuda_graphs:
        return "max-autotune-no-cudagraphs"
    if asked in (None, "default", "reduce-overhead"):
        return "reduce-overhead" if cuda_graphs else None
    return asked


def _batch_sizes(path: Path) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for row in (row for row in read_table(path, lambda cells: False).rows if not row.is_comment):
        name, *size = row.cells if len(row.cells) > 1 else row.cells[0].split()
        try:
            sizes |= {name: _positive(size[0])} if size else {}
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{path}, line {row.line}: {error}") from None
    return sizes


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
    freezing = args.freezing and args.mode == "inference" and config.read().backend(backend).is_compiler
    if args.freezing and not freezing:
        print("--freezing applies only to inference on a compiler, so not to this run", file=sys.stderr)
    cuda_graphs = device.startswith("cuda") and not args.disable_cudagraphs
    takes_mode = config.read().backend(backend).base == "inductor" or args.inductor_compile_mode
    return CheckOptions(
        suite=[suite],
        model=args.only.split(",") if args.only else [],
        compile_mode=compile_mode(args.inductor_compile_mode, cuda_graphs=cuda_graphs) if takes_mode else None,
        filter=args.filter,
        exclude=[*args.exclude, *(f"^{re.escape(name)}$" for name in args.exclude_exact)],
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
    batch_sizes = _batch_sizes(args.batch_size_file) if args.batch_size_file else {}
    experiment = Planner(_options(suite, args), batch_sizes=batch_sizes).experiment()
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
    if args.cold_start_latency:
        os.environ["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
    if args.warm_start_latency:
        with folders.locked(out), closing(terminal.Progress()) as progress:
            progress.note("a first run, which only fills the caches")
            execute.execute(experiment, running.run_options(run_flags), progress)
    sys.exit(running.run(experiment, run_flags, on_result=lambda result: pytorch_csv.add_rows(table, [result])))


def main(suite: str) -> NoReturn:
    guarded(lambda: _run(suite, sys.argv[1:]))
