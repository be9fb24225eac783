"""``[tool.torchparity]`` in ``pyproject.toml``: a team's targets and named back ends."""

import re
import tomllib
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from torchparity.backends import registry
from torchparity.backends.base import BaseBackend
from torchparity.backends.registry import DEFAULT_BACKENDS
from torchparity.common.axes import CANDIDATE, DTYPES, SEARCH_LEVELS, SearchLevel, choose, parse_mode
from torchparity.common.errors import UsageError, nearest, unknown
from torchparity.common.files import read_text
from torchparity.results.expectations import Expectation, requirements
from torchparity.results.record import Case, Stage, Status
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.settings import AnyBackend, TargetSpec

FILE = Path("pyproject.toml")
FORMAT = 1
_MAX_BYTES = 2**20


class KnownResult(BaseModel):
    """An expectation for those of a target's cases that have this back end, dtype and mode."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    backend: str
    dtype: str | None = None
    mode: str | None = None
    status: str
    stage: str | None = None
    graph_breaks: int | None = Field(default=None, ge=0)
    reason: str = ""
    signature: str = ""
    versions: str = ""
    processor: str = ""


class TargetTable(TargetSpec):
    backends: list[str] = Field(default=list(DEFAULT_BACKENDS), min_length=1)
    candidates: list[str] = []
    dtypes: list[str] = Field(default=["float32"], min_length=1)
    modes: list[str] = Field(default=["inference"], min_length=1)
    dynamic_batch: bool = False
    performance: bool = False
    generate: bool = False
    max_new_tokens: int | None = Field(default=None, ge=1, le=2**14)
    expected: list[KnownResult] = []

    def spec(self) -> TargetSpec:
        return TargetSpec(**{name: getattr(self, name) for name in TargetSpec.model_fields})

    @property
    def backend_names(self) -> list[str]:
        """Candidates take the place of the default back ends."""
        has_backends = "backends" in self.model_fields_set or not self.candidates
        return [*(self.backends if has_backends else []), *(CANDIDATE + name for name in self.candidates)]

    def options(self) -> CheckOptions:
        axes = {"backend": self.backend_names, "dtype": self.dtypes, "mode": self.modes}
        flags = self.model_dump(include={"dynamic_batch", "performance", "generate", "max_new_tokens"})
        return CheckOptions(**axes, **flags)  # type: ignore[arg-type]

    def expectations(self, case: Case) -> list[Expectation]:
        return [
            Expectation(
                Status(row.status),
                case.case_id,
                Stage(row.stage) if row.stage else None,
                **row.model_dump(include={"graph_breaks", "reason", "signature", "versions", "processor"}),
            )
            for row in self.expected
            if row.backend == case.backend and row.dtype in (None, case.dtype) and row.mode in (None, case.mode)
        ]


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = FORMAT
    strict: bool = False
    search: SearchLevel = "normal"
    targets: dict[str, TargetTable] = {}
    backends: dict[str, AnyBackend] = {}

    def backend(self, name: str) -> BaseBackend:
        """A named back end, or a bare one. Whether torch knows a bare name is checked in the preflight."""
        if name.startswith(CANDIDATE):
            return registry.create("candidate", function=name.removeprefix(CANDIDATE))
        return self.backends.get(name) or registry.create(name)


def read(path: Path = FILE) -> Config:
    """The config of the current folder; an empty one where there is none."""
    text = read_text(path, _MAX_BYTES) if path.is_file() else ""
    if "torchparity" not in text.casefold():
        return Config()
    try:
        tools = tomllib.loads(text).get("tool", {})
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    table: Any = next((value for key, value in tools.items() if key.casefold() == "torchparity"), {})
    if isinstance(table, dict) and isinstance(version := table.get("format"), int) and version > FORMAT:
        raise UsageError(f"{path} has config format {version}, but this torchparity reads up to {FORMAT}: upgrade it")
    try:
        config = Config.model_validate(_normalised(table, Config, f"{path}: tool.torchparity"))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ["tool.torchparity", *first["loc"]]))
        raise UsageError(f"{path}: {place}: {first['msg']}") from None
    where = f"{path}: tool.torchparity.targets"
    targets = {name: _checked_target(name, table, f"{where}.{name}") for name, table in config.targets.items()}
    return config.model_copy(update={"targets": targets})


def _normalised(value: Any, annotation: Any, where: str) -> Any:
    """Keys as the models spell them, whatever their case and dashes. An unknown one gets the nearest match."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel) and isinstance(value, dict):
        base = next((item for key, item in value.items() if key.casefold() == "base"), None)
        is_backend = annotation is BaseBackend and isinstance(base, str)
        fields = (registry.class_of(str(base)) if is_backend else annotation).model_fields
        table: dict[str, Any] = {}
        for key, item in value.items():
            name = key.casefold().replace("-", "_")
            if name not in fields and is_backend:  # It may be a key of another back end, which this would ignore.
                hint = (
                    f"Did you mean {match!r}?" if (match := nearest(key, fields)) else f"It takes {', '.join(fields)}."
                )
                raise UsageError(f"{where}: {key} does not apply to a back end based on {base}. {hint}")
            if name not in fields:
                raise unknown("key", key, fields, where)
            if name in table:
                raise UsageError(f"{where}: {name} is given twice")
            item = choose("search", item, SEARCH_LEVELS, where) if name == "search" and isinstance(item, str) else item
            table[name] = _normalised(item, fields[name].annotation, f"{where}.{name}")
        return table
    arguments = (BaseBackend if arg == AnyBackend else arg for arg in get_args(annotation))
    inner = next((arg for arg in arguments if isinstance(arg, type) and issubclass(arg, BaseModel)), None)
    if inner and isinstance(value, list):
        return [_normalised(item, inner, where) for item in value]
    if inner and isinstance(value, dict):
        if type(None) in get_args(annotation):
            return _normalised(value, inner, where)
        return {key: _normalised(item, inner, f"{where}.{key}") for key, item in value.items()}
    return value


def _checked_target(name: str, table: TargetTable, where: str) -> TargetTable:
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise UsageError(f"{where}: a target's name is made of letters, digits and . _ + -")
    known = []
    for row in table.expected:
        backend = CANDIDATE + row.backend if row.backend in table.candidates else row.backend
        if backend not in table.backend_names:
            raise unknown("back end", row.backend, table.backend_names, f"{where}.expected")
        requirements(row.versions, f"{where}.expected")
        spelt = {
            "backend": backend,
            "status": choose("status", row.status, Status, where),
            "stage": row.stage and choose("stage", row.stage, Stage, where),
            "dtype": row.dtype and choose("dtype", row.dtype, DTYPES, where),
            "mode": row.mode and parse_mode(row.mode, where),
        }
        if Status(spelt["status"] or "").is_failure and not row.reason.strip():
            raise UsageError(f"{where}.expected: a known failure needs its reason")
        known.append(row.model_copy(update=spelt))
    dtypes = [choose("dtype", dtype, DTYPES, where) for dtype in table.dtypes]
    modes = [parse_mode(mode, where) for mode in table.modes]
    return table.model_copy(update={"expected": known, "dtypes": dtypes, "modes": modes})
