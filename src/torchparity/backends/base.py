"""The base class of the built-in back ends: their options, and what each says about itself."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from torchparity.backends import stepping, workaround
from torchparity.backends.diagnosis import FaultStage, Optimization, Rerunner, Script
from torchparity.backends.protocol import Request
from torchparity.backends.workaround import Change, Workaround
from torchparity.calls.quantity import Kind
from torchparity.common.errors import UsageError
from torchparity.models.case_options import CaseOptions
from torchparity.models.target import Target, Tolerance
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch

    from torchparity.models.decoding import Generation
    from torchparity.models.dynamic import BoundAxis
    from torchparity.models.loaded import LoadedModel

_ROOM = 4  # An axis without a `max` ends at this many times the largest given input, where it has to end.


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
    # For a back end that is meant to be less exact than the model. An existing file's is read from its graph.
    precision: Literal["float16", "bfloat16", "float32"] | None = None
    tolerance: ToleranceSpec | None = None
    workaround: str | None = None  # a file such as `explain` writes
    _workaround: Workaround = PrivateAttr(Workaround())  # its contents, in a worker

    supports_training: ClassVar[bool] = False
    side_effects: ClassVar[Sequence[Kind]] = ()  # those that it must have as eager does
    is_compiler: ClassVar[bool] = False  # It builds code for torch's thread count, slowly, and takes --freezing.
    compiles_when_called: ClassVar[bool] = False  # It wraps the live module, where others copy it into a graph.
    fuses: ClassVar[bool] = False  # It generates one kernel for neighbouring operators.
    may_edit_model: ClassVar[bool] = False  # It is the user's code, whose changes to the module are checked too.
    plans_memory: ClassVar[bool] = False  # It is built for a largest size of each dynamic axis.
    # It is another implementation, which may have the faults of a kernel, and claims to take whatever the model does.
    is_handwritten: ClassVar[bool] = False
    writes_onnx: ClassVar[bool] = False  # A workaround may then repair its file.
    preload: ClassVar[Sequence[str]] = ()  # modules to import, or `module:function` to call, before workers are forked
    warm_up: ClassVar[Sequence[str]] = ()  # the same, for what pays off only when several workers follow

    @property
    def adds_in_half_precision(self) -> bool:
        """Its half-precision kernels add up in that type, where eager's do so in float32."""
        return False

    @property
    def ships_a_copy(self) -> bool:
        """What it makes runs in the model's place, so a cast to half precision is a part of what is checked."""
        return not (self.compiles_when_called or self.may_edit_model)

    def least_memory(self, weights: int, *, is_half: bool) -> int:
        """The bytes that it is sure to take beside the model, for so many bytes of weights."""
        return weights if self.ships_a_copy else 0

    def prepare(self, request: Request) -> Callable[..., Any]:
        """Export or compile the model. Returns a function that is called as the model is, or a ``Prepared``."""
        raise NotImplementedError

    def prepare_generation(self, request: Request, generation: "Generation") -> Callable[..., Any]:
        """As ``prepare``, under ``--generate``. The function is a ``Decoder``."""
        return stepping.prepare(self.prepare, request, generation)

    def resolve(self) -> "BaseBackend":
        """The back end that does the work. This runs in a worker, so it may import the user's code."""
        return self

    def with_workaround(self) -> Self:
        """With the settings and the functions of its ``workaround``. This too runs in a worker."""
        if not self.workaround:
            return self
        loaded = workaround.load(self.workaround)
        keys = workaround.merged(dict(self), loaded.settings)
        try:
            changed = self.model_copy(update=dict(self.model_validate(keys)))
        except ValidationError as error:
            first = error.errors()[0]
            raise UsageError(f"{self.workaround}: {first['loc'][0]} on {self.base}: {first['msg']}") from None
        if loaded.repair and not self.writes_onnx:
            raise UsageError(f"{self.workaround} repairs an ONNX file, and {self.base} writes none")
        changed._workaround = loaded
        return changed

    def for_screening(self) -> "BaseBackend":
        """For ``fuzz``: a quicker form with the same faults. What it finds is confirmed on the back end itself."""
        return self

    def without_code(self) -> "BaseBackend | None":
        """For ``fuzz``: a form that rewrites the graph and generates no code. A pass there shows nothing."""
        return None

    def without_building(self) -> "BaseBackend | None":
        """For ``fuzz``: a form that generates code and never runs it. It shows only the errors before that."""
        return None

    def stored_precision(self, options: CaseOptions) -> str | None:
        """The half-precision type that an existing file computes in, if it has one."""
        return None

    def on_provider(self, name: str) -> "BaseBackend | None":
        """The same on this execution provider. None where ``--provider`` does not apply."""
        return None

    def validate_for(self, device_type: str) -> None:
        """Refuse what can be told without torch."""

    def preflight(self, device: "torch.device") -> None:
        """Refuse, in a worker and before any case runs, what cannot work on this machine."""

    def check_case(self, options: CaseOptions, *, is_library_model: bool) -> None:
        """Refuse, likewise, a kind of check that it cannot serve."""

    def largest_size(self, loaded: "LoadedModel", bound: "BoundAxis") -> int | None:
        """How far it can follow an axis, if that is less far than the axis goes."""
        if not self.plans_memory or bound.axis.max:
            return None
        return max(_ROOM * loaded.largest_given(bound), loaded.largest_given(bound, with_data=True))

    def sources(self) -> dict[str, str]:
        """Hashes of the user's files behind it."""
        return {}

    def find_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        """For ``explain``: the stage that brings a fault in, and the evidence for that in a sentence."""
        return FaultStage.BACKEND, "this back end is one stage"

    def find_optimization(self, stage: FaultStage, operators: Sequence[str], rerun: Rerunner) -> Optimization | None:
        """For ``explain``: the pass or rule of that stage. ``operators`` are those of the failing part."""
        return None

    def other_settings(self) -> list[Change]:
        """For ``explain``: ways to run it that may avoid a fault."""
        return []

    def scripts(self, request: Request, failed_at: Stage) -> list[Script]:
        """For ``explain``: how a reproducer may run this back end. The first script that fails is kept."""
        return [Script.through_torchparity(repr(self.base), request)]
