"""From the points of a sweep to jobs: one for each model, mode, dtype and back end."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from torchparity.backends.spec import BackendSpec, sources_of
from torchparity.errors import UsageError
from torchparity.experiments.parity.settings import TargetSpec
from torchparity.experiments.sweep.grid import Point
from torchparity.models import names, sweep_catalogue
from torchparity.results.record import Case
from torchparity.runner.jobs import Experiment, Job, as_flags

EAGER = "eager"
OPTIMIZERS = ("sgd", "momentum", "adam")
_WORKER = "torchparity.experiments.sweep.worker"


class Settings(BaseModel):
    """Stored in the plan. Nothing here depends on the points, so that ``--append-log`` can add any."""

    predict_only: bool = False
    memory_budget: int | None = None  # None for what is free
    time_budget: float = 30.0
    repeat: int = 10
    backends: dict[str, BackendSpec] = {}  # all that the config names
    targets: dict[str, TargetSpec] = {}

    def backend(self, name: str) -> BackendSpec:
        return self.backends.get(name) or BackendSpec(base=name)

    def target(self, model: str) -> TargetSpec:
        return self.targets.get(model) or TargetSpec(target=model)


@dataclass(frozen=True)
class Axes:
    """What varies beside the grid."""

    backends: Sequence[str] = (EAGER,)
    dtypes: Sequence[str] = ("float32",)
    device: str = "cpu"
    optimizer: str = OPTIMIZERS[0]
    seq_len: int | None = None
    seed: int = 0


def parse_size(text: str) -> int:
    """A number of bytes. Units without an ``i`` are powers of 1000, but a bare letter is one of 1024, as in Docker.

    Example:
        >>> parse_size("1.5 GB"), parse_size("2GiB"), parse_size("512m")
        (1500000000, 2147483648, 536870912)
    """
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?(?:e\d\d?)?)\s*(?:([kmgtp])(i?b?)|(b))?", text.strip().casefold())
    if match:
        number, prefix, ending, in_bytes = match.groups()
        size = float(number) * (1000 if ending == "b" else 1024) ** (" kmgtp".index(prefix or " "))
        # A small bare number surely means gigabytes or megabytes, but which?
        if (1 if prefix or in_bytes else 1024) <= size < 2**63:
            return int(size)
    raise UsageError(f"--memory-budget takes a size above 0 with its unit, such as 8GiB or 500MB, not {text!r}")


def library(target: str) -> str | None:
    """The library that a model comes from, or None for a user's function."""
    entry = sweep_catalogue.models().get(target)
    return entry.library if entry else names.split(target).library


def experiment(points: Sequence[Point], axes: Axes, settings: Settings, cards: Sequence[str] = ()) -> Experiment:
    groups: dict[tuple[str, ...], list[Case]] = defaultdict(list)
    for point, dtype, backend in itertools.product(points, dict.fromkeys(axes.dtypes), dict.fromkeys(axes.backends)):
        groups[point.model, point.mode, dtype, backend].append(_case(point, dtype, backend, axes, settings))
    jobs = [
        Job(tuple(sorted(cases, key=lambda case: case.batch_size or 0)), len(cases) * (3 if mode == "training" else 1))
        for (_, mode, *_), cases in groups.items()
    ]
    targets = list(dict.fromkeys(settings.target(point.model).target for point in points))
    specs = [settings.backend(name) for name in axes.backends if name != EAGER]
    sources = names.sources(targets) | sources_of(specs)
    preload = [f"{_WORKER}:warm_up", *(name for t in targets for name in names.LIBRARIES.get(library(t) or "", []))]
    preload += [name for spec in specs if not settings.predict_only for name in spec.preload()]
    return Experiment(
        name="sweep",
        jobs=jobs,
        worker=f"{_WORKER}:run",
        preflight=f"{_WORKER}:preflight",
        preload=list(dict.fromkeys(preload)),
        settings=settings.model_dump(mode="json", exclude_defaults=True),
        sources=sources,
        repeat=lambda case: _arguments(case, settings, cards),
        cards=cards,
        seed=axes.seed,
    )


def _case(point: Point, dtype: str, backend: str, axes: Axes, settings: Settings) -> Case:
    variant: dict[str, int | str] = {"seed": axes.seed} if axes.seed else {}
    if point.mode == "training" and axes.optimizer != OPTIMIZERS[0]:
        variant["optimizer"] = axes.optimizer
    if axes.seq_len and library(settings.target(point.model).target) in ("hf", None):
        variant["seq_len"] = axes.seq_len
    return Case.model_validate(
        {
            "experiment": "sweep",
            "model": point.model,
            "backend": backend,
            "scenario": "performance",
            "mode": point.mode,
            "dtype": dtype,
            "device": axes.device,
            "batch_size": point.batch_size,
            "variant": variant,
        }
    )


def _arguments(case: Case, settings: Settings, cards: Sequence[str]) -> list[str]:
    words = ["sweep", "--model", case.model, "--mode", case.mode, "--batch-size", str(case.batch_size)]
    words += ["--backend", case.backend] if case.backend != EAGER else []
    words += ["--dtype", case.dtype] if case.dtype != "float32" else []
    words += ["--device", cards[0]] if cards else []
    flags = case.variant | settings.model_dump(include={"time_budget", "repeat"}, exclude_defaults=True)
    words += as_flags(flags.items())
    words += ["--memory-budget", f"{settings.memory_budget}B"] if settings.memory_budget else []
    return words + (["--predict-only"] if settings.predict_only else [])
