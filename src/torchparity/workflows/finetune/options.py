"""The flags of ``finetune``."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from torchparity.common import flags as o

DEFAULT_SEEDS = 3


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(o.Options):
    task: Annotated[
        list[str],
        Option(
            metavar="NAME",
            help="text_classification, language_modeling or cv_classification. Repeatable. [default: all three]",
        ),
    ] = o.repeatable()
    model: Annotated[
        str | None, Option(metavar="NAME", help="A hub id or a folder. [default: small, which needs no download]")
    ] = None
    dataset: Annotated[
        str | None,
        Option(
            metavar="DATA",
            help="mrpc, wikitext, beans, a hub id (OWNER/NAME[:CONFIG]), a CSV, JSON Lines or text file, or a folder. "
            "[default: with --model, the task's standard data; else python-docs or digits]",
        ),
    ] = None
    text_column: Annotated[list[str], Option(metavar="NAME", help="The column of texts; twice for a pair.")] = (
        o.repeatable()
    )
    label_column: Annotated[str | None, Option(metavar="NAME", help="The column of classes.")] = None
    encoding: o.Encoding = None
    seeds: Annotated[int, Option(min=1, max=1000, metavar="N", help="Train with each seed from 1 to N.")] = (
        DEFAULT_SEEDS
    )
    dtype: Annotated[
        list[str],
        Option("--dtype", metavar="DTYPE", help="float32, amp_fp16 or amp_bf16. Repeatable. [default: the first two]"),
    ] = o.repeatable()
    backend: Annotated[
        list[str],
        Option(
            metavar="NAME",
            help="A torch.compile back end, a name from the config, or module:object. Repeatable. [default: inductor]",
        ),
    ] = o.repeatable()
    steps: Annotated[int | None, Option(min=1, max=10**6, metavar="N", help="Training steps of each run.")] = None
    batch_size: o.BatchSize = None
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="AdamW's highest learning rate.")] = None
    seq_len: o.SeqLen = None
    eval_examples: Annotated[
        int | None, Option(min=1, max=10**6, metavar="N", help="Score at most this many held-out examples.")
    ] = None
    warm_cache: Annotated[
        bool, Option("--warm-cache", help="Use inductor's cache on disk, and report no break-even.")
    ] = False
    device: o.Devices = o.repeatable()
