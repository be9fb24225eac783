"""From the options of a check to its cases and jobs."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchparity.backends import registry
from torchparity.backends.base import BaseBackend, ToleranceSpec
from torchparity.backends.existing import FileBackend
from torchparity.backends.onnx.options import short_name
from torchparity.common.axes import COMPILE_MODES, SEARCH_LEVELS, choose
from torchparity.common.errors import UsageError, nearest, unknown
from torchparity.common.files import digest
from torchparity.common.flags import parse_devices
from torchparity.comparisons.metrics import requirement
from torchparity.data import images
from torchparity.data.text import check_encoding
from torchparity.models import names
from torchparity.models.case_options import CaseOptions, default_batch_size
from torchparity.models.suites import registry as suites
from torchparity.models.transformers import hub
from torchparity.results.expectations import Expectations
from torchparity.results.record import Case, Result, Stage, Status
from torchparity.runner.jobs import Experiment, Job
from torchparity.workflows.check import config as configs
from torchparity.workflows.check.config import Config
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.settings import DataSpec, Settings

_WORKER = "torchparity.workflows.check.worker"
_FILE_PREFIXES = tuple(f"{name}=" for name in registry.FILE_FLAGS.values())
_EXPLAINABLE = (Status.FAIL_ACCURACY, Status.FAIL_TO_RUN, Status.CRASH)
_COMPILE_SECONDS = 30.0  # what a compiler adds to a model's recorded cost
# A worker holds the weights and up to four copies in an exporter; in training, the gradients of several runs.
_BYTES_PER_PARAMETER = {"inference": 20, "training": 48}


class Planner:
    def __init__(
        self, options: CheckOptions, config: Config | None = None, batch_sizes: Mapping[str, int] | None = None
    ) -> None:
        """``batch_sizes`` gives single models a size of their own."""
        self.options, self.config, self._batch_sizes = options, config or configs.read(), batch_sizes or {}
        self._device, self._accelerators = parse_devices(options.device)
        self.backends: dict[str, BaseBackend] = {}
        models = [*self._targets(), *self._suite_models()]
        self.cases = list({case.case_id: case for pair in models for case in self._cases(*pair)}.values())
        if options.input and not options.input.is_file():
            raise UsageError(f"--input: there is no file {options.input}")
        if options.input and len(models) != 1:
            raise UsageError("--input is an input of one model, so name exactly one")
        configured_data = any(table.data or table.require for table in self.config.targets.values())
        if options.given("column", "label_column", "encoding") and not (
            options.data or options.require or configured_data
        ):
            raise UsageError("--column, --label-column and --encoding go with --data")
        if options.require and any(case.mode == "training" for case in self.cases):
            raise UsageError("--require judges a model's outputs in inference, so --training does not apply")
        if options.files and self.cases and all(case.mode == "training" for case in self.cases):
            raise UsageError("an existing file cannot train, so --training does not apply")
        if options.freezing and self.cases and not any("freezing" in case.variant for case in self.cases):
            raise UsageError("--freezing applies to inference on a compiler, and no such case is selected")
        if options.provider and self.cases and not any("provider" in case.variant for case in self.cases):
            raise UsageError("--provider applies to the back ends that run in ONNX Runtime, and none is selected")
        if options.compile_mode and self.cases and not any("compile_mode" in case.variant for case in self.cases):
            raise UsageError("--compile-mode applies to inductor, and no such case is selected")

    def _targets(self) -> Iterator[tuple[None, str]]:
        """TARGETs and names from the config. Given neither these nor a suite, every target of the config."""
        options, configured = self.options, self.config.targets
        typed = [*options.targets, *options.target]
        if options.files and (len(typed) != 1 or options.suite):
            flag = next(flag for flag in registry.FILE_FLAGS if getattr(options, flag))
            raise UsageError(f"--{flag} needs exactly one TARGET, the model that the file was made from")
        if not (typed or options.suite or configured):
            raise UsageError(
                f"name a TARGET, such as model.py:build or timm:resnet18, or list targets under [tool.torchparity] "
                f"in {configs.FILE}; `torchparity init` writes an example"
            )
        for text in typed or ([] if options.suite else configured):
            if text not in configured and ":" not in text and nearest(text, configured):
                raise unknown("target", text, configured)
            if names.check(configured[text].target if text in configured else text).library is None:
                for flag in ("batch_size", "seq_len", "reduced", "pretrained"):
                    if getattr(options, flag) and not (flag == "batch_size" and options.data):
                        raise UsageError(
                            f"--{flag.replace('_', '-')} does not apply to {text}, which builds its own inputs"
                        )
            yield None, text

    def _suite_models(self) -> list[tuple[str, str]]:
        """Narrowed by exact names, then by regular expressions."""
        options = self.options
        chosen = [suites.get(choose("suite", name, suites.SUITES)) for name in options.suite]
        if options.model and not chosen:
            raise UsageError("--model names a model of --suite")
        if options.tier and not any(suite.tiers for suite in chosen):
            tiered = [name for name in suites.SUITES if suites.get(name).tiers]
            raise UsageError(f"--tier applies to --suite {' and '.join(tiered)}")
        candidates = [(suite.name, model) for suite in chosen for model in suite.models()]
        valid = [model for _, model in candidates]
        for name in options.model:
            if name not in valid:
                raise unknown("model", name, valid)
        wanted, unwanted = ([_pattern(text) for text in group] for group in (options.filter, options.exclude))
        if wanted and not any(pattern.search(model) for pattern in wanted for model in valid):
            hint = f" Did you mean {match!r}?" if (match := nearest(options.filter[0], valid)) else ""
            raise UsageError(f"-k {options.filter[0]!r} matches no model.{hint}")
        return [
            (suite, model)
            for suite, model in candidates
            if (not options.model or model in options.model)
            and (not wanted or any(pattern.search(model) for pattern in wanted))
            and not any(pattern.search(model) for pattern in unwanted)
        ]

    def _configured(self, suite: str | None, model: str) -> CheckOptions | None:
        return self.config.targets[model].options() if not suite and model in self.config.targets else None

    def _cases(self, suite_name: str | None, model: str) -> Iterator[Case]:
        suite, options = suites.get(suite_name), self.options.resolved(self._configured(suite_name, model))
        tier = choose("tier", options.tier, suite.tiers) if options.tier and suite.tiers else None
        if options.batch_size and not suite.takes_batch_size:
            raise UsageError(f"the flags for sizes do not apply to {suite_name}, which has its own inputs")
        options = replace(options, generate=options.generate or suite.generates)
        is_library_model = bool(suite_name or (self._configured(None, model) is None and names.split(model).library))
        if options.max_new_tokens and is_library_model and not options.generate:
            raise UsageError("--max-new-tokens goes with --generate")
        if options.generate and "training" in options.mode:
            raise UsageError("generation is inference, so --training does not apply")
        if options.samples and not suite.has_samples:
            raise UsageError("--samples applies to --suite operators")
        modes = options.mode if self.options.mode or self.options.training or not suite_name else []
        runs = suite.modes_and_dtypes(model, modes, options.dtype, tier)
        for (mode, dtype), shapes, backend, scenario in itertools.product(
            runs, options.shapes, options.backend, options.scenario
        ):
            freezing = self._backend(backend).is_compiler and options.freezing and mode == "inference"
            compile_mode = options.compile_mode if self._backend(backend).base == "inductor" else None
            compile_mode = compile_mode and choose("compile mode", compile_mode, COMPILE_MODES)
            has_provider = options.provider and self._backend(backend).on_provider(options.provider)
            provider = short_name(options.provider or "") if has_provider else None
            usual_size = (
                default_batch_size(mode == "training", shapes) if suite_name and suite.takes_batch_size else None
            )
            axes: dict[str, Any] = {"mode": mode, "dtype": dtype, "shapes": shapes, "scenario": scenario}
            case = Case(
                experiment="bench" if suite_name else "check",
                suite=suite_name,
                model=model,
                backend=backend,
                device=self._device,
                batch_size=self._batch_sizes.get(model) or options.batch_size or usual_size,
                variant=replace(options, freezing=freezing, compile_mode=compile_mode, provider=provider).variant(),
                **axes,
            )
            suite.check_options(CaseOptions.of(case))
            yield case

    def _backend(self, name: str) -> BaseBackend:
        if name not in self.backends:
            options = self.options
            base, _, file = (
                name.partition("=") if name.startswith(_FILE_PREFIXES) else (name, "", options.files.get(name))
            )
            backend = registry.create(base, file=str(file)) if file else self.config.backend(name)
            if options.provider:
                backend = backend.on_provider(options.provider) or backend
            backend.validate_for(self._device)
            stated: dict[str, Any] = (
                {"static": True} if options.keeps_sizes and isinstance(backend, FileBackend) else {}
            )
            if options.workaround:
                stated["workaround"] = options.workaround
            if file := stated.get("workaround") or backend.workaround:
                if isinstance(backend, FileBackend) or backend.is_handwritten:
                    raise UsageError(f"a workaround changes an export or a compilation, and {name} makes neither")
                if not Path(file).is_file():
                    raise unknown("workaround", file, map(str, Path(file).parent.glob("*.py")))
            if options.precision:
                stated["precision"] = choose("precision", options.precision, ["float16", "bfloat16", "float32"])
            if options.tolerance is not None or options.tolerance_reason:
                if not (options.tolerance and 0 < options.tolerance < 1 and (options.tolerance_reason or "").strip()):
                    raise UsageError("--tolerance takes a share between 0 and 1, and goes with --tolerance-reason")
                stated["tolerance"] = ToleranceSpec(relative=options.tolerance, reason=options.tolerance_reason or "")
            self.backends[name] = backend.model_copy(update=stated)
        return self.backends[name]

    def narrowed(self, case: Case) -> CheckOptions:
        options = self.options.narrowed(case, self._configured(case.suite, case.model))
        options = replace(options, batch_size=self._batch_sizes.get(case.model) or options.batch_size)
        saved = isinstance(case, Result) and case.accuracy and case.accuracy.saved_input
        return replace(options, input=Path(saved)) if saved else options

    def cannot_explain(self, case: Case) -> str:
        backend = self.backends[case.backend]
        if isinstance(backend, FileBackend) and backend.cannot_explain():
            return f"{case.backend}: {backend.cannot_explain()}"
        if backend.workaround:
            return f"{case.backend} has a workaround; explain the back end without it"
        return suites.get(case.suite).cannot_explain

    def _explain(self, result: Result) -> list[str] | None:
        if result.status not in _EXPLAINABLE or result.stage in (Stage.LOAD, Stage.EAGER, Stage.REFERENCE):
            return None
        if (result.status, result.stage) == (Status.FAIL_ACCURACY, Stage.TIMING):  # `explain` times nothing.
            return None
        if self.backends[result.backend].is_handwritten and result.stage == Stage.EXPORT:  # It could not be built.
            return None
        options = replace(self.narrowed(result), scenario=[], repeat=None)
        return None if self.cannot_explain(result) else ["explain", *options.flags()]

    def experiment(self, cases: Sequence[Case] | None = None) -> Experiment:
        """Of all the cases, or of these."""
        cases = self.cases if cases is None else cases
        tables = {c.model: self.config.targets[c.model] for c in cases if self._configured(c.suite, c.model)}
        options, search = self.options, self.options.search and choose("search", self.options.search, SEARCH_LEVELS)
        # A flag takes the place of what the config says, for all targets or for one.
        given = {"strict": options.strict, "search": search}
        overridden = {key: None for key, value in given.items() if value}
        settings = Settings(
            strict=options.strict or self.config.strict,
            search=search or self.config.search,
            saved_input=options.input and str(options.input),
            real_data=DataSpec(
                data=options.data,
                columns=options.column,
                label_column=options.label_column,
                encoding=options.encoding,
                require=options.require,
                outputs=options.output,
            ),
            backends={case.backend: self.backends[case.backend] for case in cases},
            targets={name: table.spec().model_copy(update=overridden) for name, table in tables.items()},
            backend_names=list(self.config.backends),
            repeat=self.options.repeat,
            keep_exports=self.options.keep_exports,
        )
        groups: dict[Any, list[Case]] = defaultdict(list)
        for case in cases:
            groups[_shared_work(case, settings.backends[case.backend])].append(case)
        firsts = [members[0] for members in groups.values()]
        own = list(dict.fromkeys(settings.model_name(case) for case in firsts if not case.suite))
        sources = names.sources(own)
        preload = [
            _WORKER,
            *(name for case in firsts for name in suites.get(case.suite).preload(settings.model_name(case))),
        ]
        for backend in settings.backends.values():
            sources |= backend.sources()
            sources |= {backend.workaround: digest(Path(backend.workaround))} if backend.workaround else {}
            preload += backend.preload
        sources |= {str(options.input): digest(options.input)} if options.input else {}
        for spec in (settings.real_data, *settings.targets.values()):
            sources |= _checked_data(spec)
        known = (row for case in cases if case.model in tables for row in tables[case.model].expectations(case))
        return Experiment(
            name=firsts[0].experiment if firsts else "check",
            jobs=[_job(members, settings) for members in groups.values()],
            worker=f"{_WORKER}:run",
            precheck=lambda: hub.require(name.member for name in map(names.split, own) if name.library == "hf"),
            preflight=f"{_WORKER}:preflight",
            preload=preload,
            warm_up=[name for backend in settings.backends.values() for name in backend.warm_up],
            settings=settings.model_dump(mode="json", exclude_defaults=True),
            sources=sources,
            repeat=lambda case: [case.experiment, *self.narrowed(case).flags()],
            explain=self._explain,
            expectations=Expectations(known),
            accelerators=self._accelerators,
            seed=self.options.seed,
        )


def _checked_data(spec: DataSpec) -> dict[str, str]:
    """Refuse a bad requirement or missing data. Returns the hashes of the data and of the user's own metrics."""
    own = requirement.users_metrics(spec.require)
    for name in own:
        names.check(name, "metric")
    return names.sources(own) | _data_digest(spec)


