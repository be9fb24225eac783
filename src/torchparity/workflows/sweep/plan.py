"""From the points of a sweep to jobs: one for each model, mode, dtype and back end."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from torchparity.backends import registry
from torchparity.backends.base import BaseBackend
from torchparity.common.axes import DTYPES, choose
from torchparity.common.errors import UsageError
from torchparity.common.flags import parse_devices
from torchparity.models import names
from torchparity.models.suites import catalogue
from torchparity.results.record import Case
from torchparity.runner.jobs import Experiment, Job
from torchparity.workflows.check.config import Config
from torchparity.workflows.check.settings import AnyBackend, ConfiguredTargets
from torchparity.workflows.sweep.grid import Point
from torchparity.workflows.sweep.options import DEFAULT_TIME_BUDGET, OPTIMIZERS, SweepOptions

_NO_BACKEND = "eager"
_WORKER = "torchparity.workflows.sweep.worker"
_DEFAULT_REPEAT = 10


class Settings(ConfiguredTargets):
    """Stored in the plan. Nothing here depends on the points, so that ``--append-log`` can add any."""

    predict_only: bool = False
    memory_budget: int | None = None  # None for what is free
    time_budget: float = DEFAULT_TIME_BUDGET
    repeat: int = _DEFAULT_REPEAT
    backends: dict[str, AnyBackend] = {}  # all that the config names

    def backend(self, name: str) -> BaseBackend | None:
        """None where the model itself is measured."""
        return None if name == _NO_BACKEND else self.backends.get(name) or registry.create(name)


class _Size(ByteSize):
    """As in Docker, a bare letter is a power of 1024."""

    byte_sizes = ByteSize.byte_sizes | {
        unit: ByteSize.byte_sizes[f"{letter}ib"] for letter in "kmgtp" for unit in (letter, f"{letter}i")
    }
    byte_string_pattern = r"^\s*(\d*\.?\d+(?:[eE]\d\d?)?)\s*([a-zA-Z]+)?\s*$"
    byte_string_re = re.compile(byte_string_pattern)


def parse_size(text: str) -> int:
    """A number of bytes.

    Example:
        >>> parse_size("1.5 GB"), parse_size("2GiB"), parse_size("512m")
        (1500000000, 2147483648, 536870912)
    """
    with suppress(ValidationError):
        size = int(TypeAdapter(_Size).validate_python(text))
        # A small bare number surely means gigabytes or megabytes, but which?
        if (1024 if text.strip()[-1].isdigit() else 1) <= size < 2**63:
            return size
    raise UsageError(f"--memory-budget takes a size above 0 with its unit, such as 8GiB or 500MB, not {text!r}")


def library(target: str) -> str | None:
    """The library that a model comes from, or None for a user's function."""
    entry = catalogue.entries("sweep").get(target)
    return entry.library if entry else names.split(target).library


def experiment(points: Sequence[Point], options: SweepOptions, config: Config) -> Experiment:
    if not 0 < options.time_budget < math.inf:
        raise UsageError(f"--time-budget takes a number of seconds above 0, not {options.time_budget}")
    options = replace(options, optimizer=choose("optimizer", options.optimizer, OPTIMIZERS))
    settings = Settings(
        predict_only=options.predict_only,
        memory_budget=None if options.memory_budget is None else parse_size(options.memory_budget),
        time_budget=options.time_budget,
        repeat=options.repeat or _DEFAULT_REPEAT,
        backends=config.backends,
        targets={name: table.spec() for name, table in config.targets.items()},
    )
    device, gpus = parse_devices(options.device)
    dtypes = dict.fromkeys(choose("dtype", text, DTYPES) for text in options.dtype or ["float32"])
    backends = {name: settings.backend(name) for name in options.backend or [_NO_BACKEND]}
    groups: dict[tuple[str, ...], list[Case]] = defaultdict(list)
    for point, dtype, name in itertools.product(points, dtypes, backends):
        groups[point.model, point.mode, dtype, name].append(
            _case(point, options, settings, dtype=dtype, backend=name, device=device)
        )
    jobs = [
        Job(tuple(sorted(cases, key=lambda case: case.batch_size or 0)), len(cases) * (3 if mode == "training" else 1))
        for (_, mode, *_), cases in groups.items()
    ]
    for name in {point.model for point in points} & config.targets.keys():
        names.check(config.targets[name].target)
    targets = list(dict.fromkeys(settings.target(point.model).target for point in points))
    sources = names.sources(targets)
    preload = [f"{_WORKER}:warm_up", *(name for t in targets for name in names.LIBRARIES.get(library(t) or "", []))]
    for backend in filter(None, backends.values()):
        backend.validate_for(device)
        sources |= backend.sources()
        preload += [] if options.predict_only else backend.preload
    return Experiment(
        name="sweep",
        jobs=jobs,
        worker=f"{_WORKER}:run",
        preflight=f"{_WORKER}:preflight",
        preload=preload,
        settings=settings.model_dump(mode="json", exclude_defaults=True),
        sources=sources,
        repeat=lambda case: ["sweep", *_narrowed(options, case, gpus).flags()],
        accelerators=gpus,
        seed=options.seed,
    )


def _case(point: Point, options: SweepOptions, settings: Settings, **axes: Any) -> Case:
    takes_length = library(settings.target(point.model).target) in ("hf", None)
    variant = options.given("seed", *["optimizer"] * (point.mode == "training"), *["seq_len"] * takes_length)
    axes |= {"model": point.model, "mode": point.mode, "batch_size": point.batch_size}
    return Case(experiment="sweep", scenario="performance", variant=variant, **axes)


def _narrowed(options: SweepOptions, case: Case, gpus: list[str]) -> SweepOptions:
    return replace(
        options,
        grid=None,
        model=[case.model],
        mode=[case.mode],
        batch_size=[case.batch_size or 1],
        backend=[case.backend] if options.backend else [],
        dtype=[case.dtype] if options.dtype else [],
        device=gpus[:1],
    )
