"""``torchparity finetune``."""

import os
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Annotated

import typer

from torchparity.cli.command import RunFlags, Timeout, Without, threads_flag
from torchparity.common.flags import parse_devices
from torchparity.workflows.finetune.options import FinetuneOptions


@dataclass(frozen=True, kw_only=True)
class _Flags(RunFlags):
    threads: Annotated[int | None, threads_flag("Most threads of a worker. [default: its share]")] = None
    timeout: Timeout = 86_400.0


def finetune(options: FinetuneOptions, flags: Annotated[_Flags, Without({"take_turns"})]) -> None:
    """Train with and without a compiler, and check that both learn the same.

    Runs with one seed share weights, data order and dropout masks. Their early loss curves must agree, and
    their final metrics must differ by less than eager's own spread over seeds. Needs the extra `train`.
    For several processes, run it under `accelerate launch -m torchparity`.
    """
    from torchparity.cli import running
    from torchparity.runner import machine, ranks
    from torchparity.workflows.finetune import plan

    rank, nproc = ranks.processes()
    if nproc > 1:
        kind, gpus = parse_devices(options.device)
        options = replace(options, device=[ranks.launched_device(kind)] if gpus else [])
        share = max(1, machine.cores() // int(os.environ.get("LOCAL_WORLD_SIZE", nproc)))
        flags = replace(flags, jobs=1, threads=flags.threads or share)
    experiment = plan.experiment(options, nproc)
    if not flags.list_cases:
        plan.require_extra()
    if rank > 0:
        if not flags.list_cases:
            ranks.follow(experiment.preload, next(iter(experiment.accelerators), None))
        return
    with ranks.leading() if nproc > 1 and not flags.list_cases else nullcontext():
        code = running.run(experiment, flags.writing_to("finetune"))
    raise typer.Exit(code)
