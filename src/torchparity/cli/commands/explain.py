"""``torchparity explain``."""

import shlex
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torchparity.backends.registry import FILE_FLAGS
from torchparity.cli.command import SCHEDULING, RunFlags, Without
from torchparity.common.errors import UsageError
from torchparity.common.files import digest, near
from torchparity.workflows.check.options import CheckOptions

if TYPE_CHECKING:
    from torchparity.results.record import Activity, Case, Result
    from torchparity.workflows.check.plan import Planner
    from torchparity.workflows.explain.record import Workaround

# `explain` and `bisect` are about one case, so they take each flag once.
OneCase = Annotated[
    CheckOptions,
    Without(
        {"filter", "exclude", "tier", "performance", "scenario", "repeat", "keep_exports", "workaround"}
        | set(FILE_FLAGS) - {"onnx", "pt2"}
    ),
]
OneRun = Annotated[
    RunFlags, Without({*SCHEDULING, "expected", "update_expected", "record_load_failures"} - {"threads", "timeout"})
]
FloatFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", exists=True, dir_okay=False, help="The file that --onnx was quantised from, to try exclusions."
    ),
]


def explain(options: OneCase, flags: OneRun, float_onnx: FloatFile = None) -> None:
    """Find the line and the stage of a fault, write a reproducer, and look for a workaround that passes the check.

    With --onnx it looks into that file, and for a quantised one ranks the layers by the error that each adds.
    With --candidate it names the first layer at which the two differ by more than rounding.
    It is about one case, so it takes each flag once, and --timeout limits the whole search. Exits with 0 when
    the model is correct on this back end, and with 1 when it is not.
    """
    from torchparity.cli import running
    from torchparity.cli.explanation import Printer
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
    if float_onnx:
        if not options.onnx:
            raise UsageError("--float-onnx goes with --onnx, which names the quantised file")
        settings = experiment.settings | {record.FLOAT_FILE: str(float_onnx)}
        experiment = replace(
            experiment, settings=settings, sources={**experiment.sources, str(float_onnx): digest(float_onnx)}
        )
    run_options = running.run_options(flags.writing_to("explain"))
    folder, files = run_options.out, list(record.FILES)
    folders.refuse_collisions(folder, [*folders.RUN_FILES, *files], map(Path, experiment.sources))

    printer = Printer(case, folder)

    class Progress(terminal.Progress):
        def started(self, run: store.Run, remaining: int) -> None:
            folders.claim(folder, files)
            case_id = case.case_id
            terminal.say(f"explaining {case_id}; progress is in {folder / folders.log_name(case_id)}", errors=True)

        def activity(self, current: list["Activity"]) -> None:
            if current and (folder / record.FILE).exists():
                printer.show_cause(record.Explanation.read(folder))
            context = "looking for a workaround" if printer.has_cause else "looking for the fault"
            super().activity([each._replace(stage=Stage.RUN, context=context) for each in current])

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
        if found.workaround:
            command = _command(found.workaround, planner.narrowed(case), case)
            found = found.model_copy(update={"workaround": found.workaround.model_copy(update={"command": command})})
        found.write(folder)
    printer.show(found)
    raise typer.Exit(0 if found.status == Status.PASS else 1)


def one_case(options: CheckOptions, command: str) -> tuple["Planner", "Case"]:
    """The one case of ``check`` or ``bench`` that a command's flags name."""
    from torchparity.workflows.check.plan import Planner

    counts = len(options.targets) + len(options.target), len(options.suite), len(options.model)
    if counts not in ((1, 0, 0), (0, 1, 1)):
        raise UsageError(f"{command} takes a TARGET, such as model.py:build, or else --suite with --model")
    for flag in ("backend", "onnx", "pt2", "candidate", "dtype", "device", "mode", "shapes"):
        if len(set(getattr(options, flag))) > 1:
            raise UsageError(f"{command} is about one case, so it takes one --{flag}")
    planner = Planner(replace(options, scenario=["accuracy"]))
    if not planner.cases:
        raise UsageError(f"{options.model[0]} has no case with these flags")
    if len(planner.backends) > 1:
        raise UsageError(f"name the back end with --backend: {', '.join(planner.backends)}")
    # A target's config may list several modes and dtypes. A flag that is left out then means the default.
    return planner, min(planner.cases, key=lambda case: (case.mode != "inference", case.dtype != "float32"))


def _command(workaround: "Workaround", options: CheckOptions, case: "Case") -> str:
    """The check of the original model that has passed. It has the search in the place of a saved input."""
    options = replace(options, scenario=[], input=None)
    if workaround.repaired_file:
        options = replace(options, onnx=[Path(near(Path(workaround.repaired_file)))])
    else:
        backend = workaround.backend or case.backend
        options = replace(options, backend=[backend], workaround=near(Path(workaround.file)))
    return shlex.join(["torchparity", "check", *options.flags()])
