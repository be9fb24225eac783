"""The base class of the built-in back ends: their options, and what each says about itself."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from torchparity.backends.diagnosis import FaultStage, Rerun, Script
from torchparity.backends.protocol import Request
from torchparity.calls.quantity import Kind
from torchparity.common.errors import UsageError
from torchparity.models.case_options import CaseOptions
from torchparity.models.target import Target, Tolerance
from torchparity.results.record import Cause, Stage

if TYPE_CHECKING:
    import torch

# Checks the failing part on another back end. The label must be unique to that variant.
Rerunner = Callable[[str, "BaseBackend"], Rerun]


class ToleranceSpec(BaseModel):
    """``torchparity.Tolerance``, as config."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    relative: float = Field(gt=0, lt=1)
    reason: str = Field(pattern=r"\S")

    def applied_to(self, target: Target) -> Target:
        return replace(target, tolerance=Tolerance(self.relative, self.reason))


class BaseBackend(BaseModel):
    """The fields are the back end's keys in the config, and are stored in the plan. Only ``prepare`` is required."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    base: str  # its name in the table of back ends
    # For a back end that is meant to be less exact than the model
    precision: Literal["float16", "bfloat16"] | None = None
    tolerance: ToleranceSpec | None = None

    supports_training: ClassVar[bool] = False
    supports_freezing: ClassVar[bool] = False
    takes_compile_mode: ClassVar[bool] = False
    side_effects: ClassVar[Sequence[Kind]] = ()  # those that it must have as eager does
    device_types: ClassVar[Sequence[str]] = ()  # those that it runs on; none named means any
    follows_decisions: ClassVar[bool] = False  # It follows a branch on a tensor's value, or refuses the model.
    may_edit_model: ClassVar[bool] = False  # Its changes to the module are part of what is checked.
    can_reset: ClassVar[bool] = True  # Without this, it is prepared again for each input of a model that keeps state.
    private_apis: ClassVar[Sequence[str]] = ()  # those of torch that it needs, which are looked up before any case runs
    compiles_when_called: ClassVar[bool] = False  # It wraps the live module, where others copy it into a graph.
    fuses: ClassVar[bool] = False  # It generates one kernel for neighbouring operators.
    uses_torch_threads: ClassVar[bool] = False  # Its code keeps the thread count that torch had when it was built.
    # It cannot export parts of the model: it returns a whole `Decoder` under --generate, and `explain` looks into it.
    is_existing_file: ClassVar[bool] = False
    shares_model: ClassVar[bool] = True  # Other back ends may use the same loaded model.
    extra: ClassVar[str] = ""  # the extra of torchparity that installs the package of the same name
    seconds: ClassVar[float] = 0.0  # what it adds to a model's recorded cost
    preload: ClassVar[Sequence[str]] = ()  # modules to import, or `module:function` to call, before workers are forked
    warm_up: ClassVar[Sequence[str]] = ()  # the same, for what pays off only when several workers follow
    cannot_explain: ClassVar[str] = ""  # the reason, if `explain` cannot locate its faults
    tracing_checks: ClassVar[Sequence[str]] = ()  # functions of torch that answer True while it captures a model

    def prepare(self, request: Request) -> Callable[..., Any]:
        """Export or compile the model. Returns a function that is called as the model is, or a ``Prepared``."""
        raise NotImplementedError

    def resolve(self) -> "BaseBackend":
        """The back end that does the work. This runs in a worker, so it may import the user's code."""
        return self

    def validate_for(self, device_type: str) -> None:
        """Refuse what can be told without torch."""
        if self.extra and importlib.util.find_spec(self.extra) is None:
            raise UsageError(
                f"{self.base} needs the package {self.extra}, which is not installed; it comes with the extra "
                f"`{self.extra}`, as in pip install '.[{self.extra}]' in torchparity's checkout"
            )
        if self.device_types and device_type not in self.device_types:
            raise UsageError(f"{self.base} runs on {' and '.join(self.device_types)}, not on {device_type}")

    def preflight(self, device: "torch.device") -> None:
        """Refuse, in a worker and before any case runs, what cannot work on this machine."""

    def sources(self) -> dict[str, str]:
        """Hashes of the user's files behind it."""
        return {}

    def input_names(self) -> Sequence[str]:
        """The inputs that it needs by name. A library's model gets its optional inputs only if they are here."""
        return ()

    def input_shapes(self) -> Mapping[str, Sequence[int | None]] | None:
        """Of an existing file's inputs. None stands for any size."""
        return None

    def check_case(self, options: CaseOptions, *, is_library_model: bool) -> None:
        """Refuse, in a worker and before any case runs, a kind of check that it cannot serve."""

    def unsupported(self, cause: Cause) -> str | None:
        """What it lacks, if an error says that it has no translation or kernel for an operator."""
        return None

    def find_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        """For ``explain``: the stage that brings a fault in, and the evidence for that in a sentence."""
        return FaultStage.BACKEND, "this back end is one stage"

    def scripts(self, request: Request, failed_at: Stage) -> list[Script]:
        """For ``explain``: how a reproducer may run this back end. The first script that fails is kept."""
        return [Script.through_torchparity(repr(self.base), request)]
