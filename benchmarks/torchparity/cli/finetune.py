"""``torchparity finetune``."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from torchparity.cli import options as o

_DAY = 86_400.0
_Words = list[str] | None


def finetune(
    task: Annotated[
        _Words,
        Option(
            "--task",
            metavar="TASK",
            help="text_classification, language_modeling or cv_classification. Repeatable. [default: all three]",
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="A hub id or a folder. [default: small, which needs no download]"),
    ] = None,
    dataset: Annotated[
        str | None,
        Option(
            metavar="DATA",
            help="mrpc, wikitext, beans, a hub id (OWNER/NAME[:CONFIG]), a CSV, JSON Lines or text file, or a folder. "
            "[default: with --model, the task's standard data; else python-docs or digits]",
        ),
    ] = None,
    text_column: Annotated[_Words, Option(metavar="NAME", help="The column of texts; twice for a pair.")] = None,
    label_column: Annotated[str | None, Option(metavar="NAME", help="The column of classes.")] = None,
    seeds: Annotated[int, Option(min=1, max=1000, metavar="N", help="Train with each seed from 1 to N.")] = 3,
    dtype: Annotated[
        _Words,
        Option("--dtype", metavar="DTYPE", help="float32, amp_fp16 or amp_bf16. Repeatable. [default: the first two]"),
    ] = None,
    backend: Annotated[
        _Words,
        Option(
            metavar="NAME",
            help="A torch.compile back end, a name from the config, or module:object. Repeatable. [default: inductor]",
        ),
    ] = None,
    steps: Annotated[int | None, Option(min=1, max=10**6, metavar="N", help="Training steps of each run.")] = None,
    batch_size: o.BatchSize = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="AdamW's highest learning rate.")] = None,
    seq_len: o.SeqLen = None,
    eval_examples: Annotated[
        int | None, Option(min=1, max=10**6, metavar="N", help="Score at most this many held-out examples.")
    ] = None,
    warm_cache: Annotated[
        bool, Option("--warm-cache", help="Use inductor's cache on disk, and report no break-even.")
    ] = False,
    device: o.Devices = None,
    out: o.Out = None,
    jobs: o.Jobs = None,
    threads: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="Most threads of a worker. [default: its share]")
    ] = None,
    timeout: o.Timeout = _DAY,
    resume: o.Resume = False,
    list_cases: o.ListCases = False,
    shard: o.Shard = None,
    expected: o.Expected = None,
    update_expected: o.UpdateExpected = False,
) -> None:
    """Train with and without a compiler, and judge whether both learn the same.

    Runs with one seed share weights, data order and dropout masks. Their early loss curves must agree, and
    their final metrics must differ by less than eager's own spread over seeds. Needs the extra `train`.
    For several processes, run it under `accelerate launch -m torchparity`.
    """
    from torchparity.backends.spec import INDUCTOR
    from torchparity.cli import running
    from torchparity.experiments.finetune import launch, plan
    from torchparity.experiments.parity import config
    from torchparity.runner import machine

    rank, nproc = launch.processes()
    kind, cards = o.devices(device)
    if nproc > 1:
        cards, jobs = [launch.own_card(kind)] if cards else [], 1
        threads = threads or max(1, machine.cores() // int(os.environ.get("LOCAL_WORLD_SIZE", nproc)))
    known = config.read()
    choice = plan.Choice(
        tasks=task or (),
        model=model and model.removeprefix("hf:"),
        dataset=dataset,
        backends={name: known.backend(name) for name in backend or [INDUCTOR]},
        dtypes=dtype or (),
        device=kind,
        cards=cards,
        seeds=seeds,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seq_len=seq_len,
        eval_examples=eval_examples,
        text_columns=text_column or (),
        label_column=label_column,
        warm_cache=warm_cache,
        nproc=nproc,
    )
    experiment = plan.experiment(choice)
    options = running.run_options(out or Path("reports/finetune"), jobs, threads, timeout, resume, shard)
    if not list_cases:
        plan.require_extra()
    if rank > 0:
        if not list_cases:
            launch.follow(experiment.preload)
        return
    with launch.leading() if nproc > 1 and not list_cases else nullcontext():
        code = running.run(experiment, options, running.Gating(expected, update_expected), list_only=list_cases)
    raise typer.Exit(code)
