"""``torch.compile`` with its default compiler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchparity.backends.base import BaseBackend
from torchparity.backends.diagnosis import FaultStage, Optimization, Rerunner
from torchparity.backends.torch import optimizations
from torchparity.backends.torch.compiled import Compiled, require_compiler
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch


class Inductor(Compiled):
    fuses = True
    warm_up = ["torchparity.backends.torch.dynamo_state:warm_up_inductor"]

    def preflight(self, device: "torch.device") -> None:
        require_compiler(self.base, device.type)
        super().preflight(device)

    def for_screening(self) -> BaseBackend:
        from torchparity.backends.torch.screening import Screening

        return Screening(**dict(self))

    def without_code(self) -> BaseBackend:
        from torchparity.backends.torch.screening import GraphPasses

        return GraphPasses(**dict(self))

    def without_building(self) -> BaseBackend:
        from torchparity.backends.torch.screening import Unbuilt

        return Unbuilt(**dict(self))

    def find_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        stage, evidence = super().find_stage(failed_at, rerun)
        return FaultStage.INDUCTOR if stage == FaultStage.BACKEND else stage, evidence

    def find_optimization(self, stage: FaultStage, operators: Sequence[str], rerun: Rerunner) -> Optimization | None:
        usage = "compiled = torch.compile(model, options={})".format
        own = optimizations.of_inductor(operators, usage, rerun) if stage == FaultStage.INDUCTOR else None
        return own or super().find_optimization(stage, operators, rerun)
