"""``torchparity check``."""

from pathlib import Path
from typing import Annotated

import typer

from torchparity.cli import options as o


def check(
    targets: Annotated[list[str] | None, typer.Argument(metavar="[TARGET]...", show_default=False)] = None,
    backend: o.Backends = None,
    onnx: Annotated[Path | None, typer.Option(metavar="FILE", help="Judge this ONNX file against the TARGET.")] = None,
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
    precision: o.Precision = None,
    tolerance: o.Tolerance = None,
    tolerance_reason: o.ToleranceReason = None,
    keep_exports: o.KeepExports = False,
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
    """Judge any model against its eager self.

    A TARGET is file.py:function, package.module:function, timm:NAME, torchvision:NAME, or hf: with a class
    name, hub id or folder. The function returns (module, args), (module, args, kwargs) or a
    torchparity.Target. With no TARGET, those under [tool.torchparity] in pyproject.toml are checked.
    """
    given = locals()
    from torchparity.cli import running
    from torchparity.cli.selection import Flags, Selection

    selection = Selection(Flags.of(given))
    selection.add_targets(targets or [])
    options = running.run_options(out or Path("reports/check"), jobs, threads, timeout, resume, shard)
    gating = running.Gating(expected, update_expected, selection.expectations())
    raise typer.Exit(running.run(selection.experiment(), options, gating, list_only=list_cases))
