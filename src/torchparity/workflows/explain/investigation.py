"""The search, from a failing model to its submodule, operator, stage and drafts of a reproducer."""

import inspect
import linecache
import tempfile
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from torchparity.backends.candidate.running import PreparedCandidate
from torchparity.backends.diagnosis import as_if_tracing
from torchparity.calls import saved
from torchparity.calls.trial import EXAMPLE
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import SharedModel, prepare_backend, request_for
from torchparity.check.workspace import Workspace
from torchparity.common.errors import describe
from torchparity.hardware import devices
from torchparity.results import folders
from torchparity.results.failure import Steps
from torchparity.results.record import Stage, Status
from torchparity.runner.channel import Task
from torchparity.workflows.check import worker
from torchparity.workflows.check.settings import Settings
from torchparity.workflows.explain import files, frames, own_answers, segments, submodules, tape
from torchparity.workflows.explain import steps as generation_steps
from torchparity.workflows.explain.candidate.locating import Locator
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.journal import Journal
from torchparity.workflows.explain.onnx_file import existing
from torchparity.workflows.explain.parts import Part, common_path
from torchparity.workflows.explain.record import Explanation
from torchparity.workflows.explain.scripts import lifting
from torchparity.workflows.explain.scripts.program import Program
from torchparity.workflows.explain.scripts.reproducer import Draft
from torchparity.workflows.explain.tape import Step, Tape

WHOLE = "the model"
_MOST_NAMED = 4


@dataclass
class WrittenDraft:
    folder: Path
    fault: Outcome
    needs: list[str]
    note: str


@dataclass
class _Failing:
    program: Program
    part: Part
    fault: Outcome


