"""Holding a back end's answers against the reference."""

import statistics
from dataclasses import dataclass, field

import torch

from torchparity.results.record import Accuracy, OutputSample, Status
from torchparity.verdict.band import Band, Deviation
from torchparity.verdict.observe import GRADIENT, OUTPUT, Observation
from torchparity.verdict.reference import Answer, Reference

_SAMPLED_OUTPUTS, _SAMPLED_VALUES, _LISTED_BLIND = 4, 16, 32


@dataclass
class Judge:
    """Sees one answer after another, then gives the verdict."""

    reference: Reference
    effects: bool  # whether the back end is meant to change arguments and buffers as eager does
    needs_response: bool = True  # False for operators such as `eye`, whose point is a constant
    lacks: frozenset[str] = frozenset()  # outputs that the back end does not claim to have
    seen: list[Answer] = field(default_factory=list)
    worst: float = 0.0
    failure: tuple[str, str, str] | None = None  # input, output, message

    def accepts(self, answer: Answer, got: Observation) -> bool:
        self.seen.append(answer)
        deviations = self._deviations(answer, got)
        self.worst = max([self.worst, *(deviation.ratio for deviation in deviations.values())])
        if wrong := [name for name, deviation in deviations.items() if deviation.ratio > 1]:
            others = f" ({len(wrong) - 1} more differ)" if len(wrong) > 1 else ""
            self.failure = (answer.name, wrong[0], deviations[wrong[0]].message + others)
        return not wrong

    def _deviations(self, answer: Answer, got: Observation) -> dict[str, Deviation]:
        def differs(message: str) -> Deviation:
            return Deviation(float("inf"), message)

        for path in answer.containers | got.containers:
            ours, theirs = (side.get(path, "single value") for side in (answer.containers, got.containers))
            if ours != theirs:
                return {path: differs(f"is a {theirs}, but a {ours} in eager")}
        found = {name: differs("is not among eager's outputs") for name in got.values if name not in answer.values}
        for name, band in answer.values.items():
            if name not in self.lacks:
                found[name] = band.measure(got.values[name]) if name in got.values else differs("is missing")
        if self.effects:
            for name, band in answer.effects.items():
                unchanged = differs("is left as it was, but eager changes it")
                found[name] = band.measure(got.effects[name]) if name in got.effects else unchanged
            for name in got.effects.keys() - answer.effects.keys():
                found[name] = differs("is changed, but eager leaves it as it was")
        return found

    def verdict(self) -> tuple[Status, str, Accuracy]:
        reference, subject = self.reference, self.reference.subject
        first = reference.answers[0]
        bands = first.values | (first.effects if self.effects else {})
        keen = reference.responsive(effects=self.effects)
        if not self.needs_response:
            zeros = {name: 0.0 for name, band in bands.items() if band.is_zero}
            keen = zeros | {name: band.sensitivity for name, band in bands.items() if band.sensitivity < 1} | keen
        keen = {name: value for name, value in keen.items() if name not in self.lacks}
        lacking = [f"not in the file, so not compared: {', '.join(sorted(self.lacks))}"] if self.lacks else []
        sizes = {bound.axis.name: [bound.size(subject.example)] for bound in subject.axes}
        for axis, size in (answer.resized for answer in self.seen if answer.resized):
            sizes[axis].append(size)
        forward = [value for name, value in keen.items() if name.startswith(OUTPUT)]
        gradients = [value for name, value in keen.items() if name.startswith(GRADIENT)]
        accuracy = Accuracy(
            reference="float64" if reference.has_float64 else "eager",
            inputs=[answer.name for answer in self.seen],
            dropped_inputs=reference.dropped,
            outputs=len(bands) - len(self.lacks),
            blind_outputs=[name for name in bands if name not in keen and name not in self.lacks][:_LISTED_BLIND],
            sensitivity=max(forward or keen.values(), default=None),
            gradient_sensitivity=statistics.median(gradients) if gradients else None,
            worst_error=self.worst if self.worst < float("inf") else None,
            failed_input=self.failure[0] if self.failure else None,
            failed_output=self.failure[1] if self.failure else None,
            dynamic_axes=sizes,
            precision=str(subject.precision).removeprefix("torch."),
            tolerance=subject.tolerance.relative if subject.tolerance else None,
            tolerance_reason=subject.tolerance.reason if subject.tolerance else None,
            fingerprint=reference.fingerprint,
            sample=_sample(first),
            notes=reference.notes + lacking,
        )
        if self.failure:
            on_input, output, message = self.failure
            joint = ": " if message[0].isdigit() else " "
            return Status.FAIL_ACCURACY, f"on input '{on_input}', {output}{joint}{message}", accuracy
        if not keen:
            return Status.INCONCLUSIVE, self._why_blind(list(bands.values())), accuracy
        for axis, tried in sizes.items():
            if len(tried) == 1:
                advice = "give sizes that it accepts with torchparity.Axis"
                return (Status.INCONCLUSIVE, f"the model ran at no other size of axis {axis!r}; {advice}", accuracy)
        return Status.PASS, "", accuracy

    def _why_blind(self, bands: list[Band]) -> str:
        tensors = [band.centre for band in bands if isinstance(band.centre, torch.Tensor) and band.centre.numel()]
        if not tensors:
            why = "the model returns no numbers"
        elif not any(tensor.isfinite().any() for tensor in tensors):
            why = "every output is NaN or infinite"
        elif all(band.sensitivity >= 1 for band in bands) and any(band.size for band in bands):
            why = "rounding noise is as large as every output"
        elif sum(not answer.resized for answer in self.reference.answers) == 1:
            why = "there was no second input that the model accepts; give one with Target(more_inputs=...)"
        else:
            why = "no output depends on the input by more than its rounding noise"
        return f"the check could not have failed: {why}"


def _sample(answer: Answer) -> list[OutputSample]:
    """Evenly spaced reference values of the first outputs."""
    samples = []
    for name, band in answer.values.items():
        if isinstance(band.centre, torch.Tensor) and (count := band.centre.numel()):
            places = torch.linspace(0, count - 1, min(count, _SAMPLED_VALUES), dtype=torch.float64).long()
            allowed = torch.as_tensor(band.allowed()).reshape(-1).expand(count)[places]
            values = [float(f"{value:.9g}") for value in band.centre.reshape(-1)[places].double().tolist()]
            samples.append(
                OutputSample(name=name, shape=list(band.centre.shape), values=values, bound=float(allowed.max()))
            )
        if len(samples) == _SAMPLED_OUTPUTS:
            break
    return samples
