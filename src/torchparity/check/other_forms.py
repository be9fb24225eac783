"""The further form in which users run what a back end has made, such as true half precision on a device."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from torchparity.backends.protocol import OtherForm, Prepared
from torchparity.calls.emulation import Mode
from torchparity.check.backend_calls import BackendCalls
from torchparity.check.checklist import Checklist
from torchparity.check.judging import Judging
from torchparity.check.lowering import Original, lowered
from torchparity.check.search import Search
from torchparity.comparisons import sensitivity
from torchparity.comparisons.conclusion import BACK_END, INNER_SUMS, Conclusion, Finding, requirement_item
from torchparity.comparisons.reference import eager
from torchparity.models.loaded import CASTS
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Accuracy, Stage, Status

_ON_A_DEVICE = "Check the graph on a device that computes in half precision, with --provider."
_AGAINST_FLOAT32 = "against the model in float32"


def judge(first: Judging, checklist: Checklist) -> Accuracy | None:
    """Add what goes wrong in the other form to the checklist of the first. Returns what to record of both."""
    original: Original | None = first.search.reference.loaded.original
    form, failures = _form_of(first.calls.prepared, original), checklist.having(Finding.DIFFERS)
    # Eager in half precision is a poor witness of an overflow, so the float32 model is heard in any case.
    settled = [*first.calls.errors, *([] if original else failures)]
    if form is None or any(not each.trial or each.trial.proposal.is_users_own for each in settled):
        return None
    of_first = first.accuracy(checklist)
    # Where that eager overflows, the first form may have shown nothing. The float32 model then gets the whole search.
    is_blind = bool(original) and any(each.item == sensitivity.ITEM for each in checklist.having(Finding.NOT_CHECKED))
    try:
        with ExitStack() as stack:
            judging = _judging(form, first, original, stack, level="" if is_blind else "off")
            own = judging.run(strict=False)
            if is_blind:
                _take_coverage(checklist, own, {sensitivity.ITEM, *first.search.reference.output_paths})
                of_first = judging.accuracy(checklist)
            # The first form has settled whether the outputs, the axes and the branches were covered.
            undecided = [each for each in own.having(Finding.NOT_CHECKED) if each.item.startswith(requirement_item(""))]
            found = [*own.having(Finding.DIFFERS), *own.having(Finding.RAISED), *undecided]
            _add(checklist, [_named(form, each) for each in found])
            checklist.add(each for each in own.having(Finding.LEFT_OUT) if each.item == INNER_SUMS)
            return _combined(of_first, judging.accuracy(checklist), form, has_failed=bool(found))
    except CaseFailed as failure:
        if failure.status not in (Status.FAIL_TO_RUN, Status.EAGER_FAIL_TO_RUN, Status.EAGER_TWO_RUNS_DIFFER):
            raise
        checklist.add([_named(form, Conclusion.of(failure))])
        return of_first


def judge_variants(first: Judging, checklist: Checklist, accuracy: Accuracy) -> tuple[Accuracy, int]:
    """Each gets the whole search, until one fails. Returns what to record, and the number of the last one."""
    calls, last = first.calls, 0

    def prepare(number: int, *, anew: bool) -> Prepared:
        prepared = calls.prepare_again() if anew else calls.prepared
        prepared.choose_variant(number)
        return prepared

    for number, name in enumerate(calls.prepared.variants(), 1):
        if checklist.having(Finding.DIFFERS) or checklist.having(Finding.RAISED):
            break
        last = number
        form = OtherForm(name, functools.partial(prepare, number, anew=bool(calls.reference.state)))
        try:
            judging = _judging(form, first, None, ExitStack(), level="")
            own = judging.run(strict=False)
        except CaseFailed as failure:
            checklist.add([_named(form, Conclusion.of(failure))])
            break
        found = [_named(form, each) for each in (*own.having(Finding.DIFFERS), *own.having(Finding.RAISED))]
        checklist.add(found)
        accuracy = _combined(accuracy, judging.accuracy(checklist), form, has_failed=bool(found))
    calls.prepared.choose_variant(0)
    return accuracy, last


def _form_of(prepared: Prepared, original: Original | None) -> OtherForm | None:
    emulation = prepared.emulation
    if original and prepared.other_form:
        return replace(prepared.other_form, name=f"{prepared.other_form.name}, {_AGAINST_FLOAT32}")
    if not emulation.is_hidden:
        return OtherForm(_AGAINST_FLOAT32, lambda: prepared, is_ours=True) if original else prepared.other_form

    @contextmanager
    def settings() -> Iterator[None]:
        with prepared.settings(), emulation.running(Mode.ROUNDED):
            yield

    name = f"with every value rounded to {' or '.join(sorted(emulation.types))}"
    name += f", {_AGAINST_FLOAT32}" if original else ""
    return OtherForm(name, lambda: replace(prepared, settings=settings, is_emulated=True), is_ours=True)


def _judging(form: OtherForm, first: Judging, original: Original | None, stack: ExitStack, level: str) -> Judging:
    """With the search off, only the user's own inputs count."""
    search, calls, steps = first.search, first.calls, first.calls.workspace.steps
    if original or form.precision:
        with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
            loaded = stack.enter_context(original.loaded()) if original else search.reference.loaded
        if form.precision and loaded.stated_precision not in (CASTS[form.precision], CASTS["bfloat16"]):  # the coarsest
            loaded = lowered(loaded, CASTS[form.precision])
        search = Search(eager.build(loaded, steps), steps)
    with steps.attempt(Stage.SESSION, Status.FAIL_TO_RUN):
        prepared = replace(form.prepare(), lacks=calls.prepared.lacks)
    if original:
        prepared = original.serving(prepared, search.reference.example_output)
    own_calls = BackendCalls(search.reference, calls.backend, prepared, form.prepare, calls.workspace)
    if prepared.reload:
        prepared.reload()
    return Judging(search, own_calls, () if original else first.effects, level=level)


