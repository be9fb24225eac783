"""The worker's side of ``pytest_parity``: it calls one test, with ``parity`` as its way to the verdict."""

import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torchparity.backends import registry
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.common.errors import describe
from torchparity.models import conditioning, loading, names
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites import operator_samples
from torchparity.models.target import Target
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Stage, Status
from torchparity.runner.channel import Channel, Task
from torchparity.workflows.check import worker
from torchparity.workflows.check.settings import Settings


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclass
class Parity:
    task: Task
    channel: Channel
    outcomes: list[Outcome] = field(default_factory=list)
    delivered: bool = False
    folder: Path = Path()  # of the last export

    def __call__(self, model: Any, *args: Any, backend: str = registry.DEFAULT_COMPILER, **options: Any) -> Outcome:
        """Check a module, a function or a ``Target``, and end the test unless it passes.

        ``options`` are the fields of ``CaseOptions`` and those of the back end.
        """
        target = (
            model
            if isinstance(model, Target)
            else Target(model if isinstance(model, torch.nn.Module) else Function(model), args)
        )
        _condition(target.module)
        case_options = CaseOptions(**{key: options.pop(key) for key in vars(CaseOptions()) if key in options})
        options |= {"checker": True} if "checker" in registry.class_of(backend).model_fields else {}
        self.folder = Path(tempfile.mkdtemp(dir=self.task.scratch))
        workspace = Workspace(self.folder, steps=Steps(self.channel.stage))
        outcome = run_check(target, registry.create(backend, **options), case_options, workspace)
        self.outcomes.append(outcome)
        if outcome.status != Status.PASS:
            raise CaseFailed(outcome.status, outcome.stage, outcome.detail, outcome.cause)
        return outcome

    def bench(self) -> None:
        """Run the test's case exactly as ``torchparity bench`` does."""
        backend = self.task.cases[0].backend
        settings = Settings(backends={backend: registry.create(backend)})
        worker.run(self.task.model_copy(update={"settings": settings.model_dump()}), self.channel)
        self.delivered = True


def _condition(module: torch.nn.Module) -> None:
    """With a gain of 1, a bias of 0 and unit statistics, a translation that drops them would pass."""
    conditioning.randomise_constants(module, torch.Generator().manual_seed(0))
    for name, buffer in module.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.uniform_(0.5, 1.5)


def run(task: Task, channel: Channel) -> None:
    torch.set_num_threads(1)
    (case,), parity = task.cases, Parity(task, channel)
    try:
        with Steps(channel.stage).attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
            test = names.resolve(names.split(task.settings["test"]))
            loading.seed_everything(0)
            try:
                test(parity=parity, **task.settings["parameters"])
            except AssertionError as error:
                traceback.print_exc()
                line = traceback.extract_tb(error.__traceback__)[-1].line
                raise CaseFailed(Status.FAIL_ACCURACY, Stage.RUN, f"{line}: {describe(error)}") from None
    except CaseFailed as failure:
        channel.deliver(failure.result(case))
        return
    if parity.outcomes:
        channel.deliver(parity.outcomes[-1].result(case))
    elif not parity.delivered:
        channel.deliver(case.result(Status.INCONCLUSIVE, Stage.RUN, "the test never called parity"))


def warm_up_onnx() -> None:
    import timm  # noqa: F401
    import transformers.modeling_utils  # noqa: F401

    from torchparity.backends.onnx import (
        dynamo,
        runtime,  # noqa: F401
    )

    operator_samples.warm_up()
    dynamo.warm_up()


def warm_up_inductor() -> None:
    from torchparity.backends.torch import dynamo_state

    operator_samples.warm_up()
    dynamo_state.warm_up_inductor()
