"""From the flags of ``amp`` to its jobs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from torchparity.common.axes import choose
from torchparity.common.errors import UsageError
from torchparity.common.files import digest
from torchparity.common.flags import parse_devices
from torchparity.data import images
from torchparity.models import names
from torchparity.results import folders, store
from torchparity.results.record import Case
from torchparity.runner.jobs import Experiment, Job
from torchparity.workflows.amp import levels
from torchparity.workflows.amp.levels import FUSED_ADAM, SGD, Config
from torchparity.workflows.amp.options import AmpOptions

SMALL_MODEL = "small-resnet"
_WORKER = "torchparity.workflows.amp.worker"


class Settings(BaseModel):
    baseline: str | None = None
    cards: list[str] = []  # a GPU for each process, where there are several and the user named them


def target(model: str) -> str:
    """``--model`` as a TARGET. A bare name is torchvision's."""
    return model if ":" in model or model.endswith(".py") else f"torchvision:{model}"


def _cases(options: AmpOptions, device: str) -> Iterator[Case]:
    def chosen(kind: str, given: list[str], valid: Sequence[str]) -> list[str]:
        return [choose(kind, text, valid) for text in given or valid]

    on_cpu = device == "cpu"
    optional: dict[str, int | str] = {"dataset": str(options.dataset.expanduser())} if options.dataset else {}
    optional |= options.given("steps", "seed", "nproc")
    axes = (
        chosen("half-precision dtype", options.dtype or ["float16"], levels.HALVES),
        chosen("optimizer", options.optimizer, levels.OPTIMIZERS),
        chosen("opt level", options.opt_level, levels.OPT_LEVELS),
        [levels.parse_loss_scale(text) for text in options.loss_scale or levels.LOSS_SCALES],
        chosen("--keep-batchnorm-fp32 value", options.keep_batchnorm_fp32, levels.KEEP_BATCHNORM),
    )
    for dtype, optimizer, level, scale, keep in dict.fromkeys(itertools.product(*axes)):
        if optimizer == SGD or (level, keep) == ("O2", "False"):
            yield Case(
                experiment="amp",
                model=options.model or (SMALL_MODEL if on_cpu else "resnet50"),
                backend=optimizer,
                scenario="accuracy" if optimizer == SGD else "performance",
                mode="training",
                dtype=dtype,
                device=device,
                batch_size=options.batch_size or (8 if on_cpu else 128),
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
    return digest(folder / folders.RESULTS)


def experiment(options: AmpOptions) -> Experiment:
    device, gpus = parse_devices(options.device)
    cases = list(_cases(options, device))
    if not cases:
        raise UsageError(f"{FUSED_ADAM} runs only with --opt-level O2 and --keep-batchnorm-fp32 False")
    if options.nproc > 1 and len(gpus) not in (0, 1, options.nproc):
        raise UsageError(f"--nproc {options.nproc} needs a GPU for each process, and {len(gpus)} are named")
    sources: dict[str, str] = {}
    if (model := cases[0].model) != SMALL_MODEL:
        names.check(target(model), "model")
        sources |= names.sources([target(model)])
    if dataset := options.dataset and options.dataset.expanduser():
        if not dataset.is_dir():
            raise UsageError(f"--dataset takes a folder of images, and {dataset} is not a folder")
        sources[str(dataset)] = images.listing_digest(dataset)
    if options.baseline:
        sources[str(options.baseline)] = _baseline_digest(options.baseline, cases)
    if options.nproc > 1 and len(gpus) == 1:  # That GPU and those after it.
        gpus = [f"{device}:{int(gpus[0].partition(':')[2]) + rank}" for rank in range(options.nproc)]
    settings = Settings(baseline=options.baseline and str(options.baseline), cards=gpus if options.nproc > 1 else [])
    # A case that fails on one rank may leave the others waiting, so each case on several ranks gets new processes.
    groups = itertools.groupby(
        cases, key=lambda c: c if options.nproc > 1 else (c.dtype, c.backend, c.variant["opt_level"])
    )
    members = [tuple(group) for _, group in groups]
    return Experiment(
        name="amp",
        jobs=[Job(group, cost=len(group)) for group in members],
        worker=f"{_WORKER}:run",
        preflight=f"{_WORKER}:preflight",
        preload=[f"{_WORKER}:warm_up"],
        settings=settings.model_dump(exclude_defaults=True),
        sources=sources,
        repeat=lambda case: ["amp", *_narrowed(options, case, gpus).flags()],
        accelerators=gpus[:1] if options.nproc > 1 else gpus,
        seed=options.seed,
    )


def _narrowed(options: AmpOptions, case: Case, gpus: list[str]) -> AmpOptions:
    config = Config.of(case)
    return replace(
        options,
        opt_level=[config.opt_level],
        loss_scale=[config.loss_scale],
        keep_batchnorm_fp32=[config.keep_batchnorm_fp32],
        optimizer=[case.backend],
        dtype=[case.dtype],
        baseline=options.baseline if case.backend == SGD else None,
        device=gpus[: options.nproc],
    )
