"""The models that a TARGET names, behind the interface of a suite."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchparity.models import names
from torchparity.models.built import Built
from torchparity.models.suites.registry import Suite

if TYPE_CHECKING:
    from torchparity.models.case_options import CaseOptions


class Targets(Suite):
    def models(self) -> Sequence[str]:
        return ()

    def load(self, model: str, options: "CaseOptions") -> Built:
        from torchparity.models import loading

        return loading.load(model, options)

    def count_parameters(self, model: str, options: "CaseOptions") -> int:
        from torchparity.models import loading

        entry, options = loading.locate(model, options)
        return 0 if entry is None else loading.count_parameters(entry, options)

    def preload(self, model: str) -> Sequence[str]:
        return names.LIBRARIES.get(names.split(model).home, ())
