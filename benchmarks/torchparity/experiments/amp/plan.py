"""From the flags of ``amp`` to its jobs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from torchparity.errors import UsageError
from torchparity.experiments.amp.levels import FUSED_ADAM, SGD, Config
from torchparity.experiments.training import images
from torchparity.files import digest
from torchparity.models import names
from torchparity.results import store
from torchparity.results.record import Case
from torchparity.runner.jobs import Experiment, Job, as_flags

SMALL_MODEL = "small-resnet"
DEFAULT_STEPS = 5
_WORKER = "torchparity.experiments.amp.worker"


class Settings(BaseModel):
    baseline: str | None = None
    cards: list[str] = []  # one for each process, where there are several and the user named them


@dataclass(frozen=True, kw_only=True)
class Choice:
    opt_levels: Sequence[str]
    loss_scales: Sequence[str]
    keep_batchnorm: Sequence[str]
    optimizers: Sequence[str]
    dtypes: Sequence[str]
    device: str = "cpu"
    cards: Sequence[str] = ()
    model: str | None = None
    batch_size: int | None = None
    dataset: Path | None = None
    steps: int = DEFAULT_STEPS
    seed: int = 0
    nproc: int = 1
    threads: int = 1
    baseline: Path | None = None


def target(model: str) -> str:
    """``--model`` as a TARGET. A bare name is torchvision's."""
    return model if ":" in model or model.endswith(".py") else f"torchvision:{model}"


def _cases(choice: Choice) -> Iterator[Case]:
    on_cpu = choice.device == "cpu"
    optional: dict[str, int | str] = {"dataset": str(choice.dataset)} if choice.dataset else {}
    for name, default in (("steps", DEFAULT_STEPS), ("seed", 0), ("nproc", 1)):
        optional |= {name: getattr(choice, name)} if getattr(choice, name) != default else {}
    axes = (choice.dtypes, choice.optimizers, choice.opt_levels, choice.loss_scales, choice.keep_batchnorm)
    for dtype, optimizer, level, scale, keep in dict.fromkeys(itertools.product(*axes)):
        if optimizer == SGD or (level, keep) == ("O2", "False"):
            yield Case(
                experiment="amp",
                model=choice.model or (SMALL_MODEL if on_cpu else "resnet50"),
                backend=optimizer,
                scenario="accuracy" if optimizer == SGD else "performance",
                mode="training",
                dtype=dtype,
                device=choice.device,
                batch_size=choice.batch_size or (8 if on_cpu else 128),
                variant={"opt_level": level, "loss_scale": scale, "keep_batchnorm_fp32": keep, **optional},
            )


def _baseline_digest(folder: Path, cases: list[Case]) -> str:
    compared = [case.case_id for case in cases if case.backend == SGD and not Config.of(case).skip_reason]
    held = [result.case_id for result in store.load(folder).results if result.experiment == "amp"]
    if not compared:
        raise UsageError("--baseline applies to the runs with SGD, and none is selected")
    if not held:
        raise UsageError(f"the baseline {folder} holds no results of `torchparity amp`")
    if not set(compared) & set(held):
        raise UsageError(f"the baseline {folder} has none of these cases: it has {held[0]}, and not {compared[0]}")
    return digest(folder / store.RESULTS)


def experiment(choice: Choice) -> Experiment:
    cases = list(_cases(choice))
    if not cases:
        raise UsageError(f"{FUSED_ADAM} runs only with --opt-level O2 and --keep-batchnorm-fp32 False")
    if choice.nproc > 1 and len(choice.cards) not in (0, 1, choice.nproc):
        raise UsageError(f"--nproc {choice.nproc} needs a card for each process, and {len(choice.cards)} are named")
    sources: dict[str, str] = {}
    if (model := cases[0].model) != SMALL_MODEL:
        names.check(target(model), "model")
        sources |= names.sources([target(model)])
    if choice.dataset:
        if not choice.dataset.is_dir():
            raise UsageError(f"--dataset takes a folder of images, and {choice.dataset} is not a folder")
        sources[str(choice.dataset)] = images.listing_digest(choice.dataset)
    if choice.baseline:
        sources[str(choice.baseline)] = _baseline_digest(choice.baseline, cases)
    cards = list(choice.cards)
    if choice.nproc > 1 and len(cards) == 1:  # That card and those after it.
        cards = [f"{choice.device}:{int(cards[0].partition(':')[2]) + rank}" for rank in range(choice.nproc)]
    settings = Settings(baseline=choice.baseline and str(choice.baseline), cards=cards if choice.nproc > 1 else [])
    # Starting torchrun takes longer than most cases, so its jobs are larger.
    groups = itertools.groupby(cases, key=lambda c: (c.dtype, c.backend, choice.nproc > 1 or c.variant["opt_level"]))
    members = [tuple(group) for _, group in groups]
    return Experiment(
        name="amp",
        jobs=[Job(group, cost=len(group)) for group in members],
        worker=f"{_WORKER}:run",
        preflight=f"{_WORKER}:preflight",
        preload=[f"{_WORKER}:warm_up"],
        settings=settings.model_dump(exclude_defaults=True),
        sources=sources,
        repeat=lambda case: _arguments(case, choice),
        cards=cards[:1] if choice.nproc > 1 else cards,
        seed=choice.seed,
    )


def _arguments(case: Case, choice: Choice) -> list[str]:
    given = {
        **case.variant,
        "optimizer": case.backend,
        "dtype": case.dtype,
        "model": choice.model,
        "batch_size": choice.batch_size,
        "threads": choice.threads if choice.threads > 1 else None,
        "baseline": choice.baseline if case.backend == SGD else None,
    }
    cards = choice.cards if choice.nproc > 1 else choice.cards[:1]
    return ["amp", *as_flags([*given.items(), *(("device", card) for card in cards)])]
