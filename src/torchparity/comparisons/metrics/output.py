"""All that is measured of one output, and what follows from it."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from torchparity.calls.trial import Trial
from torchparity.common.errors import UsageError
from torchparity.comparisons.conclusion import Conclusion, Finding, requirement_item
from torchparity.comparisons.metrics import formulas, requirement, safeguards, series, summary
from torchparity.comparisons.metrics.errors import Errors
from torchparity.comparisons.metrics.other_inputs import OtherInputs
from torchparity.comparisons.metrics.pair import Pair
from torchparity.comparisons.metrics.requirement import Requirement
from torchparity.comparisons.metrics.spoiling import Spoiling
from torchparity.comparisons.metrics.summary import Summary
from torchparity.models.examples import Example
from torchparity.results.record import Metric


def applies(metric: str, pair: Pair) -> bool:
    return requirement.is_users(metric) or formulas.applies(metric, pair)


class Output:
    def __init__(self, path: str, like: Pair, asked: Sequence[Requirement], reported: Sequence[str]) -> None:
        """``reported`` are further metrics, which nothing is required of."""
        self.path, self.asked, self.has_rows, self.is_float = path, asked, like.has_rows, like.is_float
        self._required = dict.fromkeys(each.metric for each in asked)
        self.series = {metric: series.create(metric, like) for metric in (*self._required, *reported)}
        self.errors, self._spoiling, self._others = Errors(), Spoiling(self._required), OtherInputs()
        self.is_by_call = False

    def measure(self, pair: Pair, examples: Sequence[Example]) -> Tensor | None:
        """Returns the examples' values of the first metric, if they are known yet."""
        found = []
        for metric, own in list(self.series.items()):
            problem = _problem(metric, pair, examples)
            if problem and metric in self._required:
                raise UsageError(f"{metric} cannot be taken of {self.path}: {problem}")
            if problem:
                del self.series[metric]
            else:
                found.append(own.add(pair))
        return next(iter(found), None)

    def safeguard(self, pair: Pair, examples: Sequence[Example]) -> None:
        self.errors.add(pair, [example.where for example in examples])
        self._spoiling.add(pair)

    def add_other(self, trial: Trial, call: int, pair: Pair) -> None:
        misses = np.zeros(len(pair.eager), dtype=bool)
        for asked in self.asked:
            values = self.series[asked.metric].of(pair) if applies(asked.metric, pair) else None
            if values is not None:
                misses |= [not asked.holds(summary.shown(asked.metric, value)) for value in values.tolist()]
        self._others.add(trial, call, pair, misses)

    @cached_property
    def values(self) -> dict[str, np.ndarray]:
        """By metric, once all examples have been added."""
        return {metric: own.values() for metric, own in self.series.items()}

    def _summary(self, metric: str, quantile: float | None = None) -> Summary:
        return Summary(metric, self.values[metric], self.series[metric].step, quantile, self.is_by_call)

    def metrics(self) -> Iterator[Metric]:
        subjects = {(each.subject, each.metric, each.quantile): None for each in self.asked}
        subjects |= {(metric, metric, None): None for metric in self.series}
        for name, metric, quantile in subjects:
            if len(self.values[metric]):
                own = self._summary(metric, quantile)
                asked = (each for each in self.asked if (each.subject, each.quantile) == (name, quantile))
                met = {str(each): own.meets(each) for each in asked}
                yield Metric(name=name, output=self.path, value=own.value, interval=own.interval(), requirements=met)

    def could_fail(self, asked: Requirement) -> bool:
        return bool(self._spoiling.seen_by(asked))

    def of_requirements(self, worst: str) -> Iterator[Conclusion]:
        for asked in self.asked if self.errors.count else ():
            if len(self.values[asked.metric]):
                yield self._summary(asked.metric, asked.quantile).conclusion(asked, self.path, worst)
            else:
                reason = f"{asked.metric} needs at least twice as many examples as neighbours"
                yield Conclusion(requirement_item(str(asked)), Finding.NOT_CHECKED, reason, advice="")

    def of_safeguards(self, usual_share: float) -> Iterator[Conclusion]:
        """``usual_share`` is that by which the outputs with a requirement are off."""
        if self.errors.count:
            seen = {asked: self._spoiling.seen_by(asked) for asked in self.asked}
            if not self.asked:
                yield from safeguards.unrequired(self.path, self.errors, usual_share)
            yield from safeguards.conclusions(self.path, self.errors, seen)
        yield from self._others.conclusions(self.path, self.errors, must_be_equal=not (self.asked or self.is_float))


def _problem(metric: str, pair: Pair, examples: Sequence[Example]) -> str:
    if not applies(metric, pair):
        return f"it needs {requirement.traits(metric).needs}, and that is not so at {examples[0].where}"
    if metric == "accuracy_change" and pair.labels is not None:
        for label, example in zip(pair.labels.tolist(), examples, strict=True):
            if label not in range(pair.width):
                return f"the label {label} at {example.where} is no class of the model, which has 0 to {pair.width - 1}"
    return ""
