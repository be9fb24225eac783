"""A back end as a value: a base and its options, under a name."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from torchparity.files import digest
from torchparity.models import names
from torchparity.models.target import Target, Tolerance

DYNAMO_ONNX, TORCHSCRIPT_ONNX, INDUCTOR, ONNX_FILE = ("dynamo-onnx", "torchscript-onnx", "inductor", "onnx-file")
EXPORTERS = (DYNAMO_ONNX, TORCHSCRIPT_ONNX)
DEFAULT_BACKENDS = (*EXPORTERS, INDUCTOR)


class ToleranceSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    relative: float = Field(gt=0, lt=1)
    reason: str = Field(pattern=r"\S")

    def applied_to(self, target: Target) -> Target:
        return replace(target, tolerance=Tolerance(self.relative, self.reason))


class BackendSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    base: str  # an exporter, a torch.compile back end or module:object
    # For a back end that is meant to be less exact than the model
    precision: Literal["float16", "bfloat16"] | None = None
    tolerance: ToleranceSpec | None = None
    # ONNX
    opset: int | None = None
    export_options: dict[str, Any] = {}  # keyword arguments of torch.onnx.export
    session_options: dict[str, str | int | bool] = {}  # attributes of SessionOptions, or its config keys
    providers: list[str] = []
    provider_options: dict[str, dict[str, str | int]] = {}
    checker: bool = False  # also hold the graph to ONNX's own checker
    file: str | None = None  # for onnx-file
    # torch.compile
    mode: str | None = None
    options: dict[str, Any] = {}
    fullgraph: bool = False

    @property
    def is_onnx(self) -> bool:
        return self.base in (*EXPORTERS, ONNX_FILE)

    @property
    def is_users(self) -> bool:
        return ":" in self.base

    def preload(self) -> list[str]:
        """What the fork server should import for this back end."""
        if self.base == DYNAMO_ONNX:
            return ["torchparity.backends.dynamo_onnx:warm_up"]
        if self.is_onnx:
            return ["torchparity.backends.torchscript_onnx"]
        return [] if self.is_users else ["torchparity.backends.compiled:warm_up"]


def sources_of(specs: Collection[BackendSpec]) -> dict[str, str]:
    """Hashes of the user's files behind these back ends."""
    files = {spec.file: digest(Path(spec.file)) for spec in specs if spec.file}
    return names.sources([spec.base for spec in specs if spec.is_users]) | files
