"""Timing a back end that has passed, against eager."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from torchparity.backends.protocol import Prepared
from torchparity.calls import observe, state
from torchparity.comparisons.reference.reference import Reference
from torchparity.hardware import devices
from torchparity.measure import memory, timing
from torchparity.measure.statistics import generation_speed, paired
from torchparity.measure.step import Step
from torchparity.models.decoding import TOKENS, Decoder
from torchparity.results.record import Performance

_PAUSE_SECONDS = 1.0


def measure(
    reference: Reference, prepared: Prepared, repeat: int | None, threads: int, turns: str, give_way: Callable[[], None]
) -> Performance:
    """The caller has the machine to itself, but for the other run of ``turns``. A disturbed timing is taken again."""
    timed = _measure(reference, prepared, repeat, threads, give_way if turns else None)
    if not timed.disturbed:
        return timed.model_copy(update={"turns": turns or None})
    time.sleep(_PAUSE_SECONDS)
    return _measure(reference, prepared, repeat, threads, None)


def _measure(
    reference: Reference, prepared: Prepared, repeat: int | None, threads: int, give_way: Callable[[], None] | None
) -> Performance:
    loaded = reference.loaded
    example, step = loaded.example.clone(), Step(loaded.module, loaded.device, loaded.training, loaded.autocast_dtype)
    # Values that a model keeps writing to would drift into infinities or denormals, and change its speed.
    needs_copies = loaded.training or reference.writes_to_arguments
    eager, backend = (
        step.to_time(lambda: observe.fresh(example, reference.grad_inputs)[0] if needs_copies else example, call)
        for call in (loaded.module, prepared.default_call or prepared.call)
    )
    if loaded.generation:
        eager, backend = _generating(reference, prepared, loaded.generation.count)
    inputs = memory.tensor_bytes(loaded.example.tensors().values())
    weights = memory.tensor_bytes(state.weights(loaded.module))

    @contextmanager
    def edited() -> Iterator[None]:
        with prepared.settings(), state.restored(loaded.module):
            yield

    with state.restored(loaded.module):
        contention = timing.Contention()
        eager_samples, backend_samples = timing.interleave(
            [eager, backend], repeat, settings=[nullcontext, edited], after_round=give_way
        )
        speeds = {}
        if loaded.generation:
            firsts = timing.interleave(
                _generating(reference, prepared, 1), len(eager_samples), settings=[nullcontext, edited]
            )
            for side, first, whole in zip(("eager", "backend"), firsts, (eager_samples, backend_samples), strict=True):
                speeds[f"{side}_generation"] = generation_speed(first, whole, loaded.generation.count)
        waited = contention.share()
        eager_growth = memory.peak_growth(eager, loaded.device)
        prepared.release_memory()
        with edited():
            backend_growth = memory.peak_growth(backend, loaded.device)
    backend_weights = prepared.file_bytes or weights
    peaks = {
        "eager_peak_bytes": None if eager_growth is None else weights + inputs + eager_growth,
        "backend_peak_bytes": None if backend_growth is None else backend_weights + inputs + backend_growth,
    }
    timed = paired(eager_samples, backend_samples, threads, waited)
    return timed.model_copy(update=peaks if timed.disturbed else peaks | speeds)


def _generating(reference: Reference, prepared: Prepared, count: int) -> list[Callable[[], None]]:
    """The library's own ``generate``, and the back end running free, on the example's prompt."""
    loaded, decoder = reference.loaded, prepared.call
    assert loaded.generation and isinstance(decoder, Decoder)
    prompt = {name: value for name, value in loaded.example.kwargs.items() if name != TOKENS}

    def timed(generate: Callable[..., object]) -> Callable[[], None]:
        def call() -> None:
            with torch.no_grad(), loaded.autocast():
                generate(prompt, count)
            devices.synchronize(loaded.device)

        return call

    return [timed(loaded.generation.generate), timed(decoder.run)]
