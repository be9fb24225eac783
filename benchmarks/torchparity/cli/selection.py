"""The flags of ``check``, ``bench`` and ``explain``, turned into cases and their settings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from torchparity.axes import DTYPES, SCENARIOS, SHAPES, choose, parse_mode
from torchparity.backends.spec import DEFAULT_BACKENDS, ONNX_FILE, BackendSpec, ToleranceSpec
from torchparity.cli import options
from torchparity.errors import UsageError, nearest, unknown
from torchparity.experiments.parity import config, plan
from torchparity.experiments.parity.config import Config, TargetTable
from torchparity.experiments.parity.plan import OPERATORS, Axes
from torchparity.experiments.parity.settings import Settings
from torchparity.models import names, operator_table
from torchparity.results.expectations import Expectation, Expectations
from torchparity.results.record import Case, Stage, Status
from torchparity.runner.jobs import Experiment


@dataclass(frozen=True, kw_only=True)
class Flags:
    """As typed. What is left out comes from a target's config, or else is the default."""

    backend: Sequence[str] | None = None
    dtype: Sequence[str] | None = None
    device: list[str] | None = None
    mode: Sequence[str] | None = None
    training: bool = False
    scenario: Sequence[str] | None = None
    performance: bool = False
    repeat: int | None = None
    shapes: Sequence[str] | None = None
    dynamic_batch: bool = False
    batch_size: int | None = None
    seq_len: int | None = None
    freezing: bool = False
    channels_last: bool = False
    reduced: bool = False
    pretrained: bool = False
    seed: int = 0
    keep_exports: bool = False
    onnx: Path | None = None
    precision: str | None = None
    tolerance: float | None = None
    tolerance_reason: str | None = None

    @classmethod
    def of(cls, parameters: dict[str, Any]) -> "Flags":
        """From a command's parameters, which have the same names."""
        return cls(**{flag.name: parameters[flag.name] for flag in fields(cls) if flag.name in parameters})


