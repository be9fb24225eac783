"""The steps of ``explain``: check the whole model, locate its fault, and look for a workaround."""

import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchparity.backends.candidate.running import PreparedCandidate
from torchparity.calls import saved
from torchparity.calls.trial import EXAMPLE
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import SharedModel, prepare_backend, request_for
from torchparity.check.workspace import Workspace
from torchparity.hardware import devices
from torchparity.models.case_options import CaseOptions
from torchparity.results import folders
from torchparity.results.failure import Steps
from torchparity.results.record import Stage, Status
from torchparity.runner.channel import Task
from torchparity.workflows.check import worker
from torchparity.workflows.check.settings import Settings
from torchparity.workflows.explain import confirmation, files, own_answers
from torchparity.workflows.explain import steps as generation_steps
from torchparity.workflows.explain.candidate import locating as candidates
from torchparity.workflows.explain.cause import Cause, Failing, WrittenDraft
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.drafts import Drafter
from torchparity.workflows.explain.journal import Journal
from torchparity.workflows.explain.locating import Locator
from torchparity.workflows.explain.onnx_file import existing
from torchparity.workflows.explain.parts import WHOLE, Part
from torchparity.workflows.explain.record import Explanation
from torchparity.workflows.explain.workarounds import cost
from torchparity.workflows.explain.workarounds.search import Search


class Investigation:
    """Each finding goes to ``explain.json`` at once, so that a search that is cut short still says something."""

    def __init__(self, task: Task, blank: Explanation, journal: Journal) -> None:
        self._task, self._found, case = task, blank, task.cases[0]
        settings = Settings.model_validate(task.settings)
        self._backend = backend = settings.backends[case.backend].resolve()
        options = replace(settings.options(case, task.device), strict=False)
        self._checks = Checks(journal, backend, options, task.threads, task.scratch / "check")
        self._model = SharedModel(lambda: worker.load(case, backend, task))
        self._drafter = Drafter(self._checks, task.scratch, self._record)
        self._before = cost.Measured()
        self._cause: Cause | None = None
        self._scripts: list[tuple[Failing, list[WrittenDraft]]] = []

    def run(self) -> list[WrittenDraft]:
        """Returns the drafts of a reproducer, in the order in which to try them."""
        torch.set_num_threads(self._task.threads)
        devices.use(self._task.device)
        whole = self._checks.journal.ask(WHOLE, self._check_whole)
        self._record(status=whole.status, detail=whole.detail)
        if files.applies(self._backend, whole):
            files.explain(self._task, self._checks, self._models(), whole, self._record)
            if not self._found.workaround and self._is_written_for_half_precision():
                self._record(confirmed=None, advice="")
                self._locate(whole)
        elif whole.is_fault and self._backend.is_handwritten:
            self._explain_candidate(whole)
        elif whole.wrong and self._ignores_its_module():
            self._record(own_answers.NOTE)
        elif whole.is_fault:
            self._locate(whole)
        return [draft for _, drafts in self._scripts for draft in drafts]

    def _is_written_for_half_precision(self) -> bool:
        """Eager then overflows too, and the model may rely on that."""
        loaded = self._model.loaded
        return bool(loaded and self._backend.writes_onnx and not (loaded.original or loaded.stated_precision))

    def _check_whole(self) -> Outcome:
        outcome = self._checks.run(lambda: self._model, keep=self._task.out / folders.INPUTS)
        if outcome.is_fault and outcome.prepared:
            self._before = cost.of(self._model.reference(Steps()), outcome.prepared, self._checks.folder)
        return outcome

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
        alone = [calls.loss_on for calls in failing[:1] if calls.loss_on]
        return Part(WHOLE, loaded.module, inputs, loaded, loss_on=alone or loaded.loss_on)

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
        prepared.choose_variant(whole.variant)
        self._record(**candidates.Locator(reference, prepared, whole).findings())

    def _ignores_its_module(self) -> bool:
        backend, checks = self._backend, self._checks
        if not backend.may_edit_model or backend.compiles_when_called:
            return False
        if checks.options.generate:  # It is then given the graphs with a cache, and never the module itself.
            return False

        def run() -> Outcome:
            reference, workspace = self._model.reference(Steps()), Workspace(checks.folder, checks.threads)
            ignores = own_answers.ignores_its_module(reference, backend, checks.options, workspace)
            return Outcome(Status.FAIL_ACCURACY if ignores else Status.PASS, Stage.COMPARE)

        return checks.journal.ask("the back end on another module", run).status == Status.FAIL_ACCURACY

    def _locate(self, whole: Outcome) -> None:
        loaded = self._model.reference(Steps()).loaded
        root, fault = self._failing_step(whole) if loaded.generation else (self._root(whole), whole)
        model = loaded.generation.model if loaded.generation else loaded.module
        self._cause = Locator(root, fault, model, self._checks, self._drafter, self._record).cause()
        self._scripts = [(each, self._drafter.reproducers(each, self._found)) for each in self._cause.scripted]

    def find_workaround(self) -> list[WrittenDraft]:
        """After ``run``. Returns the drafts that have a test of the workaround beside their reproducer."""
        cause, self._found = self._cause, Explanation.read(self._task.out)
        if cause is None:
            return []
        search = Search(cause, self._checks, self._models(), self._task, self._record)
        passed = search.run(self._before)
        if self._found.confirmed is None:
            self._confirm(cause, is_put_right=bool(passed and passed.is_local))
        if passed is None:
            return []
        scripts = self._scripts
        if passed.backend._workaround.example and cause.part is not cause.root:  # The example is the whole model's.
            failing = self._drafter.from_source(cause.root, cause.whole)
            scripts = [(failing, self._drafter.reproducers(failing, self._found))] if failing else []
        for failing, drafts in scripts:
            for draft in drafts:
                self._drafter.add_test(draft.folder, failing, passed, self._found)
        return [draft for _, drafts in scripts for draft in drafts]

    def _models(self) -> list[tuple[SharedModel, CaseOptions]]:
        """What a workaround must pass on. A saved input takes the place of the search, which must run as well."""
        task, case = self._task, self._task.cases[0]
        settings = Settings.model_validate(task.settings)
        models = [(self._model, settings.options(case, task.device))]
        if settings.saved_input:
            searching = task.model_copy(update={"settings": task.settings | {"saved_input": None}})
            options = replace(models[0][1], saved_input=None)
            models.append((SharedModel(lambda: worker.load(case, self._backend, searching)), options))
        return models

    def _confirm(self, cause: Cause, *, is_put_right: bool) -> None:
        if is_put_right:
            self._record(confirmed=True)
            return
        try:
            outcome = confirmation.without(cause.root, cause.modules[cause.module], cause.steps, self._checks)
        except Exception:
            traceback.print_exc()
            return
        if outcome and outcome.is_right:
            self._record(confirmed=True)
        elif outcome and (outcome.wrong or outcome.is_like(cause.whole)):
            given = "with eager's results in the place of that part's, the rest still fails"
            then = "" if self._found.workaround else ". Mend it, and run explain again"
            self._record(f"this is not the whole cause: {given}{then}", confirmed=False)
