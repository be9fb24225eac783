"""Trying workarounds, the cheapest first, until one passes the whole check against the original model."""

import shutil
import textwrap
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torchparity.backends.base import BaseBackend
from torchparity.backends.workaround import Change
from torchparity.calls import saved
from torchparity.calls.trial import EXAMPLE
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import SharedModel
from torchparity.common.files import write_text
from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Inputs
from torchparity.results.failure import Steps
from torchparity.results.record import Stage, Status
from torchparity.runner.channel import Task
from torchparity.workflows.explain import tape
from torchparity.workflows.explain.cause import Cause, Passed, Recorder
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.record import EXAMPLE_DATA, WORKAROUND, Workaround
from torchparity.workflows.explain.tape import Step
from torchparity.workflows.explain.workarounds import cost, examples, rewrites
from torchparity.workflows.explain.workarounds.rewrites import EVERYWHERE, Rewrite

_MOST_FUNCTIONS, _MOST_MODULES, _MOST_EXAMPLES = 5, 4, 3
_COND = (
    "not checked: write this decision with torch.cond or torch.where, so that the graph has both of its sides. "
    "torch.cond needs an exporter that is built on torch.export"
)
_STATE = (
    "not checked: an export does not keep state between calls. "
    "Pass {} in as an input, and return the new value as an output"
)


