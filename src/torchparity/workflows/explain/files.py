"""``explain`` where the fault is in a file: an existing one, or a float16 graph that a device would get wrong."""

import shutil
from pathlib import Path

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
from torchparity.workflows.explain import pt2_file
from torchparity.workflows.explain.cause import Recorder
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.onnx_file import exclusions, existing, half_repair
from torchparity.workflows.explain.onnx_file.repairs import Models, Repairs
from torchparity.workflows.explain.record import EXPORTED, FLOAT_FILE


def applies(backend: BaseBackend, whole: Outcome) -> bool:
    return bool(whole.culprit) or isinstance(backend, FileBackend)


def explain(task: Task, checks: Checks, models: Models, whole: Outcome, record: Recorder) -> None:
    """Record the cause, and then a workaround. A quantised file is looked into even if it passes."""
    repairs = Repairs(task, checks, models, record)
    if whole.culprit:
        _blame_rounding(repairs.model, whole.culprit, record)
        half_repair.find(repairs, whole, whole.culprit.dtype)
        if not repairs.has_workaround:
            shutil.rmtree(task.out / EXPORTED, ignore_errors=True)
    else:
        assert isinstance(checks.backend, FileBackend)
        {"onnx": _explain_onnx, "pt2": pt2_file.explain}[checks.backend.flag](repairs, whole)


def _explain_onnx(repairs: Repairs, whole: Outcome) -> None:
    if whole.stage != Stage.COMPARE:
        return
    task, checks = repairs.task, repairs.checks
    workspace = Workspace(task.scratch / "file", checks.threads)
    findings, notes = existing.investigate(
        repairs.reference, checks.backend, checks.options, workspace, whole, task.out
    )
    repairs.record(**findings)
    for note in notes:
        repairs.record(note)
    float_file = task.settings.get(FLOAT_FILE)
    if "layers" in findings:
        exclusions.find(
            repairs, whole, findings["layers"], findings["nodes_to_exclude"], float_file and Path(float_file)
        )
        return
    if float_file:
        repairs.record("--float-onnx was not used, since it serves only to quantise a file again")
    half = checks.backend.stored_precision(checks.options)
    if half and whole.is_fault:
        half_repair.find(repairs, whole, half)


def _blame_rounding(model: SharedModel, culprit: Activation, record: Recorder) -> None:
    """The check has found the node already, by turning each one's rounding on in turn."""
    loaded = model.reference(Steps()).loaded
    modules = dict((loaded.generation.model if loaded.generation else loaded.module).named_modules())
    harm = "overflows" if culprit.overflows else "loses too much"
    evidence = f"node {culprit.node} {harm} in {culprit.dtype}, with values of up to {culprit.value:.3g}"
    record(stage=FaultStage.HALF_PRECISION, stage_evidence=evidence, operator=culprit.operator)
    if culprit.module in modules:
        record(module=culprit.module, module_class=type(modules[culprit.module]).__name__)
