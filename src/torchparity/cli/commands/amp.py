"""``torchparity amp``."""

from dataclasses import replace
from typing import Annotated

import typer

from torchparity.cli.command import RunFlags, Without
from torchparity.common.errors import UsageError
from torchparity.workflows.amp.options import AmpOptions


def amp(options: AmpOptions, flags: Annotated[RunFlags, Without({"threads", "take_turns"})]) -> None:
    """Check mixed-precision training, bit for bit.

    Each configuration trains twice, with torch's multi-tensor kernels and tensor by tensor. The losses and
    the final weights must be identical. The first five flags are repeatable, and the first four default to
    every value: 40 configurations, and 4 timed runs with fused Adam.
    """
    from torchparity.cli import running
    from torchparity.runner import machine
    from torchparity.workflows.amp import plan

    flags = flags.writing_to("amp")
    if options.baseline and flags.out and options.baseline.resolve() == flags.out.resolve():
        raise UsageError(f"this run would replace its own baseline in {flags.out}; choose another --out")
    experiment = plan.experiment(options)
    fitting = None if experiment.accelerators else max(1, machine.cores() // (options.threads * options.nproc))
    raise typer.Exit(running.run(experiment, replace(flags, jobs=flags.jobs or fitting, threads=options.threads)))
