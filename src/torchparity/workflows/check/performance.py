"""Timing a back end that has passed, against eager."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from torchparity.backends.protocol import Prepared
from torchparity.calls import observe, state
from torchparity.comparisons.base import Loop
from torchparity.comparisons.reference.reference import Reference
from torchparity.comparisons.timed_answers import TimedAnswers
from torchparity.hardware import devices
from torchparity.measure import memory, timing
from torchparity.measure.statistics import generation_speed, paired
from torchparity.measure.step import Step
from torchparity.models.decoding import TOKENS, Decoder
from torchparity.models.inputs import Inputs
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Cause, CauseKind, Performance, Stage, Status

_PAUSE_SECONDS = 1.0
_MOST_REPEATS, _REPEATS_MS = 2000, 300
_MOST_KEPT = 32  # calls in a row, whose answers take several slow runs of eager to judge
_ADVICE = "Have it compute the answer anew in every call, and return only when that is finished."
_Setting = Callable[[], AbstractContextManager[object]]


def measure(
    reference: Reference,
    prepared: Prepared,
    repeat: int | None,
    threads: int,
    turns: str,
    give_way: Callable[[], None],
    loop: Callable[[], Loop] | None = None,
    *,
    is_handwritten: bool = False,
) -> Performance:
    """The caller has the machine to itself, but for the other run of ``turns``. A disturbed timing is taken again.

    With a ``loop``, every timed answer is judged too, and a wrong one ends the case. So it is with
    handwritten code that generates or keeps state.
    """
    kept = TimedAnswers(reference) if is_handwritten and TimedAnswers.applies(reference) else None
    timed = _measure(reference, prepared, repeat, threads, give_way if turns else None, loop, kept)
    if not timed.disturbed:
        return timed.model_copy(update={"turns": turns or None})
    time.sleep(_PAUSE_SECONDS)
    return _measure(reference, prepared, repeat, threads, None, loop, kept)


def _measure(
    reference: Reference,
    prepared: Prepared,
    repeat: int | None,
    threads: int,
    give_way: Callable[[], None] | None,
    loop: Callable[[], Loop] | None,
    kept: TimedAnswers | None,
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
    clock = timing.Stopwatch()
    sides = [eager, backend]
    if loop:
        judged = _Judged(step, prepared.call, loop(), clock, reference)
        sides = [_Judged(step, loaded.module, loop(), clock, reference), judged]
    inputs = memory.tensor_bytes(loaded.example.tensors().values())
    weights = memory.tensor_bytes(state.weights(loaded.module))

    @contextmanager
    def edited() -> Iterator[None]:
        with prepared.settings(), state.restored(loaded.module):
            yield

    settings: list[_Setting] = [nullcontext, edited]
    most_calls = timing.MOST_CALLS
    if kept and (loaded.generation or _starts_anew(backend, edited, kept)):
        sides = [_keeping(side, kept, clock) for side in sides]
        settings = [lambda: _dropping(kept, loaded.module), lambda: _judging(kept, edited)]
        most_calls = _MOST_KEPT - 1  # Each sample follows a call that is not timed.
    with state.restored(loaded.module):
        contention = timing.Contention()
        eager_samples, backend_samples = timing.interleave(
            sides, repeat, settings=settings, after_round=give_way, stopwatch=clock, most_calls=most_calls
        )
        if loop:
            with edited():
                judged.repeat_one_input(min(backend_samples))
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
    timed = timed.model_copy(update={"software_driver": prepared.is_on_software_driver})
    return timed.model_copy(update=peaks if timed.disturbed else peaks | speeds)


def _starts_anew(step: Callable[[], Any], setting: _Setting, kept: TimedAnswers) -> bool:
    """Not where a candidate has its state outside its modules, which only building it again puts back."""
    for _ in range(2):
        with setting():
            kept.keep(step())
        if kept.first_wrong():
            return False
    return True


def _keeping(step: Callable[[], Any], kept: TimedAnswers, clock: timing.Stopwatch) -> Callable[[], None]:
    """Eager's answers are copied too, so that both sides find the same caches."""

    def call() -> None:
        output = step()
        clock.stop()
        kept.keep(output)
        clock.start()

    return call


@contextmanager
def _dropping(kept: TimedAnswers, module: torch.nn.Module) -> Iterator[None]:
    with state.restored(module):
        yield
    kept.drop()


@contextmanager
def _judging(kept: TimedAnswers, setting: _Setting) -> Iterator[None]:
    with setting():
        yield
    if wrong := kept.first_wrong():
        raise _failure(str(wrong.quantities[0]), wrong.deviation)


def _failure(name: str, how: str) -> CaseFailed:
    cause = Cause(kind=CauseKind.WRONG_OUTPUT, outputs=[name], differences={name: "timed"}, advice=_ADVICE)
    return CaseFailed(Status.FAIL_ACCURACY, Stage.TIMING, f"while it was timed, {name}{how}", cause)


@dataclass
class _Judged:
    """A timed step. The clock stands still while its inputs are made and its answer is judged.

    Eager gets the same inputs, and its answers are copied too, so that both sides find the same caches.
    """

    step: Step
    call: Callable[..., Any]
    loop: Loop
    clock: timing.Stopwatch
    reference: Reference

    def __call__(self) -> None:
        loaded = self.reference.loaded
        self.clock.stop()
        inputs = self.loop.next_inputs()
        devices.synchronize(loaded.device)
        self.clock.start()
        output = self._answer(inputs)
        self.clock.stop()
        if self.call is loaded.module:
            self.loop.take(output, overwrites=False)
        else:
            self._judge(output)
        del output
        self.clock.start()

    def _answer(self, inputs: Inputs) -> Any:
        output = self.step(inputs, self.call)
        devices.synchronize(self.reference.loaded.device)
        return output

    def _judge(self, output: Any) -> None:
        if wrong := self.loop.judge(output, is_timed=True):
            raise _failure(str(wrong[0]), f" {wrong[1]}")

    def repeat_one_input(self, milliseconds: float) -> None:
        """With no pause between the calls, as most benchmarks do, and as a shortcut may wait for."""
        can_keep_inputs = not (self.reference.loaded.training or self.reference.writes_to_arguments)
        calls = min(_MOST_REPEATS, 1 + int(_REPEATS_MS / max(milliseconds, 1e-6)))
        with timing.undisturbed(), devices.empty_as_nan():  # Freed memory holds the right answer here.
            for ends_alike in (True, False):
                inputs = self.loop.next_inputs(same=True)
                for _ in range(calls):
                    self._answer(inputs)
                    inputs = inputs if can_keep_inputs else self.loop.next_inputs(same=True)
                self._judge(self._answer(inputs if ends_alike else self.loop.next_inputs()))


def _generating(reference: Reference, prepared: Prepared, count: int) -> list[Callable[[], Any]]:
    """The library's own ``generate``, and the back end running free, on the example's prompt."""
    loaded, decoder = reference.loaded, prepared.call
    assert loaded.generation and isinstance(decoder, Decoder)
    prompt = {name: value for name, value in loaded.example.kwargs.items() if name != TOKENS}

    def timed(generate: Callable[..., object]) -> Callable[[], Any]:
        def call() -> Any:
            with torch.no_grad(), loaded.autocast():
                logits = generate(prompt, count)
            devices.synchronize(loaded.device)
            return logits

        return call

    return [timed(loaded.generation.generate), timed(decoder.run)]
