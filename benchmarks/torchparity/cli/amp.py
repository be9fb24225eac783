"""``torchparity amp``."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from torchparity.axes import choose
from torchparity.cli import options as o
from torchparity.errors import UsageError

_Words = list[str] | None


def amp(
    opt_level: Annotated[
        _Words, Option(metavar="LEVEL", help="O0 float32, O1 autocast, O2 half with master weights, O3 pure half.")
    ] = None,
    loss_scale: Annotated[
        _Words, Option(metavar="SCALE", help="default, dynamic or a number. [default: default, 1.0, 128.0, dynamic]")
    ] = None,
    keep_batchnorm_fp32: Annotated[_Words, Option(metavar="VALUE", help="default, True or False.")] = None,
    optimizer: Annotated[
        _Words, Option(metavar="NAME", help="sgd (compared bit for bit) or fused-adam (timed).")
    ] = None,
    dtype: Annotated[_Words, Option("--dtype", metavar="DTYPE", help="float16 or bfloat16. [default: float16]")] = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A torchvision name, or a TARGET. [default: resnet50; on a CPU, small-resnet]",
        ),
    ] = None,
    dataset: Annotated[
        Path | None, Option(metavar="DIR", help="Images, in a folder for each class. [default: seeded noise]")
    ] = None,
    batch_size: o.BatchSize = None,
    steps: Annotated[int, Option(min=1, max=100_000, metavar="N", help="Training steps.")] = 5,
    seed: o.Seed = 0,
    baseline: Annotated[Path | None, Option(metavar="DIR", help="An earlier run, whose bits must be matched.")] = None,
    nproc: Annotated[int, Option(min=1, max=64, metavar="N", help="Processes, under torchrun.")] = 1,
    device: o.Devices = None,
    out: o.Out = None,
    jobs: o.Jobs = None,
    threads: Annotated[int, Option(min=1, max=1024, metavar="N", help="Threads of each process.")] = 1,
    timeout: o.Timeout = o.DEFAULT_TIMEOUT,
    resume: o.Resume = False,
    list_cases: o.ListCases = False,
    shard: o.Shard = None,
    expected: o.Expected = None,
    update_expected: o.UpdateExpected = False,
) -> None:
    """Check mixed-precision training, bit for bit.

    Each configuration trains twice, with torch's multi-tensor kernels and tensor by tensor. The losses and
    the final weights must be identical. The first five flags are repeatable, and the first four default to
    every value: 40 configurations, and 4 timed runs with fused Adam.
    """
    from torchparity.cli import running
    from torchparity.experiments.amp import levels, plan
    from torchparity.runner import machine

    def chosen(kind: str, given: _Words, valid: tuple[str, ...]) -> list[str]:
        return [choose(kind, text, valid) for text in given or valid]

    out = out or Path("reports/amp")
    if baseline and baseline.resolve() == out.resolve():
        raise UsageError(f"this run would replace its own baseline in {out}; choose another --out")
    kind, cards = o.devices(device)
    choice = plan.Choice(
        opt_levels=chosen("opt level", opt_level, levels.OPT_LEVELS),
        loss_scales=[levels.parse_loss_scale(text) for text in loss_scale or levels.LOSS_SCALES],
        keep_batchnorm=chosen("--keep-batchnorm-fp32 value", keep_batchnorm_fp32, levels.KEEP_BATCHNORM),
        optimizers=chosen("optimizer", optimizer, levels.OPTIMIZERS),
        dtypes=chosen("half-precision dtype", dtype or ["float16"], levels.HALVES),
        device=kind,
        cards=cards,
        model=model,
        batch_size=batch_size,
        dataset=dataset and dataset.expanduser(),
        steps=steps,
        seed=seed,
        nproc=nproc,
        threads=threads,
        baseline=baseline,
    )
    jobs = jobs or (None if cards else max(1, machine.cores() // (threads * nproc)))
    options = running.run_options(out, jobs, threads, timeout, resume, shard)
    gating = running.Gating(expected, update_expected)
    raise typer.Exit(running.run(plan.experiment(choice), options, gating, list_only=list_cases))