class Investigation:
    """Each finding goes to ``explain.json`` at once, so that a search that is cut short still says something."""

    def __init__(self, task: Task, blank: Explanation, journal: Journal) -> None:
        self._task, self._found, case = task, blank, task.cases[0]
        settings = Settings.model_validate(task.settings)
        self._backend = backend = settings.backends[case.backend].resolve()
        options = replace(settings.options(case, task.device), strict=False)
        self._checks = Checks(journal, backend, options, task.threads, task.scratch / "check")
        self._model = SharedModel(lambda: worker.load(case, backend, task))
        self._paths: dict[int, str] = {}
        self._drafts: list[WrittenDraft] = []

    def run(self) -> list[WrittenDraft]:
        """Returns the drafts of a reproducer, in the order in which to try them."""
        torch.set_num_threads(self._task.threads)
        devices.use(self._task.device)
        keep = self._task.out / folders.INPUTS
        whole = self._checks.journal.ask(WHOLE, lambda: self._checks.run(lambda: self._model, keep=keep))
        self._record(status=whole.status, detail=whole.detail)
        if files.applies(self._backend, whole):
            files.explain(self._task, self._checks, self._model, whole, self._record)
        elif whole.is_fault and self._backend.is_handwritten:
            self._explain_candidate(whole)
        elif whole.wrong and self._ignores_its_module():
            self._record(own_answers.NOTE)
        elif whole.is_fault:
            self._explain(whole)
        return sorted(self._drafts, key=lambda draft: draft.folder)

    def _record(self, note: str = "", **findings: Any) -> None:
        self._found = self._found.model_copy(update=findings).noted(note)
        self._found.write(self._task.out)

    def _root(self, whole: Outcome) -> Part:
        """The model with the inputs that matter: the example, the one that fails, and one for each dynamic axis."""
        reference = self._model.reference(Steps())
        trials, loaded = reference.trials, reference.loaded
        failing = [trial.calls for trial in trials[1:] if trial.name == whole.input]
        if not failing and whole.saved_input and whole.input != EXAMPLE:
            failing = [saved.load(Path(whole.saved_input), loaded)[1]]
        # The calls before the wrong one give a compiler the same history.
        call = whole.wrong.call - 1 if whole.wrong else 0
        inputs = [loaded.example, *(each for calls in failing for each in calls.inputs[: call + 1])]
        resized = {axis: trial.inputs for trial in reversed(trials) for axis in trial.proposal.sizes}
        inputs += [each for each in resized.values() if not any(each is other for other in inputs)]
        if reference.state:
            self._record(f"the model keeps state between calls, in {', '.join(reference.state[:6])}")
        del self._model
        return Part(WHOLE, loaded.module, inputs, loaded, loss_on=failing[0].loss_on if failing else None)

    def _failing_step(self, whole: Outcome) -> tuple[Part, Outcome]:
        """The first call of a graph that fails by itself, given eager's cache."""
        reference = self._model.reference(Steps())
        inputs, step = existing.failing_inputs(reference, whole), whole.wrong.call if whole.wrong else 2
        parts = generation_steps.parts(reference.loaded, inputs, step)
        for part in parts:
            if (outcome := self._checks.of(part)).is_like(whole):
                self._record(f"the search goes on from {part.name}, with eager's cache", step=step)
                return part, outcome
        self._record("no single step fails when it is given eager's cache, so the error builds up", step=step)
        return parts[0], whole

    def _explain_candidate(self, whole: Outcome) -> None:
        if whole.status in (Status.CRASH, Status.TIMEOUT) or whole.stage == Stage.EXPORT:
            self._record("the candidate gave no answer, so there are no values to compare")
            return
        reference, checks = self._model.reference(Steps()), self._checks
        workspace = Workspace(self._task.scratch / "candidate", checks.threads)
        request = request_for(reference, checks.options, workspace)
        prepared = prepare_backend(self._backend, reference, request, workspace.steps)
        assert isinstance(prepared, PreparedCandidate)
        self._record(**Locator(reference, prepared, whole).findings())

    def _ignores_its_module(self) -> bool:
        backend, checks = self._backend, self._checks
        if not backend.may_edit_model or backend.compiles_when_called:
            return False

        def run() -> Outcome:
            reference, workspace = self._model.reference(Steps()), Workspace(checks.folder, checks.threads)
            ignores = own_answers.ignores_its_module(reference, backend, checks.options, workspace)
            return Outcome(Status.FAIL_ACCURACY if ignores else Status.PASS, Stage.COMPARE)

        return checks.journal.ask("the back end on another module", run).status == Status.FAIL_ACCURACY

    def _explain(self, whole: Outcome) -> None:
        generation = self._model.loaded and self._model.loaded.generation
        part, whole = self._failing_step(whole) if generation else (self._root(whole), whole)
        fault = whole
        modules = dict(generation.model.named_modules() if generation else part.module.named_modules())
        self._paths = {id(part.module): ""} | {id(module): path for path, module in modules.items()}

        def blame(path: str) -> None:
            self._record(module=path, module_class=type(modules[path]).__name__)

        blame("")
        callers = [part]
        for part, fault in submodules.descend(callers[0], whole, self._checks, self._paths):
            callers.append(part)
            blame(self._paths[id(part.module)])
            self._record(part_detail=fault.detail)
        tapes = self._tapes(part)
        smallest, steps = self._fewest_steps(part, fault, tapes)
        if smallest:
            owners = list(dict.fromkeys(step.module for step in steps))
            blame(common_path(owners))
            if len(owners) > 1:
                listed = ", ".join(owner or WHOLE for owner in owners[:_MOST_NAMED])
                more = ", and more" if len(owners) > _MOST_NAMED else ""
                self._record(f"the fault shows only in the whole: it needs {listed}{more} together", only_in_whole=True)
        else:
            steps = self._untraceable_step(part, fault, tapes)
            if not steps and tapes and any(step.module != self._found.module for step in tapes[0].steps):
                self._record(
                    "the fault shows only in the whole of this module: no part fails alone", only_in_whole=True
                )
        self._name_place(part, fault, steps, callers)
        failing, fault = (smallest.part, smallest.fault) if smallest else (part, fault)
        self._record(part_detail=fault.detail, direction="backward" if fault.backward else "forward")
        stage, evidence = self._backend.find_stage(fault.stage, self._checks.rerunner(failing, fault))
        self._record(stage=stage, stage_evidence=evidence)
        # A tape names a custom operator, but only the source defines it.
        if not smallest or "torch.ops." in smallest.program.code.replace("torch.ops.aten.", ""):
            self._draft("1", self._from_source(part, fault))
        self._draft("2", smallest)

    def _tapes(self, part: Part) -> list[Tape]:
        try:
            return [tape.record(part, inputs, self._paths) for inputs in part.inputs]
        except Exception as error:
            traceback.print_exc()
            self._record(f"the module's operators could not be recorded: {describe(error, 200)}")
            return []

    def _load(self, program: Program, part: Part) -> Part:
        return program.load(part.setting, self._task.scratch / "parts")

    def _fewest_steps(self, part: Part, fault: Outcome, tapes: list[Tape]) -> tuple[_Failing | None, list[Step]]:
        """One input is the simplest reproducer. A fault of dynamic shapes needs them all, on the same steps."""
        choices = [[each] for each in (tapes[1:2] if fault.input != EXAMPLE else []) + tapes[:1]]
        if len(tapes) > 1 and not any(tape.first_difference(tapes[0], other) for other in tapes[1:]):
            choices.append(tapes)
        for number, choice in enumerate(choices):
            cutter = segments.Segments(part, choice, f"tape {number + 1}")

            def outcome(chosen: Sequence[int], cutter: segments.Segments = cutter) -> Outcome:
                def run() -> Outcome:
                    return self._checks.run(lambda: self._load(cutter.program(chosen), part).model)

                return self._checks.journal.ask(cutter.name(chosen), run)

            def fails(chosen: Sequence[int]) -> bool:
                return outcome(chosen).is_like(fault)

            if cutter.steps and fails(range(len(cutter.steps))):
                chosen = segments.shrink(len(cutter.steps), fails, cutter.can_start_at, cutter.can_leave_out)
                program = cutter.program(chosen)
                return _Failing(program, self._load(program, part), outcome(chosen)), [cutter.steps[i] for i in chosen]
        return None, []

    def _untraceable_step(self, part: Part, fault: Outcome, tapes: list[Tape]) -> list[Step]:
        """Where the operators are right and the Python around them is not: the line that a tracer cannot follow."""
        if not tapes:
            return []
        if raising := [event for event in tapes[0].events if fault.raised_at and event.line == fault.raised_at]:
            return [next((event for event in raising if event.is_escape), raising[-1])]
        with suppress(Exception):  # A model's branch for export need not run in eager.
            with as_if_tracing(self._backend.base, compiles_when_called=self._backend.compiles_when_called):
                exporting = tape.record(part, part.inputs[0], self._paths)
            if step := tape.first_difference(tapes[0], exporting):
                self._record("the module takes another path when it is exported or compiled")
                return [step]
        if step := next(filter(None, (tape.first_difference(tapes[0], other) for other in tapes[1:])), None):
            self._record("what this line does depends on the input, and the back end kept what it did on the example")
            return [step]
        return tapes[0].steps if len(tapes[0].steps) == 1 else []

    def _name_place(self, part: Part, fault: Outcome, steps: list[Step], callers: list[Part]) -> None:
        working = [step for step in steps if not step.is_view] or steps
        operators = list(dict.fromkeys(step.operator for step in working))
        if len(operators) > _MOST_NAMED:
            operators = [operators[0], f"{len(working) - 2} more", operators[-1]]
        line = working[-1].line if working else fault.raised_at or _definition(part.module)
        if line and not frames.is_models(line[0]):
            line = self._calling_line(callers) or line
        self._record(operator=" + ".join(operators) or None)
        if line:
            self._record(source=f"{Path(line[0]).absolute()}:{line[1]}", source_text=linecache.getline(*line).strip())

    def _calling_line(self, callers: list[Part]) -> frames.Line | None:
        """For a layer of torch's own, the model's line that calls it."""
        for caller in reversed(callers[:-1]):
            for recorded in self._tapes(caller)[:1]:
                for step in recorded.steps:
                    if step.module == self._found.module and step.line and frames.is_models(step.line[0]):
                        return step.line
        return None

    def _from_source(self, part: Part, fault: Outcome) -> _Failing | None:
        try:
            program = lifting.lift(part)
            lifted = self._load(program, part)
        except Exception as error:
            traceback.print_exc()
            self._record(f"the module could not be copied into a script: {describe(error, 200)}")
            return None
        outcome = self._checks.of(lifted)
        return _Failing(program, lifted, outcome) if outcome.is_like(fault) else None

    def _draft(self, name: str, failing: _Failing | None) -> None:
        """Drafts are tried in the order of their names."""
        if failing is None:
            return
        checks, reference = self._checks, failing.part.reference
        request = request_for(reference, checks.options, Workspace(self._task.scratch / "graph", checks.threads))
        for number, script in enumerate(self._backend.scripts(request, failing.fault.stage)):
            if script.onnx_operators:
                self._record(onnx_operators=list(script.onnx_operators))
            draft = Draft(failing.program, reference, failing.fault, self._backend.base, script, checks.threads)
            folder = Path(tempfile.mkdtemp(prefix=f"draft-{number}-{name}-", dir=self._task.scratch))
            draft.write(folder, self._found)
            self._drafts.append(WrittenDraft(folder, failing.fault, draft.needs, script.note))


def _definition(module: torch.nn.Module) -> frames.Line | None:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else None
