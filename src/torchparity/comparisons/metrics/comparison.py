"""Metrics over the user's data. With requirements, they take the place of the comparison by element."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind, Quantity
from torchparity.calls.trial import EXAMPLE, Proposal, Trial
from torchparity.common.errors import UsageError
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.conclusion import Conclusion, Finding, requirement_item
from torchparity.comparisons.metrics import choice, form, requirement, safeguards, shipped
from torchparity.comparisons.metrics.layout import Layout, Outputs, rows_of
from torchparity.comparisons.metrics.output import Output, applies
from torchparity.comparisons.metrics.pair import Pair
from torchparity.comparisons.metrics.requirement import Requirement
from torchparity.comparisons.metrics.worst import Worst
from torchparity.comparisons.mismatches import Mismatches
from torchparity.models.decoding import DECODER_IDS, TOKENS
from torchparity.models.examples import Batch, Example
from torchparity.models.inputs import Calls, Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.models.transformers import extras
from torchparity.results.record import Quality, Stage, Status

_ONLY_REAL = (
    "metrics hold only for real values, so the search made up no values of its own, and the example counts only "
    "for its shapes and NaNs unless the data or more_inputs hold it too"
)


class Metrics(Comparison):
    def __init__(self, sides: Sides) -> None:
        super().__init__(sides)
        self._asked = list(dict.fromkeys(map(requirement.parse, self.loaded.requirements)))
        self._layout = Layout(self._run_eager, is_known=self.loaded.generation is not None)
        self._mismatches, self._worst = Mismatches(sides), Worst()
        self._count = 0
        self._unread: list[str] = []
        if self._asked:
            self.notes[_ONLY_REAL] = None

    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return loaded.data is not None

    def wants(self, proposal: Proposal, is_thorough: bool) -> bool:
        if self._asked:
            return proposal.is_real or proposal.is_given or proposal.name == EXAMPLE
        return proposal.batch is not None

    def add(self, trial: Trial, got: Observation) -> None:
        batch = trial.proposal.batch
        if not (batch or self._asked):
            return
        deviations = form.deviations(self.sides, trial.eager, got)
        if self._asked:
            self._mismatches.add(trial, deviations)
        if deviations:
            return
        # The labels, the postprocess and a metric of the user's own may all be wrong.
        with self.sides.steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
            outputs = self._outputs
            if batch:
                self._add_batch(batch, self._pairs(trial, got))
            elif trial.proposal.is_real:
                for call in range(1, len(trial.calls.inputs) + 1):
                    for path, pair in self._pairs(trial, got, call).items():
                        outputs[path].add_other(trial, call, pair)
        self.sides.steps.enter(Stage.COMPARE)

    def _run_eager(self, inputs: Inputs) -> Outputs | None:
        seen, _ = self.reference.try_eager(Calls.single(inputs))
        try:
            return shipped.outputs(self.sides, seen, inputs, like=seen.output) if seen else None
        except UsageError:  # The postprocess is not meant for this input.
            return None

    @cached_property
    def _outputs(self) -> dict[str, Output]:
        """Chosen on the first batch of the data, although other inputs run before it."""
        assert self.loaded.data
        batch = next(self.loaded.data.batches())
        seen = self.reference.run_eager(Calls.single(batch.inputs))
        ours = shipped.outputs(self.sides, seen, batch.inputs, like=seen.output)
        self._layout.learn(batch.inputs, ours)
        self._unread = shipped.unread(self.sides, seen, batch.inputs)
        pairs = {path: self._pair(path, own, own, batch.inputs, batch) for path, own in ours.items() if own.numel()}
        # A missing output is reported by the checklist, and may be the one that a requirement is meant for.
        try:
            return choice.outputs(pairs, self._asked, are_chosen=bool(self.reference.chosen_outputs))
        except UsageError:
            needed = self.reference.chosen_outputs or self.reference.tensor_paths
            missing = [path for path in needed if path in self.sides.lacks]
            if missing == extras.among(missing, self.reference.example_output):
                raise
            return choice.outputs(pairs, (), are_chosen=False)

    def _pairs(self, trial: Trial, got: Observation, call: int = 1) -> dict[str, Pair]:
        inputs, batch = trial.calls.inputs[call - 1], trial.proposal.batch
        ours, theirs = (shipped.outputs(self.sides, side, inputs, call, got.output) for side in (trial.eager, got))
        if self.loaded.postprocess:
            sides = (Observation({Quantity(Kind.OUTPUT, p, call): v for p, v in s.items()}) for s in (ours, theirs))
            deviations = form.deviations(replace(self.sides, lacks=frozenset()), *sides)
            if deviations:
                self._mismatches.add(trial, deviations if self._asked else {})
                return {}
        if call == 1:
            self._layout.learn(inputs, ours)
        pairs = {path: self._pair(path, own, theirs[path], inputs, batch) for path, own in ours.items() if own.numel()}
        for path in pairs.keys() - self._outputs.keys():  # such as a further item of a list
            asked = [each for each in self._asked if applies(each.metric, pairs[path])]
            self._outputs[path] = Output(path, pairs[path], asked, ())
        return pairs

    def _pair(self, path: str, eager: torch.Tensor, got: torch.Tensor, inputs: Inputs, batch: Batch | None) -> Pair:
        assert self.loaded.data
        pair = self._layout.pair(path, eager, got, inputs, len(batch.examples) if batch else rows_of(inputs))
        labels = [self.loaded.data.class_of(example) for example in batch.examples] if batch else []
        if len(labels) == len(pair.eager) and None not in labels:
            pair.labels = torch.tensor(labels)
        pair.next_tokens = self._next_tokens(inputs, pair)
        return pair

    def _next_tokens(self, inputs: Inputs, pair: Pair) -> torch.Tensor | None:
        """Those of a generated sequence, or for a language model those of the text itself."""
        given, real = inputs.tensors(), pair.real_positions
        if self.loaded.generation:
            return given[TOKENS][: len(real)].cpu()
        ids = given.get(DECODER_IDS, given.get("input_ids"))
        if ids is None or not pair.has_rows or not getattr(self.loaded.module, "can_generate", bool)():
            return None
        if ids.shape[1:] != real.shape[1:] or ids.max() >= pair.width:
            return None
        return torch.nn.functional.pad(ids[: len(real), 1:].cpu().where(real[:, 1:], -1), (0, 1), value=-1)

    def _add_batch(self, batch: Batch, pairs: dict[str, Pair]) -> None:
        for path, pair in pairs.items():
            output = self._outputs[path]
            examples = batch.examples if len(pair.eager) == len(batch.examples) else [Example(batch.name, "")]
            values = output.measure(pair, examples)
            if output is self._first and output.series:
                self._keep_worst(output, pair, values, examples)
            if self._asked:
                output.safeguard(pair, examples)
        self._count += len(batch.examples) if pairs else 0

    @property
    def _first(self) -> Output | None:
        return next(iter(self._outputs.values()), None)

    def _keep_worst(self, output: Output, pair: Pair, values: torch.Tensor | None, examples: Sequence[Example]) -> None:
        """A metric that depends on the other examples has no values yet, and the error takes its place."""
        if output.asked:
            lower_is_better = not output.asked[0].at_least
        else:
            lower_is_better = next(iter(output.series)) in requirement.LOWER_IS_BETTER
        badness = pair.errors if values is None else values * (1 if lower_is_better else -1)
        self._worst.add(badness.tolist(), examples)

    @cached_property
    def _quality(self) -> Quality:
        first, worst = self._first, []
        if first and first.series:
            worst = self._worst.examples(*next(iter(first.values.items())))
        metrics = [metric for output in self._outputs.values() for metric in output.metrics()]
        return Quality(examples=self._count, metrics=metrics, worst=worst)

    def conclusions(self) -> Iterator[Conclusion]:
        yield from self._mismatches.conclusions()
        if not (self._asked and self._count):
            return
        outputs, worst = self._outputs.values(), self._quality.worst
        for output in outputs:
            yield from output.of_requirements(worst[0].where if worst and output is self._first else "")
        varying = [each.errors for each in outputs if each.asked and each.errors.count and each.errors.spread]
        usual_share = max((each.error / each.spread for each in varying if each.is_float), default=0)
        for output in outputs:
            yield from output.of_safeguards(usual_share)
        yield from self._could_have_failed(varies=bool(varying))
        for path in self._unread:
            advice = "Return it from the postprocess too, or do not choose it."
            yield Conclusion(path, Finding.NOT_CHECKED, f"the postprocess does not read {path}", advice)
        # The others have no numbers, or were judged through the postprocess. Their form has been compared.
        for path in self.reference.output_paths:
            yield Conclusion(path, Finding.HELD)

    def _could_have_failed(self, *, varies: bool) -> Iterator[Conclusion]:
        for asked in self._asked:
            item, own = requirement_item(str(asked)), [each for each in self._outputs.values() if asked in each.asked]
            if own and not varies:
                reason = "the check could not have failed: eager's output is the same for every example"
                yield Conclusion(item, Finding.NOT_CHECKED, reason)
            elif own and not any(output.could_fail(asked) for output in own):
                yield from self._blind(asked, own)

    def _blind(self, asked: Requirement, own: Sequence[Output]) -> Iterator[Conclusion]:
        """Outputs that are close by any measure pass all the same, unless the user's labels or code are in doubt."""
        reason = f"{asked} could not have failed: it also holds when {own[0].path} is negated, or is another "
        reason += "example's answer"
        if asked.metric == "accuracy_change":
            reason += ", so the labels may not be the model's classes"
        elif not requirement.is_users(asked.metric) and all(safeguards.is_close(each.errors) for each in own):
            self.notes[f"{reason}. So the output also had to be within a tenth of what it varies by"] = None
            return
        advice = "Tighten it, or require a metric that sees such faults, such as 'snr>=20'."
        yield Conclusion(requirement_item(str(asked)), Finding.NOT_CHECKED, reason, advice)

    def record(self) -> dict[str, Any]:
        self.notes |= dict.fromkeys(self._layout.notes())
        if not self._count:
            return {}
        others = [path for path, output in self._outputs.items() if output.is_float and not output.asked]
        if self._asked and others:
            listed = ", ".join(others[:3]) + (", ..." if others[3:] else "")
            self.notes[f"no requirement applies to {listed}, which had to be about as close as the other outputs"] = (
                None
            )
        return {"quality": self._quality}
