"""Timing a back end that has passed, against eager."""

from collections.abc import Callable
from typing import Any

import torch

from torchparity.backends.base import Prepared
from torchparity.measure import devices, memory, timing
from torchparity.measure.statistics import paired
from torchparity.models.subject import Subject
from torchparity.results.record import Performance
from torchparity.verdict import observe, state
from torchparity.verdict.reference import Reference


def measure(reference: Reference, prepared: Prepared, repeat: int | None, threads: int) -> Performance:
    """The caller has the machine to itself."""
    subject = reference.subject
    eager, backend = (_step(call, reference) for call in (subject.module, prepared.call))
    inputs = memory.tensor_bytes(subject.example.tensors().values())
    weights = memory.tensor_bytes(state.weights(subject.module))
    with state.restored(subject.module), prepared.settings():
        contention = timing.Contention()
        eager_samples, backend_samples = timing.interleave([eager, backend], repeat)
        waited = contention.share()
        eager_growth = memory.peak_growth(eager, subject.device)
        prepared.release_memory()
        backend_growth = memory.peak_growth(backend, subject.device)
    backend_weights = prepared.weight_bytes or weights
    peaks = {
        "eager_peak_bytes": None if eager_growth is None else weights + inputs + eager_growth,
        "backend_peak_bytes": None if backend_growth is None else backend_weights + inputs + backend_growth,
    }
    return paired(eager_samples, backend_samples, threads, waited).model_copy(update=peaks)


def _step(call: Callable[..., Any], reference: Reference) -> Callable[[], None]:
    """What is timed: a forward pass, or in training a forward pass, a backward pass and a step of SGD."""
    subject = reference.subject
    example = subject.example.clone()
    # Values that a model keeps writing to would drift into infinities or denormals, and change its speed.
    needs_copies = subject.training or reference.writes_to_arguments
    optimizer = _optimizer(subject)

    def step() -> None:
        inputs = observe.fresh(example, reference.grad_inputs)[0] if needs_copies else example
        with torch.set_grad_enabled(subject.training), subject.autocast():
            output = call(*inputs.args, **inputs.kwargs)
        if subject.training and (loss := observe.loss_of(output, subject.seed)) is not None:
            loss.backward()
            if optimizer:
                optimizer.step()
                optimizer.zero_grad()
        devices.synchronize(subject.device)

    return step


def _optimizer(subject: Subject) -> torch.optim.Optimizer | None:
    """A rate of zero does the same work as any other, and leaves the weights as they are."""
    parameters = [parameter for parameter in subject.module.parameters() if parameter.requires_grad]
    return torch.optim.SGD(parameters, lr=0.0) if subject.training and parameters else None