def _data_digest(spec: DataSpec) -> dict[str, str]:
    check_encoding(spec.encoding)
    if spec.data is None:
        return {}
    if (path := Path(spec.data)).exists():
        return {spec.data: images.listing_digest(path) if path.is_dir() else digest(path)}
    if ":" not in spec.data:
        raise unknown("data file", spec.data, map(str, path.parent.glob(f"*{path.suffix}")))
    names.check(spec.data)
    return names.sources([spec.data])


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise UsageError(f"{text!r} is not a regular expression: {error}") from None


def _shared_work(case: Case, backend: BaseBackend) -> tuple[Any, ...]:
    """Equal for cases that can use one loaded model and one reference, which a tolerance changes."""
    # The inputs that a file takes, and a user's edits of the module, must not reach other back ends.
    is_alone = isinstance(backend, FileBackend) or backend.may_edit_model
    alone = case.backend if is_alone else (backend.precision, backend.tolerance, backend.plans_memory)
    keeps_original = case.dtype != "float32" and backend.ships_a_copy
    fused = backend.fuses and suites.get(case.suite).has_samples
    options = replace(CaseOptions.of(case), freezing=False, compile_mode=None, provider=None)
    return case.suite, case.model, options, alone, fused, keeps_original, backend.adds_in_half_precision


def _job(members: list[Case], settings: Settings) -> Job:
    first = members[0]
    cost = suites.get(first.suite).cost(first.model, CaseOptions.of(first))
    added = _COMPILE_SECONDS * sum(settings.backends[name].is_compiler for name in {case.backend for case in members})
    seconds = cost.seconds + (added / 10 if suites.get(first.suite).is_small else added)
    memory = cost.base_bytes + cost.parameters * _BYTES_PER_PARAMETER[first.mode]
    # Timings and peaks of memory need a new process, and so does the record of which files of the user's were run.
    is_plain = all(case.scenario == "accuracy" and not settings.backends[case.backend].sources() for case in members)
    is_small = suites.get(first.suite).is_small and is_plain and first.device == "cpu"
    has_samples = suites.get(first.suite).has_samples and all(case.scenario == "accuracy" for case in members)
    seconds *= 3 if first.mode == "training" else 1
    return Job(tuple(members), seconds, memory, is_small, may_retry=has_samples)
