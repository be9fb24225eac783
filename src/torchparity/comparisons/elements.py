"""Comparing a back end's answers with the reference."""

import statistics
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from torchparity.calls import chunks
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind, Quantity
from torchparity.comparisons.choices import boundaries
from torchparity.comparisons.choices.ties import Ties
from torchparity.comparisons.reference.reference import Answer, Reference
from torchparity.comparisons.reference.tolerance import Deviation, Expected
from torchparity.results.record import Accuracy, OutputSample, Status

_SAMPLED_OUTPUTS, _SAMPLED_VALUES, _LISTED_INSENSITIVE, _MOST_CURVES = 4, 16, 32, 8


@dataclass
class Mismatch:
    answer: Answer
    wrong: dict[Quantity, Deviation]


@dataclass
class Comparison:
    """Sees one answer after another, then gives the verdict."""

    reference: Reference
    effects: Collection[Kind] = ()  # the side effects that the back end is meant to have as eager does
    lacks: frozenset[str] = frozenset()  # the paths of outputs that the back end does not claim to have
    runs: Callable[[], int] = lambda: 400  # how many eager runs may go into finding the back end's order of ties
    inputs: list[str] = field(default_factory=list)
    searched: int = 0
    sizes: dict[str, dict[int, None]] = field(default_factory=dict)
    worst: float = 0.0
    first: Mismatch | None = None
    differences: dict[Quantity, str] = field(default_factory=dict)  # on any input, for the failure's signature
    same_draws: bool = True  # Its random outputs have so far been eager's, value for value.
    notes: dict[str, None] = field(default_factory=dict)
    unchecked: dict[str, None] = field(default_factory=dict)
    step_errors: dict[str, list[float]] = field(default_factory=dict)  # for each input of several calls
    least_sensitivity: float = 0.0  # where an allowance has widened a tolerance

    def __post_init__(self) -> None:
        loaded = self.reference.loaded
        self.sizes = {bound.axis.name: {bound.size(loaded.example): None} for bound in loaded.axes}

    def count(self, resized: Mapping[str, int]) -> None:
        for axis, size in resized.items():
            self.sizes[axis][size] = None

    def add(self, answer: Answer, got: Observation) -> None:
        deviations = self._deviations(answer, got)
        is_new = any(name not in self.differences for name in _wrong(deviations))
        if is_new and not self.reference.loaded.samples:  # An operator's samples say what it must do at the edges.
            deviations = self._with_allowances(answer, got, deviations)
        self.record(answer, deviations)

    def differs(self, answer: Answer, got: Observation) -> bool:
        return bool(_wrong(self._deviations(answer, got)))

    def add_plainly(self, answer: Answer, got: Observation) -> None:
        """Without a second look at what differs."""
        self.record(answer, self._deviations(answer, got))

    def record(self, answer: Answer, deviations: dict[Quantity, Deviation]) -> None:
        self.worst = max([self.worst, *(deviation.ratio for deviation in deviations.values())])
        if (steps := max((name.call for name in deviations), default=1)) > 1 and len(self.step_errors) < _MOST_CURVES:
            errors = self.step_errors[answer.name] = [0.0] * steps
            for name, deviation in deviations.items():
                errors[name.call - 1] = max(errors[name.call - 1], float(f"{deviation.ratio:.3g}"))
        if wrong := _wrong(deviations):
            self.first = self.first or Mismatch(answer, wrong)
            self.differences = {name: deviation.kind for name, deviation in wrong.items()} | self.differences

    def _with_allowances(
        self, answer: Answer, got: Observation, deviations: dict[Quantity, Deviation]
    ) -> dict[Quantity, Deviation]:
        """A second look at an answer that differs. It costs further eager runs, so no right answer gets one."""
        with suppress(Exception):  # A model that cannot be run in these ways gets no allowance.
            if widened := boundaries.widened_answer(self.reference, answer):
                answer, deviations = widened, self._deviations(widened, got)
                if not _wrong(deviations):
                    self.notes["values on a quantisation boundary were allowed to round either way"] = None
                    spread = [each.sensitivity for each in widened.values.values() if each.rms_limit is not None]
                    self.least_sensitivity = max([self.least_sensitivity, *(s for s in spread if s < 1)])
                    return deviations
            if not (ties := Ties(self.reference, answer, got, self.runs())).exist:
                return deviations
            reordered = self._deviations(ties.matching_answer(), got)
            if not _wrong(reordered):
                self.notes["values that are equal within tolerance came in another order, which is allowed"] = None
                return reordered
            only_values = all(name.kind == Kind.OUTPUT for name in _wrong(reordered))
            if only_values and (answer.is_generated or ties.gave_up) and ties.may_explain():
                if not answer.is_generated:
                    self.unchecked[f"on '{answer.name}', what depends on the order of ties was not compared"] = None
                return {}
        return deviations

    def _expected(self, answer: Answer) -> dict[Quantity, Expected]:
        expected = answer.expected(self.effects).items()
        return {name: value for name, value in expected if name.kind != Kind.OUTPUT or name.path not in self.lacks}

    def _deviations(self, answer: Answer, got: Observation) -> dict[Quantity, Deviation]:
        def differs(message: str, kind: str = "structure") -> Deviation:
            return Deviation(float("inf"), f" {message}", kind)

        for path in answer.containers | got.containers:
            ours, theirs = (side.get(path, "single value") for side in (answer.containers, got.containers))
            if ours != theirs:
                return {path: differs(f"is a {theirs}, but a {ours} in eager")}
        found = {name: differs("is not among eager's outputs") for name in got.values if name not in answer.values}
        values = got.values | got.effects
        for name, expected in self._expected(answer).items():
            absent = "is missing" if name in answer.values else "is left as it was, but eager changes it"
            found[name] = expected.measure(values[name]) if name in values else differs(absent)
            if found[name].ratio > 1 and self._is_other_draw(name, found[name]):
                self.same_draws, found[name] = False, Deviation(0.0)
        for name in got.effects:
            if name.kind in self.effects and name not in answer.effects:
                found[name] = differs("is changed, but eager leaves it as it was")
        for name in answer.aliases | got.aliases if Kind.ALIAS in self.effects else ():
            ours, theirs = answer.aliases.get(name, "its own"), got.aliases.get(name, "its own")
            if ours != theirs:
                whose = [side if side == "its own" else f"that of {side}" for side in (theirs, ours)]
                found[name] = differs(
                    "is {}, but {} in eager, so a later write acts differently".format(*whose), "alias"
                )
        return found

    def _is_other_draw(self, name: Quantity, deviation: Deviation) -> bool:
        reference = self.reference
        if name.kind != Kind.OUTPUT or name.path not in reference.random:
            return False
        return deviation.kind not in ("dtype", "structure", "not finite") and (
            deviation.kind != "shape" or name.path in reference.random_shapes
        )

    def _unchecked_outputs(self) -> Iterator[str]:
        """Outputs that the verdict says nothing about, although others beside them may pass."""
        answers = [self._expected(answer) for answer in self.reference.answers]
        for name in (name for name in answers[0] if name.kind == Kind.OUTPUT):
            values = [each[name] for each in answers if name in each and isinstance(each[name].centre, torch.Tensor)]
            if not values or self.reference.loaded.samples:
                continue
            if not any(value.centre.numel() for value in values):
                yield f"{name} was empty on every input"
            elif not any(chunks.count(torch.isfinite, value.centre) for value in values):
                yield f"{name} has no finite value in eager"
            elif all(value.sensitivity >= 1 for value in values) and any(value.size for value in values):
                yield f"the rounding noise of {name} is as large as its values"
        example = self.reference.answers[0].values
        tensors = (
            path for path in sorted(self.lacks) if example[Quantity(Kind.OUTPUT, path)].kind not in ("bool", "int")
        )
        if lacking := ", ".join(tensors):
            yield f"not in the file, so not compared: {lacking}"

    def verdict(self, *, strict: bool = False) -> tuple[Status, str, Accuracy]:
        reference, loaded = self.reference, self.reference.loaded
        first = reference.answers[0]
        expected, failed = self._expected(first), self.first and next(iter(self.first.wrong))
        sensitive = reference.responsive(self.effects)
        if loaded.constants_count:
            zeros = {name: 0.0 for name, value in expected.items() if value.is_zero}
            constants = {name: value.sensitivity for name, value in expected.items() if value.sensitivity < 1}
            sensitive = zeros | constants | sensitive
        sensitive = {name: value for name, value in sensitive.items() if name in expected}
        by_value = {n: v for n, v in sensitive.items() if self.same_draws or n.path not in reference.random}
        forward = [value for name, value in by_value.items() if name.kind == Kind.OUTPUT]
        gradients = [value for name, value in sensitive.items() if name.kind == Kind.GRADIENT]
        sensitivity = max(forward or by_value.values(), default=None)
        accuracy = Accuracy(
            reference="float64" if reference.has_float64 else "eager",
            inputs=self.inputs,
            searched=self.searched,
            dropped_inputs=reference.dropped,
            outputs=len(expected),
            blind_outputs=[str(name) for name in expected if name not in sensitive][:_LISTED_INSENSITIVE],
            sensitivity=None if sensitivity is None else max(sensitivity, self.least_sensitivity),
            gradient_sensitivity=statistics.median(gradients) if gradients else None,
            worst_error=self.worst if self.worst < float("inf") else None,
            failed_input=self.first.answer.name if self.first else None,
            failed_output=str(failed) if failed else None,
            dynamic_axes={axis: list(tried) for axis, tried in self.sizes.items()},
            precision=str(first.precision).removeprefix("torch."),
            tolerance=loaded.tolerance.relative if loaded.tolerance else None,
            tolerance_reason=loaded.tolerance.reason if loaded.tolerance else None,
            fingerprint=reference.fingerprint,
            sample=_sample(first),
            step_errors={} if loaded.is_statistical else self.step_errors,
            notes=[*reference.notes, *self.notes],
            unchecked=[*self._unchecked_outputs(), *reference.unchecked, *self.unchecked][:_LISTED_INSENSITIVE],
        )
        if self.first and failed:
            wrong = self.first.wrong
            others = f" ({len(wrong) - 1} more output(s) differ)" if len(wrong) > 1 else ""
            detail = f"on input '{accuracy.failed_input}', {failed}{wrong[failed].message}{others}"
            if reference.state and (reference.is_stateful or failed.call > 1):
                detail += f". The model keeps state between calls, in {', '.join(reference.state[:6])}"
            return Status.FAIL_ACCURACY, detail, accuracy
        if loaded.is_statistical:  # The requirements decide.
            accuracy = accuracy.model_copy(update={"sensitivity": None, "worst_error": None, "blind_outputs": []})
        elif not sensitive:
            return Status.INCONCLUSIVE, self._why_insensitive(list(expected.values())), accuracy
        for axis, tried in self.sizes.items():
            if len(tried) == 1 and not loaded.is_statistical:
                advice = "give sizes that it accepts with torchparity.Axis"
                return (Status.INCONCLUSIVE, f"the model ran at no other size of axis {axis!r}; {advice}", accuracy)
        if strict and accuracy.unchecked:
            return Status.INCONCLUSIVE, f"the check is strict, and {'; '.join(accuracy.unchecked[:4])}", accuracy
        return Status.PASS, "", accuracy

    def _why_insensitive(self, outputs: list[Expected]) -> str:
        tensors = [
            output.centre for output in outputs if isinstance(output.centre, torch.Tensor) and output.centre.numel()
        ]
        if not tensors:
            why = "all outputs are empty, or are not numbers"
        elif not any(tensor.isfinite().any() for tensor in tensors):
            why = "every output is NaN or infinite"
        elif all(output.sensitivity >= 1 for output in outputs) and any(output.size for output in outputs):
            why = "rounding noise is as large as every output"
        elif tolerance := self.reference.loaded.tolerance:
            why = f"no output depends on the input by more than the stated tolerance of {tolerance.relative:g}"
        elif sum(not answer.resized for answer in self.reference.answers) == 1:
            is_searched = self.reference.loaded.probes or self.reference.loaded.search != "off"
            cause = "the model accepts no other" if is_searched else "the search is off"
            why = f"the example was the only input, since {cause}"
        else:
            why = "no output depends on the input by more than its rounding noise"
        return f"the check could not have failed: {why}"


def _wrong(deviations: dict[Quantity, Deviation]) -> dict[Quantity, Deviation]:
    return {name: deviation for name, deviation in deviations.items() if deviation.ratio > 1}


def _sample(answer: Answer) -> list[OutputSample]:
    """Evenly spaced reference values of the first outputs."""
    samples = []
    for name, output in answer.values.items():
        if isinstance(output.centre, torch.Tensor) and (count := output.centre.numel()):
            places = torch.linspace(0, count - 1, min(count, _SAMPLED_VALUES), dtype=torch.float64).long()
            allowed = torch.as_tensor(output.allowed()).reshape(-1).expand(count)[places]
            values = [float(f"{value:.9g}") for value in output.centre.reshape(-1)[places].double().tolist()]
            samples.append(
                OutputSample(name=str(name), shape=list(output.centre.shape), values=values, bound=float(allowed.max()))
            )
        if len(samples) == _SAMPLED_OUTPUTS:
            break
    return samples
