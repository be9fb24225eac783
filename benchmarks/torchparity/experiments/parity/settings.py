"""What the workers of ``check`` and ``bench`` need beyond their cases. It is stored in the plan."""

from dataclasses import replace

from pydantic import BaseModel, ConfigDict, Field

from torchparity.backends.spec import BackendSpec, ToleranceSpec
from torchparity.models.target import Axis, Target


class AxisSpec(BaseModel):
    """``torchparity.Axis``, as config."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    dims: dict[str, int] = Field(min_length=1)
    min: int = Field(default=1, ge=0)
    max: int | None = Field(default=None, ge=1)
    sizes: list[int] = []


class TargetSpec(BaseModel):
    """A target that config has given a name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    target: str
    dynamic_axes: dict[str, AxisSpec] = {}
    tolerance: ToleranceSpec | None = None

    def applied_to(self, target: Target) -> Target:
        """The config's axes and tolerance take the place of the target's own."""
        own = [axis for axis in target.dynamic_axes if axis.name not in self.dynamic_axes]
        configured = [Axis(name, **axis.model_dump()) for name, axis in self.dynamic_axes.items()]
        target = replace(target, dynamic_axes=[*own, *configured])
        return self.tolerance.applied_to(target) if self.tolerance else target


class Settings(BaseModel):
    backends: dict[str, BackendSpec]
    targets: dict[str, TargetSpec] = {}
    backend_names: list[str] = []  # all that the config defines, to suggest for a misspelt one
    repeat: int | None = None
    keep_exports: bool = False

    def target(self, model: str) -> TargetSpec:
        return self.targets.get(model) or TargetSpec(target=model)