def _take_coverage(checklist: Checklist, other: Checklist, items: set[str]) -> None:
    """What the other checklist has not covered of these items takes the place of what this one has not."""

    def gaps(of: Checklist) -> list[Conclusion]:
        return [each for each in (*of.having(Finding.NOT_CHECKED), *of.having(Finding.LEFT_OUT)) if each.item in items]

    own = gaps(checklist)
    checklist.conclusions[:] = [each for each in checklist.conclusions if not any(each is gap for gap in own)]
    checklist.add(gaps(other))


def _add(checklist: Checklist, found: list[Conclusion]) -> None:
    """They come first if they name a node, or if the first form has failed only on a generated input."""
    failures = checklist.having(Finding.DIFFERS)
    is_settled = any(not each.trial or each.trial.proposal.is_users_own for each in failures)
    place = len(checklist.conclusions) if is_settled and not any(each.culprit for each in found) else 0
    checklist.conclusions[place:place] = found


def _named(form: OtherForm, conclusion: Conclusion) -> Conclusion:
    if conclusion.failure and (form.is_ours or conclusion.failure.status != Status.FAIL_TO_RUN):
        reason = f"it could not be run {form.name}, so an overflow would go unseen: {conclusion.reason}"
        return Conclusion(BACK_END, Finding.NOT_CHECKED, reason, _ON_A_DEVICE)
    if conclusion.failure:
        conclusion.failure.detail = f"{form.name}, {conclusion.failure.detail}"
    if conclusion.culprit:
        return conclusion
    return replace(conclusion, reason=f"{form.name}, {conclusion.reason}", advice=form.advice or conclusion.advice)


def _combined(first: Accuracy, other: Accuracy, form: OtherForm, *, has_failed: bool) -> Accuracy:
    """The first form has had the whole search. The metrics are those of the form that users really get."""
    taken = ["quality", "headroom", "unchecked"]
    if has_failed:
        taken += ["failed_input", "failed_output", "worst_error", "step_errors"]
    fields = {name: getattr(other, name) for name in taken}
    if not (has_failed or form.precision):
        fields["worst_error"] = max(filter(None, (first.worst_error, other.worst_error)), default=first.worst_error)
    notes = [*first.notes, *other.notes, *([] if has_failed else [f"it is also right {form.name}"])]
    return first.model_copy(update=fields | {"notes": list(dict.fromkeys(notes))})
