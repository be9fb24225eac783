"""For a model that packs many samples into one graph: finding the sample that fails."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from torchparity.experiments.check.pipeline import Outcome
from torchparity.models.built import Built, Samples
from torchparity.results.record import Status


def attribute(whole: Outcome, samples: Samples, check: Callable[[Built], Outcome]) -> Outcome:
    """The outcome of all samples together, with the first failing sample named in its detail."""
    names = samples.names

    def run(indices: Sequence[int]) -> Outcome:
        return _named(check(samples.pack(indices)), [names[index] for index in indices])

    everything = range(len(names))
    if whole.status != Status.FAIL_TO_RUN:
        return _named(whole, names)
    if unsupported := _if_unsupported(whole):
        return unsupported
    # Exporters often reject only a 0-d or empty tensor. That must not hide a wrong answer to the rest.
    ordinary = [index for index in everything if not samples.is_degenerate(index)]
    if not 0 < len(ordinary) < len(names):
        return _first_error(run, everything, names, whole)
    first = run(ordinary)
    if first.status == Status.PASS:
        found = _first_error(run, everything[len(ordinary) :], names, whole)
        return replace(found, detail=f"only on 0-d or empty tensors; {found.detail}")
    if first.status == Status.FAIL_TO_RUN:
        return _if_unsupported(first) or _first_error(run, ordinary, names, first)
    return first


def _named(outcome: Outcome, names: Sequence[str]) -> Outcome:
    """The first index in the path of a wrong output or argument is that of its sample."""
    if outcome.wrong and (index := re.search(r"\[(\d+)\]", outcome.wrong.path)):
        own = outcome.wrong._replace(path=outcome.wrong.path.replace(index[0], "", 1))
        detail = outcome.detail.replace(str(outcome.wrong), str(own), 1)
        return replace(outcome, detail=f"{names[int(index[1])]}: {detail}")
    return outcome


def _first_error(
    run: Callable[[Sequence[int]], Outcome], suspects: Sequence[int], names: Sequence[str], whole: Outcome
) -> Outcome:
    """Halve the samples until one is left that does not run."""
    outcome = whole
    while len(suspects) > 1:
        half = len(suspects) // 2
        outcome = run(suspects[:half])
        suspects = suspects[:half] if outcome.status == Status.FAIL_TO_RUN else suspects[half:]
    if outcome.status != Status.FAIL_TO_RUN:
        outcome = run(suspects)
    if outcome.status != Status.FAIL_TO_RUN:
        return replace(whole, detail=f"only with the samples together: {whole.detail}")
    return replace(outcome, detail=f"{names[suspects[0]]}: {outcome.detail}")


def _if_unsupported(outcome: Outcome) -> Outcome | None:
    if outcome.cause and outcome.cause.lacking:
        return replace(outcome, detail=f"unsupported: {outcome.cause.lacking}")
    return None
