"""Confirming a finding from its own file, and writing its reproducer and the draft of a bug report."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from torchparity.backends.base import BaseBackend
from torchparity.backends.diagnosis import Rerun
from torchparity.backends.protocol import Backend
from torchparity.backends.workaround import Change
from torchparity.calls.quantity import Kind
from torchparity.check import pipeline
from torchparity.check.outcome import Outcome
from torchparity.common.files import near, write_text
from torchparity.report.formats.markdown import escape
from torchparity.results import store
from torchparity.results.failure import CaseFailed
from torchparity.results.payloads import FuzzData, FuzzFinding
from torchparity.results.record import Case, Cause, Result, Stage, Status
from torchparity.runner import machine
from torchparity.runner.channel import Channel, Task
from torchparity.workflows.explain.record import Explanation
from torchparity.workflows.explain.scripts import program as parts
from torchparity.workflows.explain.scripts import reproducer
from torchparity.workflows.explain.scripts.reproducer import Draft
from torchparity.workflows.fuzz import explaining, plan
from torchparity.workflows.fuzz.checker import Checker, as_target
from torchparity.workflows.fuzz.programs import source
from torchparity.workflows.fuzz.programs.program import Program

_VERBS = {"wrong": "gives a wrong result", "crash": "crashes", "hang": "hangs", "error": "raises an error"}
_NEEDS = {
    "nonfinite": "NaN or infinities",
    "strided": "an input that is not contiguous",
    "shared": "arguments that share memory",
    "number": "a Python number that changes",
    "dynamic": "dynamic shapes",
    "partial_loss": "a loss on only some outputs",
}
_PACKAGES = ("torch", "onnx", "onnxscript", "onnxruntime")


def confirm(case: Case, checker: Checker, settings: plan.Settings, task: Task) -> Result:
    seed, out = settings.seed, task.out
    finding = _stored(case, out)
    program = TypeAdapter(Program).validate_python(finding.program)
    files = plan.finding_files(case.model)
    name = files["target"]
    symptom = next((mark for mark in finding.marks if mark in _VERBS), "wrong")
    title = _title(case, program, symptom)
    origin = "a variation of " * bool(finding.variation) + f"program {finding.number}"
    how = " Check it with --training." * program.has_gradients
    write_text(out / name, source.target(program, f"{title}.\n\nShrunk from {origin} of seed {seed}.{how}\n"))
    checked = checker.check(program, file=out / name)
    lines = [*program.lines(), f"return {', '.join(program.outputs)}"]
    data = FuzzData(files={"target": name}, lines=lines, count=int(case.variant["count"]))
    if checked.symptom != symptom:
        detail = f"{title} during the search, but not from {near(out / name)} in a new process: {checked.status}"
        return case.result(Status.INCONCLUSIVE, Stage.COMPARE, detail, data=data)
    found = explaining.explain(case, task, out / name) if settings.explains else Explanation(case_id=case.case_id)
    stage, evidence = (found.stage.value, found.stage_evidence) if found.stage else _stage(checker, program, checked)
    files |= explaining.keep_workaround(found, case.model, out)
    script, does_fail = _reproducer(checker, program, checked, title, out / files["reproducer"])
    weights = [each for each in program.inputs if each.is_weight]
    literals = ["..." if len(each.data(0).values) > 8 else source.literal(each, 0) for each in weights]
    text = reproducer.render(
        Path(__file__).with_name("bug_report.md.jinja"),
        title=escape(title),
        model=source.model(program, literals),
        arguments={each.name: f"{each.dtype} {list(each.data(0).shape)}" for each in program.arguments},
        detail=escape(checked.detail),
        stage=stage.replace("_", " "),
        evidence=escape(evidence),
        optimization=escape(found.optimization or ""),
        workaround=found.workaround and escape(found.workaround.summary),
        usage=found.workaround and "\n".join(found.workaround.usage),
        script=script,
        does_fail=does_fail,
        versions=escape(_versions(checker)),
    )
    write_text(out / files["report"], text)
    remedy = {
        "optimization": found.optimization or "",
        "workaround": found.workaround.summary if found.workaround else "",
    }
    data = data.model_copy(update={"files": files, "fault_stage": stage, "is_reproduced": does_fail, **remedy})
    # Another seed shrinks the same cause to other sizes, outputs and messages, which must not make a known finding new.
    cause = checked.cause and Cause(kind=checked.cause.kind)
    return case.result(checked.status, checked.stage, checked.detail, cause=cause, accuracy=checked.accuracy, data=data)


def _stored(case: Case, out: Path) -> FuzzFinding:
    findings = (finding for result in store.load(out).results for finding in FuzzData.of(result).findings)
    origin = case.variant["program"], case.variant.get("variation", 0)
    return next(finding for finding in findings if (finding.number, finding.variation) == origin)


def _title(case: Case, program: Program, symptom: str) -> str:
    verb = "gives a wrong gradient" if symptom == "wrong" and program.has_gradients else _VERBS[symptom]
    needs = [_NEEDS.get(trait, trait) for trait in program.traits if trait != "gradient"]
    backend = f"{case.backend} on {case.variant['provider']}" if "provider" in case.variant else case.backend
    return f"{backend} {verb} for {', then '.join(program.operators)}{' with ' * bool(needs)}{' and '.join(needs)}"


def _versions(checker: Checker) -> str:
    found = machine.environment(checker.threads)
    packages = ", ".join(
        f"{name} {found.packages[name]}" for name in (*_PACKAGES, checker.backend.base) if name in found.packages
    )
    return f"{packages} on {found.machine['platform']}, {found.machine['cpu']}, device {checker.device}"


def _stage(checker: Checker, program: Program, failure: Outcome) -> tuple[str, str]:
    def rerun(label: str, backend: Backend | Change) -> Rerun:
        assert isinstance(backend, BaseBackend)
        with closing(replace(checker, backend=backend)) as other:
            checked = other.check(program)
        return Rerun(checked.is_like(failure), checked.is_right, checked.status, checked.stage, checked.detail)

    stage, evidence = checker.backend.find_stage(failure.stage, rerun)
    return stage.value, evidence


def _script(channel: Channel, program: Program, failure: Outcome, header: list[str]) -> str:
    """In the checker's child, since a back end may export the model to write its part of the script."""
    checker: Checker = channel.inherited
    options, backend, workspace = checker.options(program.has_gradients), checker.backend, checker.workspace(channel)
    target = as_target(program, checker.folder)
    reference = pipeline.SharedModel(lambda: pipeline.load(target, backend, options)).reference(workspace.steps)
    request = pipeline.request_for(reference, options, workspace)
    script = backend.scripts(request, Stage.EXPORT if failure.symptom != "wrong" else failure.stage)[0]
    script = replace(script, imports=[*source.imports(program).splitlines()[1:], *script.imports])
    fault = Outcome(status=failure.status, stage=failure.stage, wrong=failure.wrong)
    draft = Draft(
        parts.Program("", source.part(program), {}, []), reference, fault, backend.base, script, checker.threads
    )
    kinds = (Kind.OUTPUT, *backend.side_effects, *[Kind.GRADIENT] * program.has_gradients)
    allowed = draft.tolerances(lambda name: name.kind in kinds and name.kind != Kind.ALIAS)[: program.sample_count]
    largest = [
        {name.replace("out", "out[0]") if name == "out" else name: float(f"{x.max():.2g}") for name, x in each.items()}
        for each in allowed
    ]
    return draft.text(
        [*header, *(f"It also needs: {each}." for each in script.needs)], source.data(program, largest, checker.device)
    )


def _reproducer(checker: Checker, program: Program, failure: Outcome, title: str, path: Path) -> tuple[str, bool]:
    """The script, and whether it fails in the same way when it is run by itself."""
    header = [f"{title}.", "It exits with 0 once the fault is gone.", f"Seen with {_versions(checker)}."]
    try:
        script = checker.child.call(_script, program, failure, header)
    except CaseFailed as death:
        return f"# No reproducer could be written: {death.detail}\n", False
    write_text(path, script)
    return script, reproducer.fails(path, failure, checker.child)
