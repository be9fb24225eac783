"""For a model that packs many samples into one graph: which samples fail, without one hiding another."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from torchparity.check.outcome import Outcome
from torchparity.models.built import Built, Samples
from torchparity.results.record import Status

_INDEX = re.compile(r"\[(\d+)\]")  # The first index in the path of an output or argument is that of its sample.
_BROKEN = (Status.CRASH, Status.FAIL_TO_RUN)


def attribute(whole: Outcome, samples: Samples, check: Callable[[Built], Outcome]) -> Outcome:
    """The outcome of all samples. Where they do not run together, each one that does run is still compared."""

    unsupported: dict[Hashable, Outcome] = {}  # What the back end lacks for one sample, it lacks for its like.

    def run(indices: Sequence[int]) -> list[tuple[Sequence[int], Outcome]]:
        kind = samples.kind(indices[0]) if len(indices) == 1 else None
        outcome = unsupported.get(kind) or check(samples.pack(indices))
        if kind and outcome.status == Status.FAIL_TO_RUN and outcome.cause and outcome.cause.lacking:
            unsupported[kind] = outcome
        if _raised(outcome) and len(indices) > 1:
            return [part for index in indices for part in run([index])]
        return [(indices, _named(outcome, samples, indices))]

    everything = range(len(samples.names))
    if not _raised(whole):
        return _named(whole, samples, everything)
    # Exporters often reject only a 0-d or empty tensor, so the other samples are first tried together.
    ordinary = [index for index in everything if not samples.is_degenerate(index)]
    is_hopeless = whole.cause is not None and whole.cause.lacking
    groups = [ordinary] if len(ordinary) < len(everything) and ordinary and not is_hopeless else []
    groups += [[index] for index in everything if not any(index in group for group in groups)]
    parts = (
        [part for group in groups for part in run(group)]
        if len(everything) > 1
        else [([0], _named(whole, samples, [0]))]
    )
    wrong = [outcome for _, outcome in parts if outcome.status == Status.FAIL_ACCURACY]
    broken = {indices[0]: outcome for indices, outcome in parts if outcome.status in _BROKEN}
    if not wrong and not broken:
        return replace(whole, detail=f"only with the samples together: {whole.detail}")
    first = [*wrong, *sorted(broken.values(), key=lambda outcome: _BROKEN.index(outcome.status))][0]
    assert first.cause
    # A sample such as an empty tensor proves nothing on its own, which is no failure of the whole.
    causes = [outcome.cause for _, outcome in parts if outcome.cause and outcome.status != Status.INCONCLUSIVE]
    differences = {name: kind for cause in causes for name, kind in cause.differences.items()}
    errors = sorted(
        {error for cause in causes for error in cause.errors} - set(first.cause.errors[:1] if not wrong else [])
    )
    cause = first.cause.model_copy(update={"differences": differences, "other_errors": errors})
    count = f"{len(broken)} of {len(everything)} samples do not run"
    if wrong:
        detail = first.detail + (f" ({count})" if broken else "")
    elif len(broken) == len(everything):
        detail = f"unsupported: {cause.lacking}" if cause.lacking else first.detail
    elif all(map(samples.is_degenerate, broken)):
        detail = f"only on 0-d or empty tensors; {first.detail}"
    else:
        detail = f"{count}, and the rest are right; {first.detail}"
    return replace(first, detail=detail, cause=cause, prepared=None)


def _raised(outcome: Outcome) -> bool:
    return outcome.status in _BROKEN or bool(outcome.cause and outcome.cause.other_errors)


def _named(outcome: Outcome, samples: Samples, indices: Sequence[int]) -> Outcome:
    """With the failing sample's name in its detail, and the samples' own numbers in its signature."""
    if outcome.status in _BROKEN and len(indices) == 1:
        return replace(outcome, detail=f"{samples.names[indices[0]]}: {outcome.detail}")
    if not (outcome.wrong and outcome.cause and (index := _INDEX.search(outcome.wrong.path))):
        return outcome
    own = outcome.wrong._replace(path=outcome.wrong.path.replace(index[0], "", 1))
    detail = f"{samples.names[indices[int(index[1])]]}: {outcome.detail.replace(str(outcome.wrong), str(own), 1)}"
    differences: dict[str, str] = {}
    for name, kind in outcome.cause.differences.items():
        found = _INDEX.search(name)
        differences.setdefault(f"sample {samples.numbers[indices[int(found[1])]]}" if found else name, kind)
    return replace(outcome, detail=detail, cause=outcome.cause.model_copy(update={"differences": differences}))
