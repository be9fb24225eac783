"""Timing a back end that has passed, against eager."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torchparity.backends.protocol import Prepared
from torchparity.measure import memory, timing
from torchparity.measure.statistics import paired
from torchparity.measure.step import Step
from torchparity.results.record import Performance
from torchparity.verdict import observe, state
from torchparity.verdict.reference import Reference


def measure(reference: Reference, prepared: Prepared, repeat: int | None, threads: int) -> Performance:
    """The caller has the machine to itself."""
    loaded = reference.loaded
    example, step = loaded.example.clone(), Step(loaded.module, loaded.device, loaded.training, loaded.autocast_dtype)
    # Values that a model keeps writing to would drift into infinities or denormals, and change its speed.
    needs_copies = loaded.training or reference.writes_to_arguments
    eager, backend = (
        step.to_time(lambda: observe.fresh(example, reference.grad_inputs)[0] if needs_copies else example, call)
        for call in (loaded.module, prepared.call)
    )
    inputs = memory.tensor_bytes(loaded.example.tensors().values())
    weights = memory.tensor_bytes(state.weights(loaded.module))

    @contextmanager
    def edited() -> Iterator[None]:
        with prepared.edits(), state.restored(loaded.module):
            yield

    with state.restored(loaded.module), prepared.settings():
        contention = timing.Contention()
        eager_samples, backend_samples = timing.interleave([eager, backend], repeat, settings=[nullcontext, edited])
        waited = contention.share()
        eager_growth = memory.peak_growth(eager, loaded.device)
        prepared.release_memory()
        with edited():
            backend_growth = memory.peak_growth(backend, loaded.device)
    backend_weights = prepared.weight_bytes or weights
    peaks = {
        "eager_peak_bytes": None if eager_growth is None else weights + inputs + eager_growth,
        "backend_peak_bytes": None if backend_growth is None else backend_weights + inputs + backend_growth,
    }
    return paired(eager_samples, backend_samples, threads, waited).model_copy(update=peaks)
