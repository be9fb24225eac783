"""``explain`` where the fault is in a file: an existing one, or a float16 graph that a device would get wrong."""

from torchparity.backends.base import BaseBackend
from torchparity.backends.diagnosis import FaultStage
from torchparity.backends.existing import FileBackend
from torchparity.calls.emulation import Activation
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import SharedModel
from torchparity.check.workspace import Workspace
from torchparity.results.failure import Steps
from torchparity.results.record import Stage
from torchparity.runner.channel import Task
from torchparity.workflows.explain.cause import Recorder
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.onnx_file import existing


def applies(backend: BaseBackend, whole: Outcome) -> bool:
    return bool(whole.culprit) or isinstance(backend, FileBackend)


def explain(task: Task, checks: Checks, model: SharedModel, whole: Outcome, record: Recorder) -> None:
    """Record the cause, and then a workaround. A quantised file is looked into even if it passes."""
    if whole.culprit:
        _blame_rounding(model, whole.culprit, record)
    elif whole.stage == Stage.COMPARE:
        workspace = Workspace(task.scratch / "file", checks.threads)
        reference = model.reference(Steps())
        findings, notes = existing.investigate(reference, checks.backend, checks.options, workspace, whole, task.out)
        record(**findings)
        for note in notes:
            record(note)


def _blame_rounding(model: SharedModel, culprit: Activation, record: Recorder) -> None:
    """The check has found the node already, by turning each one's rounding on in turn."""
    loaded = model.reference(Steps()).loaded
    modules = dict((loaded.generation.model if loaded.generation else loaded.module).named_modules())
    harm = "overflows" if culprit.overflows else "loses too much"
    evidence = f"node {culprit.node} {harm} in {culprit.dtype}, with values of up to {culprit.value:.3g}"
    record(stage=FaultStage.HALF_PRECISION, stage_evidence=evidence, operator=culprit.operator)
    if culprit.module in modules:
        record(module=culprit.module, module_class=type(modules[culprit.module]).__name__)
