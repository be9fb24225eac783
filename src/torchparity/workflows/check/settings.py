"""What the workers of ``check`` and ``bench`` need beyond their cases. It is stored in the plan."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SerializeAsAny

from torchparity.backends import registry
from torchparity.backends.base import BaseBackend, ToleranceSpec
from torchparity.common.axes import SearchLevel
from torchparity.models.axis import Axis
from torchparity.models.case_options import CaseOptions
from torchparity.models.target import Target
from torchparity.results.record import Case

# The type of a field that holds a back end of any class.
AnyBackend = Annotated[SerializeAsAny[BaseBackend], BeforeValidator(registry.parse)]
_Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class AxisSpec(BaseModel):
    """``torchparity.Axis``, as config."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    dims: dict[str, int | tuple[int, ...]] = Field(min_length=1)
    min: int = Field(default=1, ge=0)
    max: int | None = Field(default=None, ge=1)
    sizes: list[int] = []


class DataSpec(BaseModel):
    """Real inputs, and the requirements of a statistical verdict."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str | None = None
    columns: _Texts = []
    label_column: str | None = None
    encoding: str | None = None
    require: _Texts = []
    outputs: _Texts = []

    def given(self) -> dict[str, Any]:
        values = ((name, getattr(self, name)) for name in DataSpec.model_fields)
        return {name: tuple(value) if isinstance(value, list) else value for name, value in values if value}


class TargetSpec(DataSpec):
    """A target that config has given a name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    target: str
    dynamic_axes: dict[str, AxisSpec] = {}
    tolerance: ToleranceSpec | None = None
    strict: bool | None = None
    search: SearchLevel | None = None

    def applied_to(self, target: Target) -> Target:
        """The config's axes and tolerance take the place of the target's own."""
        own = [axis for axis in target.dynamic_axes if axis.name not in self.dynamic_axes]
        configured = [Axis(name, **axis.model_dump()) for name, axis in self.dynamic_axes.items()]
        target = replace(target, dynamic_axes=[*own, *configured])
        return self.tolerance.applied_to(target) if self.tolerance else target


class ConfiguredTargets(BaseModel):
    targets: dict[str, TargetSpec] = {}

    def target(self, model: str) -> TargetSpec:
        return self.targets.get(model) or TargetSpec(target=model)

    def model_name(self, case: Case) -> str:
        """As the case's suite knows it: a name from the config stands for its TARGET."""
        return case.model if case.suite else self.target(case.model).target


class Settings(ConfiguredTargets):
    backends: dict[str, AnyBackend]
    backend_names: list[str] = []  # all that the config defines, to suggest for a misspelt one
    repeat: int | None = None
    keep_exports: bool = False
    strict: bool = False
    search: str = "normal"
    saved_input: str | None = None
    real_data: DataSpec = DataSpec()

    def options(self, case: Case, device: str) -> CaseOptions:
        own = TargetSpec(target=case.model) if case.suite else self.target(case.model)
        strict, search = self.strict if own.strict is None else own.strict, own.search or self.search
        options = replace(CaseOptions.of(case, device), **own.given() | self.real_data.given())
        return replace(
            options, strict=strict, search=search, saved_input=self.saved_input, data_batch_size=case.batch_size
        )
