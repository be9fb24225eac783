"""An operator's samples as one model, and finding the sample that fails."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torchparity.backends import trial
from torchparity.backends.base import Backend
from torchparity.backends.trial import Trial
from torchparity.errors import UsageError
from torchparity.experiments.parity import subjects
from torchparity.experiments.parity.settings import Settings
from torchparity.models import operator_samples, operator_table
from torchparity.models.operator_samples import Sample
from torchparity.models.subject import AUTOCASTS, Subject
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Case, Stage, Status
from torchparity.verdict import reference as references
from torchparity.verdict.reference import Reference

operator_samples.database()  # Read once, before workers are forked.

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
        outcome = trial.attempt(backend, reference, steps, needs_response=False, **options)
        if outcome.status == Status.FAIL_ACCURACY and outcome.accuracy:
            if place := re.search(r"(?:out|tensors)\[(\d+)\]", outcome.accuracy.failed_output or ""):
                return replace(outcome, detail=f"{self.samples[int(place[1])]}: {outcome.detail}")
        elif outcome.status == Status.FAIL_TO_RUN:
            return _if_unsupported(outcome) or self._first_error(backend, outcome, steps, options)
        return outcome

    def _first_error(self, backend: Backend, whole: Trial, steps: Steps, options: dict[str, Any]) -> Trial:
        """Halve the samples until one is left. The status and stage stay those of the whole graph."""

        def error_of(samples: Sequence[Sample]) -> Trial | None:
            part = references.build(self.subject(samples), steps)
            outcome = trial.attempt(backend, part, steps, needs_response=False, **options)
            return outcome if (outcome.status, outcome.stage) == (whole.status, whole.stage) else None

        suspects: Sequence[Sample] = self.samples
        error: Trial | None = whole
        while len(suspects) > 1:
            half = len(suspects) // 2
            error = error_of(suspects[:half])
            suspects = suspects[:half] if error else suspects[half:]
        error = error or error_of(suspects)
        detail = f"{suspects[0]}: {error.detail}" if error else f"only with the samples together: {whole.detail}"
        return replace(whole, detail=detail)


def _if_unsupported(outcome: Trial) -> Trial | None:
    for pattern, reason in _UNSUPPORTED:
        if match := re.search(pattern, outcome.detail):
            return replace(outcome, detail="unsupported: " + reason.format(*match.groups()))
    return None