class Search:
    def __init__(
        self,
        cause: Cause,
        checks: Checks,
        models: Sequence[tuple[SharedModel, CaseOptions]],
        task: Task,
        record: Recorder,
    ) -> None:
        self._cause, self._checks, self._models, self._task, self._record = cause, checks, models, task, record
        self._reference = models[0][0].reference(Steps())
        self._tried: list[str] = []
        self._last = cause.whole  # of the latest check of the whole model
        self._after = cost.Measured()
        self._partial: Rewrite | None = None  # the first that cured the part, and left the model wrong

    def run(self, before: cost.Measured) -> Passed | None:
        passed = next(filter(None, self._attempts()), None)
        if passed is None:
            self._record(advice=self._advice())
            return None
        change, out = passed.change, self._task.out
        price = cost.between(before, self._after)
        case_id = self._task.cases[0].case_id
        remark = f"With it, {case_id} passed its check against the original model. {price.in_words()}".strip()
        write_text(out / WORKAROUND, change.source([textwrap.fill(remark, 110, break_long_words=False)]))
        data = Path(passed.backend.workaround or "").with_name(EXAMPLE_DATA)
        if data.exists():
            shutil.copyfile(data, out / EXAMPLE_DATA)
        found = Workaround(summary=change.summary, usage=list(change.usage), file=str(out / WORKAROUND), cost=price)
        self._record(workaround=found.model_copy(update={"backend": change.base}))
        return passed

    def _attempts(self) -> Iterator[Passed | None]:
        cause, backend = self._cause, self._checks.backend
        own = [cause.optimization.change] if cause.optimization and cause.optimization.change else []
        # A back end from the config has keys that another would lack.
        others = [
            each for each in backend.other_settings() if not each.base or self._task.cases[0].backend == backend.base
        ]
        if cause.is_frozen or cause.is_of_the_example:
            yield from self._other_examples()
        yield from (self._setting(change) for change in own if not change.is_broad)
        if not cause.is_of_the_example:
            yield from self._rewrites()
            yield from (self._setting(change) for change in others if not change.is_broad)
            yield from self._with_further_rewrites()
        yield from (self._setting(change) for change in (*own, *others) if change.is_broad)

    def _rewrites(self) -> Iterator[Passed | None]:
        cause, backend, steps = self._cause, self._checks.backend, self._suspects()
        has_weights = any(weight.requires_grad for weight in cause.part.module.parameters())
        if cause.whole.stage == Stage.EXPORT and has_weights and not self._reference.loaded.training:
            yield self._setting(rewrites.without_gradients().change(EVERYWHERE))
        if cause.encoders:
            yield self._rewrite(rewrites.zeroing_padding(cause.encoders))
        if backend.compiles_when_called:
            yield from map(self._rewrite, rewrites.outside_the_graph([step for step in steps if not step.is_escape]))
        if cause.steps or not backend.compiles_when_called:  # Each try costs a compiler seconds.
            yield from map(self._rewrite, rewrites.of_operators(steps))
        if not backend.compiles_when_called:
            return
        inner = [name for name, _ in cause.modules[""].named_children()][:_MOST_MODULES]
        yield from (self._rewrite(rewrites.uncompiled(path)) for path in ([cause.module] if cause.module else inner))

    def _suspects(self) -> list[Step]:
        """One call of each function, the last first, and views after the rest."""
        last: dict[str, Step] = {}
        for step in reversed(self._cause.steps or self._cause.others):
            if step.function not in ("", "__get__"):
                last.setdefault(step.function, step)
        return sorted(last.values(), key=lambda step: step.is_view)[:_MOST_FUNCTIONS]

    def _other_examples(self) -> Iterator[Passed | None]:
        loaded, cause = self._reference.loaded, self._cause
        if loaded.generation or self._checks.backend.compiles_when_called:
            return
        if loaded.example.repeats():
            yield self._on_the_whole(examples.distinct(loaded.example))
        if cause.whole.input == EXAMPLE or len(cause.root.inputs) < 2:
            return
        failing: Inputs | None = cause.root.inputs[1]
        if change := examples.dynamic_axes(cause.root.inputs[1], loaded.example, loaded.dynamic_dims()):
            yield self._on_the_whole(change)
            return
        names = [cause.whole.input or ""]
        while failing and len(names) <= _MOST_EXAMPLES and names[-1] not in (EXAMPLE, *names[:-1]):
            yield self._on_the_whole(examples.like(failing, names[-1], loaded.example), failing)
            names.append(self._last.input or EXAMPLE)
            failing = saved.load(Path(self._last.saved_input), loaded)[1].inputs[0] if self._last.saved_input else None

    def _setting(self, change: Change) -> Passed | None:
        return self._on_the_whole(change) if self._cures_the_part(change, change.summary) else None

    def _rewrite(self, rewrite: Rewrite) -> Passed | None:
        """First in the blamed module alone, and then wherever the model makes the same call."""
        blamed = (self._cause.module,)
        own = rewrite.change(tuple(rewrite.modules or blamed))
        if not (rewrite.modules or self._cures_the_part(rewrite.change(EVERYWHERE), own.summary)):
            return None
        if passed := self._on_the_whole(own):
            return replace(passed, is_local=tuple(rewrite.modules or blamed) == blamed)
        if rewrite.modules:
            return None
        self._partial = self._partial or rewrite
        return None if blamed == EVERYWHERE else self._on_the_whole(rewrite.change(EVERYWHERE))

    def _with_further_rewrites(self) -> Iterator[Passed | None]:
        """The model has another fault. One check tells whether it is in a call that has a known replacement."""
        first, root = self._partial, self._cause.root
        if first is None:
            return
        try:
            steps = tape.record(root, root.inputs[0], {id(root.module): ""}).steps
        except Exception:
            traceback.print_exc()
            return
        further = list({each.statement: each for each in rewrites.decomposing(steps)}.values())
        further = [each for each in further if each.statement != first.statement]
        if not further:
            return
        with_all = self._on_the_whole(rewrites.together([first, *further]).change(EVERYWHERE))
        if len(further) > 1 and self._last.status != Status.FAIL_ACCURACY:
            for each in further[:_MOST_FUNCTIONS]:
                yield self._on_the_whole(rewrites.together([first, each]).change(EVERYWHERE))
        yield with_all

    def _cures_the_part(self, change: Change, summary: str) -> bool:
        """That costs little, and rules most changes out."""
        outcome = self._checks.of(self._cause.part, summary, change)
        if outcome.is_fault:
            self._note(summary, outcome)
        return not outcome.is_fault

    def _on_the_whole(self, change: Change, example: Inputs | None = None) -> Passed | None:
        backend = self._checks.changed(change)
        if example:
            examples.store(example, Path(backend.workaround or "").parent)
        for number, (model, options) in enumerate(self._models):
            key = f"the model, to {change.summary}" + ", with the search" * number
            self._last = self._checks.journal.ask(key, lambda: self._check(model, options, backend))  # noqa: B023
            if self._last.status != Status.PASS:
                self._note(change.summary, self._last)
                return None
        return Passed(change, backend.with_workaround(), is_local=False)

    def _check(self, model: SharedModel, options: CaseOptions, backend: BaseBackend) -> Outcome:
        checks = replace(self._checks, options=options)
        outcome = checks.run(lambda: model, backend, keep=self._task.scratch / "inputs")
        if outcome.status == Status.PASS and outcome.prepared:
            self._after = cost.of(model.reference(Steps()), outcome.prepared, checks.folder)
        return outcome

    def _note(self, summary: str, outcome: Outcome) -> None:
        detail = (outcome.cause and outcome.cause.finding) or outcome.detail
        self._tried.append(f"{summary}: {outcome.status}, {textwrap.shorten(detail, 140, placeholder='...')}")
        self._record(tried=list(self._tried))

    def _advice(self) -> str:
        cause, state = self._cause, self._reference.state
        if state and not self._checks.backend.compiles_when_called:
            return _STATE.format(", ".join(state[:4]))
        stops_at_a_value = cause.whole.stage == Stage.EXPORT and any(step.is_escape for step in cause.steps)
        return _COND if (cause.is_frozen and cause.is_of_the_example) or stops_at_a_value else ""
