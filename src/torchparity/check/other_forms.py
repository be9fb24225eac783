"""The further form in which users run what a back end has made, such as true half precision on a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torchparity.backends.protocol import OtherForm, Prepared
from torchparity.calls.emulation import Mode
from torchparity.check.backend_calls import BackendCalls
from torchparity.check.checklist import Checklist
from torchparity.check.judging import Judging
from torchparity.check.lowering import lowered
from torchparity.check.search import Search
from torchparity.comparisons.conclusion import BACK_END, Conclusion, Finding, requirement_item
from torchparity.comparisons.reference import eager
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Accuracy, Stage, Status

_ON_A_DEVICE = "Check the graph on a device that computes in half precision, with --provider."


def _form_of(prepared: Prepared) -> OtherForm | None:
    emulation = prepared.emulation
    if not emulation.is_hidden:
        return prepared.other_form

    @contextmanager
    def settings() -> Iterator[None]:
        with prepared.settings(), emulation.running(Mode.ROUNDED):
            yield

    name = f"with every value rounded to {' or '.join(sorted(emulation.types))}"
    return OtherForm(name, lambda: replace(prepared, settings=settings, is_emulated=True))


def judge(first: Judging, checklist: Checklist) -> Accuracy | None:
    """Add what goes wrong in the other form to the checklist of the first. Returns what to record of both."""
    search, calls, steps = first.search, first.calls, first.calls.workspace.steps
    form, failures = _form_of(calls.prepared), [*checklist.having(Finding.DIFFERS), *calls.errors]
    if form is None or any(not each.trial or each.trial.proposal.is_users_own for each in failures):
        return None
    of_first, is_emulated = first.accuracy(checklist), calls.prepared.emulation.is_hidden
    try:
        if form.precision:
            search = Search(eager.build(lowered(search.reference.loaded, form.precision), steps), steps)
        with steps.attempt(Stage.SESSION, Status.FAIL_TO_RUN):
            prepared = replace(form.prepare(), lacks=calls.prepared.lacks)
        own_calls = BackendCalls(search.reference, calls.backend, prepared, form.prepare, calls.workspace)
        judging = Judging(search, own_calls, first.effects, level="off")
        own = judging.run(strict=False)
    except CaseFailed as failure:
        if failure.status != Status.FAIL_TO_RUN:
            raise
        checklist.add([_named(form, Conclusion.of(failure), is_emulated=is_emulated)])
        return of_first
    # The first form has settled whether the outputs, the axes and the branches were covered.
    undecided = [each for each in own.having(Finding.NOT_CHECKED) if each.item.startswith(requirement_item(""))]
    found = [*own.having(Finding.DIFFERS), *own.having(Finding.RAISED), *undecided]
    # These come first, since the first form can have failed only on a generated input.
    checklist.conclusions[:0] = [_named(form, each, is_emulated=is_emulated) for each in found]
    return _combined(of_first, judging.accuracy(checklist), form, has_failed=bool(found))


def _named(form: OtherForm, conclusion: Conclusion, *, is_emulated: bool) -> Conclusion:
    if conclusion.failure and is_emulated:  # That is no fault of the graph.
        reason = f"the graph could not be run {form.name}, so an overflow would go unseen: {conclusion.reason}"
        return Conclusion(BACK_END, Finding.NOT_CHECKED, reason, _ON_A_DEVICE)
    if conclusion.failure:
        conclusion.failure.detail = f"{form.name}, {conclusion.failure.detail}"
    if conclusion.culprit:
        return conclusion
    return replace(conclusion, reason=f"{form.name}, {conclusion.reason}", advice=form.advice or conclusion.advice)


def _combined(first: Accuracy, other: Accuracy, form: OtherForm, *, has_failed: bool) -> Accuracy:
    """The first form has had the whole search. The metrics are those of the form that users really get."""
    taken = ["quality", "headroom"]
    if has_failed:
        taken += ["failed_input", "failed_output", "worst_error", "step_errors"]
    fields = {name: getattr(other, name) for name in taken}
    if not (has_failed or form.precision):
        fields["worst_error"] = max(filter(None, (first.worst_error, other.worst_error)), default=first.worst_error)
    notes = [*first.notes, *other.notes, *([] if has_failed else [f"it is also right {form.name}"])]
    return first.model_copy(update=fields | {"notes": list(dict.fromkeys(notes))})
