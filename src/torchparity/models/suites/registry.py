"""The table of suites, and what a suite says about itself. Nothing here imports torch."""

import functools
import itertools
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torchparity.common.axes import DTYPES, choose

if TYPE_CHECKING:
    from torchparity.models.built import Built
    from torchparity.models.case_options import CaseOptions

SUITES = {
    "huggingface": "catalogue_suite:CatalogueSuite",
    "timm_models": "catalogue_suite:CatalogueSuite",
    "torchbench": "catalogue_suite:CatalogueSuite",
    "generation": "catalogue_suite:GenerationSuite",
    "operators": "operator_suite:OperatorSuite",
}
QUICK_MODELS = (("huggingface", "ElectraForQuestionAnswering"), ("timm_models", "lcnet_050"))


@dataclass(frozen=True)
class Cost:
    """What shards are balanced by and workers are scheduled by. It must be the same on every machine."""

    seconds: float = 10.0  # on both ONNX exporters
    parameters: int = 0
    base_bytes: int = 3 * 2**29  # of a worker, apart from the weights


@dataclass(frozen=True)
class Suite(ABC):
    """Only ``load`` and ``count_parameters`` run in a worker, so only they may import torch."""

    name: str

    item: ClassVar[str] = "model"  # Reports give each other kind of item a section of its own.
    tiers: ClassVar[Sequence[str]] = ()  # the values that --tier takes
    takes_batch_size: ClassVar[bool] = True
    has_samples: ClassVar[bool] = False  # Each case packs several calls of one operator.
    is_small: ClassVar[bool] = False  # Its cases are so quick that they share processes.
    generates: ClassVar[bool] = False  # Its cases are always those of --generate.
    cannot_explain: ClassVar[str] = ""  # the reason, if `explain` has nothing to add

    @abstractmethod
    def models(self) -> Sequence[str]: ...

    @abstractmethod
    def load(self, model: str, options: "CaseOptions") -> "Built":
        """The model and its inputs, on the CPU. The random generators have just been seeded."""

    def modes_and_dtypes(
        self, model: str, modes: Sequence[str], dtypes: Sequence[str], tier: str | None
    ) -> Sequence[tuple[str, str]]:
        """Those in which the model gets a case, given what --mode, --dtype and --tier ask for, which may be nothing."""
        chosen = [choose("dtype", text, DTYPES) for text in dtypes or ["float32"]]
        return list(itertools.product(modes or ["inference"], chosen))

    def skip_reason(self, model: str) -> str:
        """Why a model that the suite lists cannot be built, if so."""
        return ""

    def check_options(self, options: "CaseOptions") -> None:  # noqa: B027
        """Raise ``UsageError`` for options that do not apply."""

    def cost(self, model: str, options: "CaseOptions") -> Cost:
        return Cost()

    def count_parameters(self, model: str, options: "CaseOptions") -> int:
        """Without building the model, so that one which cannot fit is never built. 0 where that is unknown."""
        return self.cost(model, options).parameters

    def preload(self, model: str) -> Sequence[str]:
        """Modules to import, or ``module:function`` to call, once before workers are forked."""
        return ()


@functools.cache
def get(name: str | None) -> Suite:
    """Without a name, the models that a TARGET can name."""
    home = SUITES[name] if name else "targets:Targets"
    suite: Suite = pkgutil.resolve_name(f"torchparity.models.suites.{home}")(name or "")
    return suite


def item_of(name: str | None) -> str:
    """What a stored result is about. Its suite may be one of another installation."""
    return get(name).item if name in SUITES else Suite.item