@dataclass
class Selection:
    """Gathers the cases of one command."""

    flags: Flags
    config: Config = field(default_factory=config.read)
    cases: list[Case] = field(default_factory=list)
    settings: Settings = field(default_factory=lambda: Settings(backends={}))
    known: list[Expectation] = field(default_factory=list)

    def experiment(self) -> Experiment:
        flags = self.flags
        if flags.freezing and self.cases and not any("freezing" in case.variant for case in self.cases):
            raise UsageError("--freezing applies to inference under torch.compile, and no such case is selected")
        chosen: dict[str, Any] = {"keep_exports": flags.keep_exports, "backend_names": list(self.config.backends)}
        chosen |= {"repeat": flags.repeat} if flags.repeat else {}
        return plan.experiment(self.cases, self.settings.model_copy(update=chosen), options.devices(flags.device)[1])

    def expectations(self) -> Expectations:
        return Expectations(self.known)

    def add_targets(self, typed: Sequence[str]) -> None:
        """TARGETs and names from the config. Given none, every target of the config."""
        if not typed and not self.config.targets:
            raise UsageError(
                f"name a TARGET, such as model.py:build or timm:resnet18, or list targets under [tool.torchparity] "
                f"in {config.FILE}; `torchparity init` writes an example"
            )
        if self.flags.onnx and len(typed) != 1:
            raise UsageError("--onnx needs exactly one TARGET, the model that the file was made from")
        for text in typed or self.config.targets:
            table = self.config.targets.get(text)
            if table is None and ":" not in text and nearest(text, self.config.targets):
                raise unknown("target", text, self.config.targets)
            name = names.check(table.target if table else text)
            for flag in ("batch_size", "seq_len", "reduced", "pretrained") if name.library is None else ():
                if getattr(self.flags, flag):
                    raise UsageError(
                        f"--{flag.replace('_', '-')} does not apply to {text}, which builds its own model and inputs"
                    )
            cases = list(plan.cases(text, None, self._axes(table), self.settings.backends))
            self.cases += cases
            if table:
                self.settings.targets[text] = table.spec()
                self.known += _known(table, cases)

    def add_suite_models(self, models: Iterable[tuple[str, str]], tier: str | None = None) -> None:
        models = list(models)
        only_operators = all(suite == OPERATORS for suite, _ in models)
        axes = self._axes(None, (*DTYPES, *operator_table.DTYPES) if only_operators else DTYPES)
        if tier == "nightly" and not self.flags.dtype:
            operator_axes = replace(axes, dtypes=operator_table.DTYPES)
        else:
            operator_axes = axes
        for suite, model in models:
            if suite == OPERATORS:
                self._add_operator(model, operator_axes, tier)
            else:
                self.cases += plan.cases(model, suite, axes, self.settings.backends)

    def _add_operator(self, name: str, axes: Axes, tier: str | None) -> None:
        if tuple(axes.shapes) != ("static",) or axes.batch_size or axes.seq_len or axes.reduced or axes.pretrained:
            raise UsageError("operators have their own samples: shapes, sizes, --reduced and --pretrained do not apply")
        row = operator_table.comparable()[name]
        if row.pull_request or tier != "pull-request":
            dtypes = [d for d in axes.dtypes if (d if d in operator_table.DTYPES else "float32") in row.dtypes]
            self.cases += plan.cases(name, OPERATORS, replace(axes, dtypes=dtypes), self.settings.backends)

    def _axes(self, table: TargetTable | None, valid_dtypes: Sequence[str] = DTYPES) -> Axes:
        flags = self.flags
        backends = [*(flags.backend or []), *([ONNX_FILE] if flags.onnx else [])]
        backends = backends or (table.backends if table else list(DEFAULT_BACKENDS))
        for name in backends:
            self.settings.backends[name] = self._backend(name)
        modes = [*map(parse_mode, flags.mode or []), *(["training"] if flags.training else [])]
        scenarios = [choose("scenario", text, SCENARIOS) for text in flags.scenario or ["accuracy"]]
        timed = flags.performance or (table and table.performance and not flags.scenario)
        shapes = [choose("shapes", text.replace("-", "_"), SHAPES) for text in flags.shapes or []]
        shapes += ["dynamic_batch"] if flags.dynamic_batch or (table and table.dynamic_batch and not shapes) else []
        dtypes = [choose("dtype", text, valid_dtypes) for text in flags.dtype or []]
        passed_on = ("batch_size", "seq_len", "freezing", "channels_last", "reduced", "pretrained", "seed")
        return Axes(
            backends=backends,
            scenarios=sorted({*scenarios, *(["performance"] if timed else [])}),
            modes=modes or (table.modes if table else ["inference"]),
            dtypes=dtypes or (table.dtypes if table else ["float32"]),
            shapes=shapes or ["static"],
            device=options.devices(flags.device)[0],
            **{name: getattr(flags, name) for name in passed_on},
        )

    def _backend(self, name: str) -> BackendSpec:
        flags = self.flags
        if name == ONNX_FILE and flags.onnx:
            if not flags.onnx.is_file():
                raise unknown("ONNX file", str(flags.onnx), map(str, flags.onnx.parent.glob("*.onnx")))
            spec = BackendSpec(base=ONNX_FILE, file=str(flags.onnx))
        else:
            spec = self.config.backend(name)
        stated: dict[str, Any] = {}
        if flags.precision:
            stated["precision"] = choose("precision", flags.precision, ["float16", "bfloat16"])
        if flags.tolerance is not None or flags.tolerance_reason:
            if not (flags.tolerance and 0 < flags.tolerance < 1 and (flags.tolerance_reason or "").strip()):
                raise UsageError("--tolerance takes a share between 0 and 1, and goes with --tolerance-reason")
            stated["tolerance"] = ToleranceSpec(relative=flags.tolerance, reason=flags.tolerance_reason or "")
        return spec.model_copy(update=stated)


def _known(table: TargetTable, cases: Iterable[Case]) -> list[Expectation]:
    return [
        Expectation(
            Status(row.status), case.case_id, Stage(row.stage) if row.stage else None, row.graph_breaks, row.reason
        )
        for case in cases
        for row in table.expected
        if row.backend == case.backend and row.dtype in (None, case.dtype) and row.mode in (None, case.mode)
    ]
