"""An operator's samples as one model, and finding the sample that fails."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchparity.backends import trial
from torchparity.backends.base import Backend
from torchparity.backends.trial import Trial
from torchparity.errors import UsageError
from torchparity.experiments.parity import subjects
from torchparity.experiments.parity.settings import Settings
from torchparity.measure import devices
from torchparity.models import operator_samples, operator_table
from torchparity.models.operator_samples import Sample
from torchparity.models.subject import AUTOCASTS, Subject
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Case, Stage, Status
from torchparity.verdict import reference as references
from torchparity.verdict.reference import Reference

# Errors that say an operator is missing altogether. No sample would fare better, so none is looked for.
_UNSUPPORTED = (
    (
        r"No ONNX function found for <OpOverload\(op='([\w.]+)', overload='(\w+)'",
        "the exporter has no translation of {}.{}",
    ),
    (
        r"Exporting the operator '([\w:]+)' to ONNX opset version (\d+)",
        "the exporter has no translation of {} at opset {}",
    ),
    (r"Could not find an implementation for (\w+)\(", "ONNX Runtime has no {} kernel for these types"),
    (
        r"Type 'tensor\((\w+)\)' of input parameter \S+ of operator \((\w+)\)",
        "the graph gives {} to {}, which ONNX forbids",
    ),
)


def warm_up() -> None:
    """Read the database once, before workers are forked."""
    if not devices.has_cards():
        operator_samples.database()


class PackedOperator:
    def __init__(self, case: Case, settings: Settings, device: str) -> None:
        self._case, self._settings, self._device = case, settings, device
        if case.model not in operator_samples.database():
            raise UsageError(f"torch {torch.__version__} has no OpInfo entry named {case.model}")
        dtype = torch.float32 if case.dtype in AUTOCASTS else getattr(torch, case.dtype)
        self.samples = operator_samples.samples(case.model, dtype, device, int(case.variant.get("seed", 0)))
        if not self.samples:
            raise CaseFailed(Status.SKIPPED, Stage.LOAD, f"eager runs no sample in {case.dtype} on {case.device}")

    def subject(self, samples: Sequence[Sample] = ()) -> Subject:
        target = operator_samples.pack(
            self._case.model, operator_table.table()[self._case.model], samples or self.samples
        )
        return subjects.prepare(target, self._case, self._settings, self._device)

    def attempt(self, backend: Backend, reference: Reference, steps: Steps, **options: Any) -> Trial:
        """``trial.attempt``, with the first failing sample named in the detail."""

        def run(samples: Sequence[Sample]) -> Trial:
            part = reference if samples is self.samples else references.build(self.subject(samples), steps)
            outcome = trial.attempt(backend, part, steps, needs_response=False, **options)
            failed = outcome.accuracy.failed_output if outcome.accuracy else None
            if place := re.search(r"(?:out|tensors)\[(\d+)\]", failed or ""):
                detail = outcome.detail.replace(place[0], place[0].partition("[")[0], 1)
                return replace(outcome, detail=f"{samples[int(place[1])]}: {detail}")
            return outcome

        whole = run(self.samples)
        if whole.status != Status.FAIL_TO_RUN:
            return whole
        if unsupported := _if_unsupported(whole):
            return unsupported
        # Exporters often reject only a 0-d or empty tensor. That must not hide a wrong answer to the rest.
        ordinary = [sample for sample in self.samples if not sample.is_degenerate]
        if not 0 < len(ordinary) < len(self.samples):
            return _first_error(run, self.samples, whole)
        first = run(ordinary)
        if first.status == Status.PASS:
            found = _first_error(run, self.samples[len(ordinary) :], whole)
            return replace(found, detail=f"only on 0-d or empty tensors; {found.detail}")
        if first.status == Status.FAIL_TO_RUN:
            return _if_unsupported(first) or _first_error(run, ordinary, first)
        return first


def _first_error(run: Callable[[Sequence[Sample]], Trial], suspects: Sequence[Sample], whole: Trial) -> Trial:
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
    return replace(outcome, detail=f"{suspects[0]}: {outcome.detail}")


def _if_unsupported(outcome: Trial) -> Trial | None:
    for pattern, reason in _UNSUPPORTED:
        if match := re.search(pattern, outcome.detail):
            return replace(outcome, detail="unsupported: " + reason.format(*match.groups()))
    return None
