"""Comparing a back end's answers with the reference."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from torchparity.results.record import Accuracy, OutputSample, Status
from torchparity.verdict.observe import Observation
from torchparity.verdict.quantity import Kind, Quantity
from torchparity.verdict.reference import Answer, Reference
from torchparity.verdict.tolerance import Deviation, Expected

_SAMPLED_OUTPUTS, _SAMPLED_VALUES, _LISTED_INSENSITIVE = 4, 16, 32


@dataclass
class Comparison:
    """Sees one answer after another, then gives the verdict."""

    reference: Reference
    effects: Collection[Kind] = ()  # the side effects that the back end is meant to have as eager does
    lacks: frozenset[str] = frozenset()  # the paths of outputs that the back end does not claim to have
    seen: list[Answer] = field(default_factory=list)
    worst: float = 0.0
    wrong: dict[Quantity, Deviation] = field(default_factory=dict)  # in the last answer

    def accepts(self, answer: Answer, got: Observation) -> bool:
        self.seen.append(answer)
        deviations = self._deviations(answer, got)
        self.worst = max([self.worst, *(deviation.ratio for deviation in deviations.values())])
        self.wrong = {name: deviation for name, deviation in deviations.items() if deviation.ratio > 1}
        return not self.wrong

    def _expected(self, answer: Answer) -> dict[Quantity, Expected]:
        expected = answer.expected(self.effects).items()
        return {name: value for name, value in expected if name.kind != Kind.OUTPUT or name.path not in self.lacks}

    def _deviations(self, answer: Answer, got: Observation) -> dict[Quantity, Deviation]:
        def differs(message: str) -> Deviation:
            return Deviation(float("inf"), f" {message}")

        for path in answer.containers | got.containers:
            ours, theirs = (side.get(path, "single value") for side in (answer.containers, got.containers))
            if ours != theirs:
                return {path: differs(f"is a {theirs}, but a {ours} in eager")}
        found = {name: differs("is not among eager's outputs") for name in got.values if name not in answer.values}
        values = got.values | got.effects
        for name, expected in self._expected(answer).items():
            absent = "is missing" if name in answer.values else "is left as it was, but eager changes it"
            found[name] = expected.measure(values[name]) if name in values else differs(absent)
        for name in got.effects:
            if name.kind in self.effects and name not in answer.effects:
                found[name] = differs("is changed, but eager leaves it as it was")
        return found

    def verdict(self) -> tuple[Status, str, Accuracy]:
        reference, loaded = self.reference, self.reference.loaded
        first = reference.answers[0]
        expected, failed = self._expected(first), next(iter(self.wrong), None)
        sensitive = reference.responsive(self.effects)
        if loaded.constants_count:
            zeros = {name: 0.0 for name, value in expected.items() if value.is_zero}
            constants = {name: value.sensitivity for name, value in expected.items() if value.sensitivity < 1}
            sensitive = zeros | constants | sensitive
        sensitive = {name: value for name, value in sensitive.items() if name in expected}
        lacking = [f"not in the file, so not compared: {', '.join(sorted(self.lacks))}"] if self.lacks else []
        sizes = {bound.axis.name: [bound.size(loaded.example)] for bound in loaded.axes}
        for axis, size in (answer.resized for answer in self.seen if answer.resized):
            sizes[axis].append(size)
        forward = [value for name, value in sensitive.items() if name.kind == Kind.OUTPUT]
        gradients = [value for name, value in sensitive.items() if name.kind == Kind.GRADIENT]
        accuracy = Accuracy(
            reference="float64" if reference.has_float64 else "eager",
            inputs=[answer.name for answer in self.seen],
            dropped_inputs=reference.dropped,
            outputs=len(expected),
            blind_outputs=[str(name) for name in expected if name not in sensitive][:_LISTED_INSENSITIVE],
            sensitivity=max(forward or sensitive.values(), default=None),
            gradient_sensitivity=statistics.median(gradients) if gradients else None,
            worst_error=self.worst if self.worst < float("inf") else None,
            failed_input=self.seen[-1].name if failed else None,
            failed_output=str(failed) if failed else None,
            dynamic_axes=sizes,
            precision=str(loaded.precision).removeprefix("torch."),
            tolerance=loaded.tolerance.relative if loaded.tolerance else None,
            tolerance_reason=loaded.tolerance.reason if loaded.tolerance else None,
            fingerprint=reference.fingerprint,
            sample=_sample(first),
            notes=reference.notes + lacking,
        )
        if failed:
            others = f" ({len(self.wrong) - 1} more differ)" if len(self.wrong) > 1 else ""
            detail = f"on input '{accuracy.failed_input}', {failed}{self.wrong[failed].message}{others}"
            return Status.FAIL_ACCURACY, detail, accuracy
        if not sensitive:
            return Status.INCONCLUSIVE, self._why_insensitive(list(expected.values())), accuracy
        for axis, tried in sizes.items():
            if len(tried) == 1:
                advice = "give sizes that it accepts with torchparity.Axis"
                return (Status.INCONCLUSIVE, f"the model ran at no other size of axis {axis!r}; {advice}", accuracy)
        return Status.PASS, "", accuracy

    def _why_insensitive(self, outputs: list[Expected]) -> str:
        tensors = [
            output.centre for output in outputs if isinstance(output.centre, torch.Tensor) and output.centre.numel()
        ]
        if not tensors:
            why = "the model returns no numbers"
        elif not any(tensor.isfinite().any() for tensor in tensors):
            why = "every output is NaN or infinite"
        elif all(output.sensitivity >= 1 for output in outputs) and any(output.size for output in outputs):
            why = "rounding noise is as large as every output"
        elif sum(not answer.resized for answer in self.reference.answers) == 1:
            why = "there was no second input that the model accepts; give one with Target(more_inputs=...)"
        else:
            why = "no output depends on the input by more than its rounding noise"
        return f"the check could not have failed: {why}"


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
