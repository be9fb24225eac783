"""``torchparity explain``."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torchparity.backends.registry import FILE_FLAGS
from torchparity.cli.command import SCHEDULING, RunFlags, Without
from torchparity.common.errors import UsageError
from torchparity.common.files import near
from torchparity.workflows.check.options import CheckOptions

if TYPE_CHECKING:
    from torchparity.results.record import Activity, Case, Result
    from torchparity.workflows.check.plan import Planner
    from torchparity.workflows.explain.record import Explanation

# `explain` and `bisect` are about one case, so they take each flag once.
OneCase = Annotated[
    CheckOptions,
    Without(
        {"filter", "exclude", "tier", "performance", "scenario", "repeat", "keep_exports", *set(FILE_FLAGS) - {"onnx"}}
    ),
]
OneRun = Annotated[
    RunFlags, Without({*SCHEDULING, "expected", "update_expected", "record_load_failures"} - {"threads", "timeout"})
]

_SHOWN_LAYERS = 10
_STAGES = {
    "capture": "capture of the model",
    "serialization": "saving and loading the exported program",
    "translation": "translation to the back end's operators",
    "exporter_optimizer": "the exporter's optimizer",
    "runtime_optimizer": "ONNX Runtime's graph optimizations",
    "runtime_kernel": "a kernel of the runtime",
    "half_precision": "rounding to half precision",
    "aot_autograd": "AOTAutograd",
    "backend": "the back end itself",
}


def explain(options: OneCase, flags: OneRun) -> None:
    """Find the stage, submodule, operator and line of a fault, and write a reproducer.

    With --onnx it looks into that file, and for a quantised one ranks the layers by the error that each adds.
    With --candidate it names the first layer at which the two differ by more than rounding.
    It is about one case, so it takes each flag once, and --timeout limits the whole search. Exits with 0 when
    the model is correct on this back end, and with 1 when it is not.
    """
    from torchparity.cli import running
    from torchparity.report import terminal
    from torchparity.results import folders, store
    from torchparity.results.record import Stage, Status
    from torchparity.runner import execute
    from torchparity.workflows.explain import record

    planner, case = one_case(options, "explain")
    if reason := planner.cannot_explain(case):
        raise UsageError(reason)
    check, worker = planner.experiment([case]), "torchparity.workflows.explain.worker"
    experiment = replace(check, name="explain", worker=f"{worker}:run", preload=[*check.preload, worker])
    run_options = running.run_options(flags.writing_to("explain"))
    folder, files = run_options.out, list(record.FILES)
    folders.refuse_collisions(folder, [*folders.RUN_FILES, *files], map(Path, experiment.sources))

    class Progress(terminal.Progress):
        def started(self, run: store.Run, remaining: int) -> None:
            folders.claim(folder, files)
            case_id = case.case_id
            terminal.say(f"explaining {case_id}; progress is in {folder / folders.log_name(case_id)}", errors=True)

        def activity(self, current: list["Activity"]) -> None:
            super().activity([each._replace(stage=Stage.RUN, context="looking for the fault") for each in current])

        def result(self, result: "Result") -> None:
            """The findings say more."""

    with folders.locked(folder), closing(Progress()) as progress:
        result = execute.execute(experiment, run_options, progress).results[0]
        found = record.Explanation(case_id=result.case_id)
        found = record.Explanation.read(folder) if (folder / record.FILE).exists() else found
        if found.status is None:
            found = found.model_copy(update={"status": result.status, "detail": result.detail})
        elif found.status != result.status:
            cut = f"the search was cut short ({result.status}); these are its findings so far"
            found = found.noted(cut)
        found.write(folder)
    show(found, case, folder / record.FILE)
    raise typer.Exit(0 if found.status == Status.PASS else 1)


def one_case(options: CheckOptions, command: str) -> tuple["Planner", "Case"]:
    """The one case of ``check`` or ``bench`` that a command's flags name."""
    from torchparity.workflows.check.plan import Planner

    counts = len(options.targets) + len(options.target), len(options.suite), len(options.model)
    if counts not in ((1, 0, 0), (0, 1, 1)):
        raise UsageError(f"{command} takes a TARGET, such as model.py:build, or else --suite with --model")
    for flag in ("backend", "onnx", "candidate", "dtype", "device", "mode", "shapes"):
        if len(set(getattr(options, flag))) > 1:
            raise UsageError(f"{command} is about one case, so it takes one --{flag}")
    planner = Planner(replace(options, scenario=["accuracy"]))
    if not planner.cases:
        raise UsageError(f"{options.model[0]} has no case with these flags")
    if len(planner.backends) > 1:
        raise UsageError(f"name the back end with --backend: {', '.join(planner.backends)}")
    # A target's config may list several modes and dtypes. A flag that is left out then means the default.
    return planner, min(planner.cases, key=lambda case: (case.mode != "inference", case.dtype != "float32"))


def show(found: "Explanation", case: "Case", file: Path) -> None:
    from torchparity.report.terminal import say, table
    from torchparity.workflows.explain.record import EXCLUSIONS

    if found.status == "pass" and not found.layers:
        say(f"pass: {found.case_id} agrees with eager, so there is nothing to explain", "green")
        return
    style = "green" if found.status == "pass" else "bold red"
    say(f"{found.status}: {found.detail or 'it meets the requirements'}", style)
    if found.complete and found.module is None and not found.notes:
        say("The back end was not found at fault, so there is nothing to locate.")
    stage = _STAGES.get(found.stage or "", found.stage)
    direction = f", {found.direction}" if case.mode == "training" else ""
    in_onnx = f" (in ONNX: {', '.join(found.onnx_operators[:8])})" if found.onnx_operators else ""
    needs = f" (needs {', '.join(found.reproducer_needs)})" if found.reproducer_needs else ""
    lines = [
        ("step", found.step),
        ("stage", stage and f"{stage}{direction}: {found.stage_evidence}"),
        ("module", found.module is not None and f"{found.module or 'the model itself'} ({found.module_class})"),
        ("candidate", found.candidate_module),
        ("operator", found.operator and found.operator + in_onnx),
        ("source", found.source and f"{near(Path(found.source))}: {found.source_text}"),
        (
            "by itself" if found.stage or not found.direction else "there",
            found.part_detail != found.detail and found.part_detail,
        ),
        *(("note", note) for note in found.notes),
        ("reproducer", found.reproducer and near(Path(found.reproducer)) + needs),
        (
            "exclude",
            found.nodes_to_exclude
            and f"{len(found.nodes_to_exclude)} nodes to leave unquantised are in {file.with_name(EXCLUSIONS)}",
        ),
        ("details", str(file)),
    ]
    if found.layers:
        rows = [
            (
                each.module or "the model itself",
                each.module_class,
                each.bits,
                f"{each.error:.2%}",
                each.explained and f"{each.explained:.2%}",
            )
            for each in found.layers[:_SHOWN_LAYERS]
        ]
        table(["module", "class", "bits", "its own error", "rounding explains"], rows, left=2)
    for label, text in lines:
        if text:
            say(f"  {label + ':':<11} {text}")
