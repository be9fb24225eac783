"""``torchparity explain``."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from torchparity.cli import options as o
from torchparity.errors import UsageError
from torchparity.files import near

if TYPE_CHECKING:
    from torchparity.explain.record import Explanation
    from torchparity.results.record import Result
    from torchparity.runner.jobs import Experiment

# `explain` and `bisect` are about one case, so these are not repeatable here.
OneTarget = Annotated[str | None, Argument(metavar="[TARGET]", show_default=False)]
OneBackend = Annotated[
    list[str] | None, Option("--backend", metavar="NAME", help="The back end that fails, named as for check.")
]
OneDType = Annotated[list[str] | None, Option("--dtype", metavar="DTYPE", help="As for check. [default: float32]")]
OneDevice = Annotated[list[str] | None, Option("--device", metavar="DEVICE", help="A torch device. [default: cpu]")]
OneMode = Annotated[list[str] | None, Option("--mode", metavar="MODE", help="inference (eval) or training (train).")]
OneShapes = Annotated[list[str] | None, Option("--shapes", metavar="KIND", help="static, dynamic or dynamic_batch.")]
Suite = Annotated[str | None, Option("--suite", metavar="NAME", help="With --model, in place of a TARGET.")]
Model = Annotated[str | None, Option("--model", metavar="NAME", help="A model of --suite.")]

_STAGES = {
    "capture": "capture of the model",
    "translation": "translation to ONNX",
    "exporter_optimizer": "the exporter's optimizer",
    "runtime_optimizer": "ONNX Runtime's graph optimizations",
    "runtime_kernel": "a kernel of ONNX Runtime",
    "aot_autograd": "AOTAutograd",
    "backend": "the back end itself",
}


def explain(
    target: OneTarget = None,
    backend: OneBackend = None,
    suite: Suite = None,
    model: Model = None,
    dtype: OneDType = None,
    device: OneDevice = None,
    training: o.Training = False,
    mode: OneMode = None,
    dynamic_batch: o.DynamicBatch = False,
    shapes: OneShapes = None,
    batch_size: o.BatchSize = None,
    seq_len: o.SeqLen = None,
    freezing: o.Freezing = False,
    channels_last: o.ChannelsLast = False,
    reduced: o.Reduced = False,
    pretrained: o.Pretrained = False,
    seed: o.Seed = 0,
    precision: o.Precision = None,
    tolerance: o.Tolerance = None,
    tolerance_reason: o.ToleranceReason = None,
    out: o.Out = None,
    threads: Annotated[int | None, Option(min=1, max=1024, metavar="N", help="Threads. [default: cores]")] = None,
    timeout: Annotated[
        float, Option(min=0.001, metavar="SECONDS", help="Limit for the whole search.")
    ] = o.DEFAULT_TIMEOUT,
) -> None:
    """Find the stage, submodule, operator and line of a fault, and write a reproducer.

    Exits with 0 when the model is correct on this back end, and with 1 when it is not.
    """
    given = locals()
    from torchparity.cli import running
    from torchparity.explain import record
    from torchparity.report import terminal
    from torchparity.results import store
    from torchparity.results.record import Status
    from torchparity.runner import execute

    check = one_case(given, "explain")
    worker = "torchparity.explain.worker"
    experiment = replace(check, name="explain", worker=f"{worker}:run", preload=[*check.preload, worker])
    options = running.run_options(out or Path("reports/explain"), 1, threads, timeout, False, None)
    folder = options.out

    class Progress(terminal.Progress):
        def started(self, run: store.Run, remaining: int) -> None:
            store.claim(folder, [folder / name for name in (record.FILE, record.SCRIPT, record.DATA, record.GRAPH)])
            case_id = experiment.cases[0].case_id
            terminal.say(f"explaining {case_id}; progress is in {folder / store.log_name(case_id)}", errors=True)

        def result(self, result: "Result") -> None:
            """The findings say more."""

    with store.locked(folder), closing(Progress()) as progress:
        result = execute.execute(experiment, options, progress).results[0]
        found = record.Explanation(case_id=result.case_id)
        found = record.Explanation.read(folder) if (folder / record.FILE).exists() else found
        if found.status is None:
            found = found.model_copy(update={"status": result.status, "detail": result.detail})
        elif found.status != result.status:
            cut = f"the search was cut short ({result.status}); these are its findings so far"
            found = found.model_copy(update={"notes": [*found.notes, cut]})
        found.write(folder)
    show(found, folder / record.FILE)
    raise typer.Exit(0 if found.status == Status.PASS else 1)


def one_case(given: dict[str, Any], command: str) -> "Experiment":
    """The experiment of ``check`` or ``bench`` for the one case that a command's flags name."""
    from torchparity.backends.spec import ONNX_FILE
    from torchparity.cli.selection import Flags, Selection
    from torchparity.experiments.parity import plan

    target, suite, model = given["target"], given["suite"], given["model"]
    if bool(target) == bool(suite or model) or bool(suite) != bool(model):
        raise UsageError(f"{command} takes a TARGET, such as model.py:build, or else --suite with --model")
    for flag in ("backend", "dtype", "device", "mode", "shapes"):
        if len(set(given[flag] or ())) > 1:
            raise UsageError(f"{command} is about one case, so it takes one --{flag}")
    selection = Selection(replace(Flags.of(given), scenario=["accuracy"]))
    if target:
        selection.add_targets([target])
    else:
        selection.add_suite_models(plan.select_models(plan.suite_models([suite]), [model], [], []))
    if not selection.cases:
        raise UsageError(f"{model} has no case with these flags")
    if len(backends := list(dict.fromkeys(case.backend for case in selection.cases))) > 1:
        raise UsageError(f"name the back end with --backend: {', '.join(backends)}")
    # A target's config may list several modes and dtypes. A flag that is left out then means the default.
    case = min(selection.cases, key=lambda case: (case.mode != "inference", case.dtype != "float32"))
    if command == "explain" and case.suite == plan.OPERATORS:
        raise UsageError("a case of the operators suite is one operator already; `bench` names its failing sample")
    if command == "explain" and selection.settings.backends[case.backend].base == ONNX_FILE:
        raise UsageError(f"{case.backend} is a finished ONNX file, and explain has to export the model's parts itself")
    selection.cases = [case]
    return selection.experiment()


def show(found: "Explanation", file: Path) -> None:
    from torchparity.report.terminal import say

    if found.status == "pass":
        say(f"pass: {found.case_id} agrees with eager, so there is nothing to explain", "green")
        return
    say(f"{found.status}: {found.detail}", "bold red")
    if found.complete and found.module is None:
        say("The back end was not found at fault, so there is nothing to locate.")
    stage = _STAGES.get(found.stage or "", found.stage)
    direction = f", {found.direction}" if "/training/" in found.case_id else ""
    in_onnx = f" (in ONNX: {', '.join(found.onnx_operators[:8])})" if found.onnx_operators else ""
    needs = f" (needs {', '.join(found.reproducer_needs)})" if found.reproducer_needs else ""
    lines = [
        ("stage", stage and f"{stage}{direction}: {found.stage_evidence}"),
        ("module", found.module is not None and f"{found.module or 'the model itself'} ({found.module_class})"),
        ("operator", found.operator and found.operator + in_onnx),
        ("source", found.source and f"{near(Path(found.source))}: {found.source_text}"),
        ("by itself", found.part_detail != found.detail and found.part_detail),
        *(("note", note) for note in found.notes),
        ("reproducer", found.reproducer and near(Path(found.reproducer)) + needs),
        ("details", str(file)),
    ]
    for label, text in lines:
        if text:
            say(f"  {label + ':':<11} {text}")
