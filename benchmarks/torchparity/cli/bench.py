"""``torchparity bench``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from torchparity.axes import choose
from torchparity.cli import options as o
from torchparity.errors import UsageError


def bench(
    suite: Annotated[
        list[str] | None, Option(metavar="NAME", help="huggingface, timm_models, torchbench or operators. Repeatable.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Electra and lcnet_050 on both exporters, timed.")] = False,
    model: Annotated[list[str] | None, Option(metavar="NAME", help="Only this model. Repeatable.")] = None,
    keep: Annotated[list[str] | None, Option("-k", "--filter", metavar="REGEX", help="Only models that match.")] = None,
    drop: Annotated[list[str] | None, Option("-x", "--exclude", metavar="REGEX", help="No models that match.")] = None,
    tier: Annotated[
        str | None,
        Option(metavar="NAME", help="Operators: pull-request for the common ones, nightly for all in three dtypes."),
    ] = None,
    backend: o.Backends = None,
    dtype: o.DTypes = None,
    device: o.Devices = None,
    training: o.Training = False,
    mode: o.Modes = None,
    performance: o.Performance = False,
    scenario: o.Scenarios = None,
    repeat: o.Repeat = None,
    dynamic_batch: o.DynamicBatch = False,
    shapes: o.Shapes = None,
    batch_size: o.BatchSize = None,
    seq_len: o.SeqLen = None,
    freezing: o.Freezing = False,
    channels_last: o.ChannelsLast = False,
    reduced: o.Reduced = False,
    pretrained: o.Pretrained = False,
    seed: o.Seed = 0,
    keep_exports: o.KeepExports = False,
    inductor_log: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also add rows and logs under DIR/{suite}/{dtype}/, as PyTorch's scripts do."),
    ] = None,
    out: o.Out = None,
    jobs: o.Jobs = None,
    threads: o.Threads = None,
    timeout: o.Timeout = o.DEFAULT_TIMEOUT,
    resume: o.Resume = False,
    list_cases: o.ListCases = False,
    shard: o.Shard = None,
    expected: o.Expected = None,
    update_expected: o.UpdateExpected = False,
) -> None:
    """Judge and time a suite of models or operators.

    Every combination of the repeatable flags is run. Weights are seeded, so nothing is downloaded.
    """
    given = locals()
    from torchparity.backends.spec import EXPORTERS
    from torchparity.cli import running
    from torchparity.cli.selection import Flags, Selection
    from torchparity.experiments.parity import plan
    from torchparity.models.operator_table import TIERS
    from torchparity.results import pytorch_csv
    from torchparity.results.record import Result

    if not suite and not quick:
        raise UsageError(f"choose --quick, or --suite with one of {', '.join(plan.SUITES)}")
    flags, candidates = Flags.of(given), plan.suite_models(suite or plan.SUITES[:2])
    if quick:
        candidates = [pair for pair in candidates if pair in plan.QUICK_MODELS]
        flags = replace(
            flags,
            backend=backend or EXPORTERS,
            performance=performance or not scenario,
            repeat=repeat or plan.QUICK_REPEAT,
        )
    if tier and all(name != plan.OPERATORS for name, _ in candidates):
        raise UsageError("--tier applies to --suite operators")
    selection = Selection(flags)
    models = plan.select_models(candidates, model or [], keep or [], drop or [])
    selection.add_suite_models(models, tier and choose("tier", tier, TIERS))
    default_out = Path("reports/quick_bench" if quick else "reports/bench")
    options = running.run_options(out or default_out, jobs, threads, timeout, resume, shard)

    def on_result(result: Result) -> None:
        if inductor_log:
            pytorch_csv.add_to_log_tree(inductor_log, result, options.out)

    gating = running.Gating(expected, update_expected)
    raise typer.Exit(running.run(selection.experiment(), options, gating, list_only=list_cases, on_result=on_result))
