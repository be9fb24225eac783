"""From a selection of models and axes to jobs."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torchparity.axes import choose
from torchparity.backends.spec import ONNX_FILE, BackendSpec, sources_of
from torchparity.errors import UsageError, nearest, unknown
from torchparity.experiments.parity.settings import Settings
from torchparity.models import catalogue, names, operator_table
from torchparity.results.record import Case, Result, Status
from torchparity.runner.jobs import Experiment, Job, as_flags

OPERATORS = "operators"
SUITES = (*catalogue.SUITES, OPERATORS)
QUICK_MODELS = (("huggingface", "ElectraForQuestionAnswering"), ("timm_models", "lcnet_050"))
QUICK_REPEAT = 5
_PACKAGE = "torchparity.experiments.parity"
_EXPLAINABLE = (Status.FAIL_ACCURACY, Status.FAIL_TO_RUN, Status.CRASH)
# A worker holds the weights, a float64 copy and the exporter's copies; in training, gradients of each too.
_BYTES_PER_PARAMETER = {"inference": 20, "training": 48}
_BASE_BYTES = 3 * 2**29
_COMPILE_SECONDS = 30.0


@dataclass(frozen=True)
class Axes:
    """Every combination of these is a case, for each model."""

    backends: Sequence[str]
    scenarios: Sequence[str] = ("accuracy",)
    modes: Sequence[str] = ("inference",)
    dtypes: Sequence[str] = ("float32",)
    shapes: Sequence[str] = ("static",)
    device: str = "cpu"
    batch_size: int | None = None
    seq_len: int | None = None
    freezing: bool = False
    channels_last: bool = False
    reduced: bool = False
    pretrained: bool = False
    seed: int = 0


def default_batch_size(mode: str, shapes: str) -> int:
    """The least that works: batch norm cannot train on one sample, and tracers take 1 for a constant."""
    return 1 if (mode, shapes) == ("inference", "static") else 2


def cases(model: str, suite: str | None, axes: Axes, specs: dict[str, BackendSpec]) -> Iterator[Case]:
    flags = ("seq_len", "channels_last", "reduced", "pretrained", "seed")
    variant = {name: getattr(axes, name) for name in flags if getattr(axes, name)}
    points = itertools.product(axes.modes, axes.dtypes, axes.shapes, axes.backends, axes.scenarios)
    for mode, dtype, shapes, backend, scenario in dict.fromkeys(points):
        frozen = axes.freezing and mode == "inference" and not specs[backend].is_onnx
        yield Case.model_validate(
            {
                "experiment": "bench" if suite else "check",
                "suite": suite,
                "model": model,
                "backend": backend,
                "scenario": scenario,
                "mode": mode,
                "dtype": dtype,
                "device": axes.device,
                "batch_size": axes.batch_size
                or (default_batch_size(mode, shapes) if suite in catalogue.SUITES else None),
                "shapes": shapes,
                "variant": variant | ({"freezing": True} if frozen else {}),
            }
        )


def select_models(
    candidates: Sequence[tuple[str, str]], only: Sequence[str], keep: Sequence[str], drop: Sequence[str]
) -> list[tuple[str, str]]:
    """Narrow (suite, model) pairs by exact names, then by regular expressions."""
    valid = [model for _, model in candidates]
    for name in only:
        if name not in valid:
            raise unknown("model", name, valid)
    wanted, unwanted = ([_pattern(text) for text in group] for group in (keep, drop))
    for text, pattern in zip(keep, wanted, strict=True):
        if not any(map(pattern.search, valid)):
            hint = f" Did you mean {match!r}?" if (match := nearest(text, valid)) else ""
            raise UsageError(f"-k {text!r} matches no model.{hint}")
    return [
        (suite, model)
        for suite, model in candidates
        if (not only or model in only)
        and (not wanted or any(pattern.search(model) for pattern in wanted))
        and not any(pattern.search(model) for pattern in unwanted)
    ]


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise UsageError(f"{text!r} is not a regular expression: {error}") from None


def suite_models(suites: Iterable[str]) -> list[tuple[str, str]]:
    chosen = dict.fromkeys(choose("suite", suite, SUITES) for suite in suites)
    return [
        (suite, model)
        for suite in chosen
        for model in (operator_table.comparable() if suite == OPERATORS else catalogue.suite(suite))
    ]


def experiment(all_cases: Iterable[Case], settings: Settings, cards: Sequence[str] = ()) -> Experiment:
    groups: dict[Any, list[Case]] = defaultdict(list)
    for case in {case.case_id: case for case in all_cases}.values():
        groups[_shared_work(case, settings.backends[case.backend])].append(case)
    jobs = [_job(members, settings) for members in groups.values()]
    firsts = [job.cases[0] for job in jobs]
    used = {case.backend: settings.backends[case.backend] for job in jobs for case in job.cases}
    targets = [settings.target(case.model).target for case in firsts if not case.suite]
    sources = names.sources(list(dict.fromkeys(targets))) | sources_of(used.values())
    preload = [f"{_PACKAGE}.worker", *(module for case in firsts for module in _libraries(case, settings))]
    preload += [module for spec in used.values() for module in spec.preload()]
    arguments = _arguments(settings, cards)
    return Experiment(
        name=firsts[0].experiment if firsts else "check",
        jobs=jobs,
        worker=f"{_PACKAGE}.worker:run",
        preflight=f"{_PACKAGE}.worker:preflight",
        preload=list(dict.fromkeys(preload)),
        settings=settings.model_copy(update={"backends": used}).model_dump(mode="json", exclude_defaults=True),
        sources=sources,
        repeat=lambda case: [case.experiment, *arguments(case), *_timing_arguments(case, settings)],
        explain=lambda result: ["explain", *arguments(result)] if _can_explain(result, settings) else None,
        cards=cards,
        seed=int(firsts[0].variant.get("seed", 0)) if firsts else 0,
    )


def _shared_work(case: Case, spec: BackendSpec) -> tuple[Any, ...]:
    """Equal for cases that can use one loaded model and one reference."""
    variant = tuple((key, value) for key, value in case.variant.items() if key != "freezing")
    # A user's back end may do anything to the module, and a tolerance changes the reference.
    alone = case.backend if spec.is_users else (spec.precision, spec.tolerance)
    return case.suite, case.model, case.mode, case.dtype, case.batch_size, case.shapes, variant, alone


def _job(members: list[Case], settings: Settings) -> Job:
    first = members[0]
    if first.suite == OPERATORS:
        return Job(tuple(members), operator_table.comparable()[first.model].seconds)
    recorded = catalogue.cost(first.suite or "", first.model, "reduced" in first.variant)
    compilers = {case.backend for case in members if not settings.backends[case.backend].is_onnx}
    seconds = (recorded.seconds + _COMPILE_SECONDS * len(compilers)) * (3 if first.mode == "training" else 1)
    return Job(tuple(members), seconds, _BASE_BYTES + recorded.parameters * _BYTES_PER_PARAMETER[first.mode])


def _libraries(case: Case, settings: Settings) -> list[str]:
    if case.suite == OPERATORS:
        return [f"{_PACKAGE}.operators:warm_up"]
    if case.suite:
        return names.LIBRARIES[catalogue.suite(case.suite)[case.model].library]
    return names.LIBRARIES.get(names.split(settings.target(case.model).target).home, [])


def _can_explain(result: Result, settings: Settings) -> bool:
    is_ours = settings.backends[result.backend].base != ONNX_FILE and result.stage not in ("load", "eager", "reference")
    return result.status in _EXPLAINABLE and result.suite != OPERATORS and is_ours


def _arguments(settings: Settings, cards: Sequence[str]) -> Callable[[Case], list[str]]:
    """The flags that name one case, spelt as ``check``, ``bench`` and ``explain`` all take them."""

    def arguments(case: Case) -> list[str]:
        spec = settings.backends[case.backend]
        words = ["--suite", case.suite, "--model", case.model] if case.suite else [case.model]
        words += ["--onnx", spec.file] if case.backend == ONNX_FILE and spec.file else ["--backend", case.backend]
        words += ["--training"] if case.mode == "training" else []
        words += ["--dtype", case.dtype] if case.dtype != "float32" else []
        words += ["--device", cards[0] if cards else case.device] if case.device != "cpu" else []
        words += {"static": [], "dynamic": ["--shapes", "dynamic"], "dynamic_batch": ["--dynamic-batch"]}[case.shapes]
        if case.batch_size and not (case.suite and case.batch_size == default_batch_size(case.mode, case.shapes)):
            words += ["--batch-size", str(case.batch_size)]
        words += as_flags(case.variant.items())
        if case.experiment == "check":
            words += ["--precision", spec.precision] if spec.precision else []
            if spec.tolerance:
                words += ["--tolerance", str(spec.tolerance.relative), "--tolerance-reason", spec.tolerance.reason]
        return words

    return arguments


def _timing_arguments(case: Case, settings: Settings) -> list[str]:
    count = ["--repeat", str(settings.repeat)] if settings.repeat else []
    return ["--performance", *count] if case.scenario == "performance" else []
