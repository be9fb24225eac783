"""Half precision as a device computes it: the headroom on the user's inputs, and the node that overflows."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls import chunks
from torchparity.calls.emulation import FLOAT16_MAX, HARM, Activation, Mode
from torchparity.calls.observe import Observation
from torchparity.calls.trial import Trial
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.conclusion import INNER_SUMS, Conclusion, Finding
from torchparity.comparisons.reference.reference import all_finite
from torchparity.comparisons.reference.runs import Runs
from torchparity.models.loaded import LoadedModel

_LEAST_LOSS = 0.005  # Rounding that moves no output by this share of its largest value explains no failure.
_CLOSE = 0.01  # of an output's largest value
_HIDDEN = "ONNX Runtime's CPU provider hides this, since it computes in float32"
_KEEP = "Keep that part of the model in float32."


def is_beyond_the_range(sides: Sides, trial: Trial, is_right: Callable[[Observation], bool]) -> bool:
    """Whether a wrong answer comes only from a made-up input that is too large or too small for half precision."""
    loaded, backend = sides.reference.loaded, sides.backend
    if trial.proposal.is_users_own:
        return False
    if loaded.stated_precision == torch.float16:
        given = [tensor for inputs in trial.calls.inputs for tensor in inputs.tensors().values()]
        if any(_leaves_float16(value) for value in (*given, *trial.eager.values.values())):
            return True
    if not (backend and backend.emulation.types):
        return False
    with suppress(Exception):  # A graph that cannot be run in these ways gets no allowance.
        emulation = backend.emulation
        got = observe(sides, trial, Mode.LOCATING)
        rounded, loss = is_right(got), emulation.loss
        if loaded.original and _only_eager_overflows(sides, trial):
            return True
        observe(sides, trial, Mode.ROUNDED)
        overflows = [bool(each and each.overflows) for each in (emulation.largest, emulation.largest_sum)]
        got = observe(sides, trial, Mode.UNROUNDED)
        unrounded = is_right(got)
        if unrounded and (not rounded or (overflows[1] and not emulation.is_hidden)):
            return True
        # A model that was written for half precision may rely on an overflow, which the CPU provider then lacks.
        is_lowered = loaded.stated_precision or (loaded.original and not trial.proposal.extreme)
        is_cpu_too_exact = rounded and not unrounded and emulation.is_hidden
        return bool(is_lowered) and (is_cpu_too_exact or (overflows[0] and loss >= HARM))
    return False


def _only_eager_overflows(sides: Sides, trial: Trial) -> bool:
    """A graph that keeps some nodes in float32 is right where the model, cast as a whole, is far off."""
    exact = Runs(sides.reference, trial.calls).in_float64()

    def is_within(share: float, seen: Observation) -> bool:
        assert exact
        return all(_is_within(share, value, seen.values.get(name)) for name, value in exact.values.items())

    return bool(exact) and not is_within(HARM, trial.eager) and is_within(_CLOSE, observe(sides, trial, Mode.OFF))


def _is_within(share: float, exact: Any, got: Any) -> bool:
    if not (isinstance(exact, torch.Tensor) and isinstance(got, torch.Tensor)):
        return bool(exact == got)
    scale = share * largest_of(exact)
    return exact.shape == got.shape and torch.allclose(got.double(), exact.double(), 0, scale, equal_nan=True)


def largest_of(value: Any) -> float:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
        return 0.0
    return chunks.largest(lambda chunk: chunk.float().abs().nan_to_num(0, 0, 0), value)


def _leaves_float16(value: Any) -> bool:
    largest = largest_of(value)
    return largest > FLOAT16_MAX or 0 < largest < torch.finfo(torch.float16).smallest_normal


def observe(sides: Sides, trial: Trial, mode: Mode) -> Observation:
    """The back end's answer in this mode. The emulation then holds what it has seen, until the next call."""
    assert sides.backend
    with sides.backend.running() as call, sides.backend.emulation.running(mode):
        return sides.reference.observe(call, trial.calls)


class HalfPrecision(Comparison):
    """It reads what the back end's last call has left, so it comes before any comparison that calls again."""

    _largest: tuple[Activation, Trial] | None = None
    _sum: Activation | None = None  # the first that overflows inside a mean
    _has_explained = False

    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return torch.finfo(loaded.precision).bits == 16

    def add(self, trial: Trial, got: Observation) -> None:
        if not (self.sides.backend and trial.proposal.is_users_own):
            return
        seen, of_sum = self.sides.backend.emulation.largest, self.sides.backend.emulation.largest_sum
        if seen and (not self._largest or seen.value > self._largest[0].value):
            self._largest = seen, replace(trial, kept=None)
        if of_sum and of_sum.overflows and not self._sum:
            self._sum = of_sum

    def reword(self, conclusion: Conclusion) -> Conclusion:
        """A metric's failure names no input, and is explained on the one with the largest activation."""
        trial = conclusion.trial or (self._largest and self._largest[1])
        if not (trial and self.sides.backend and self.sides.backend.emulation.types) or self._has_explained:
            return conclusion
        self._has_explained = True
        with suppress(Exception):  # The failure then stands as it is.
            words, culprit = self._cause(trial, is_of_a_metric=not conclusion.trial)
            if words:
                reason = f"{words}. {conclusion.reason[0].upper()}{conclusion.reason[1:]}"
                return replace(conclusion, reason=reason, advice=_KEEP, culprit=culprit)
        return conclusion

    def _cause(self, trial: Trial, *, is_of_a_metric: bool) -> tuple[str, Activation | None]:
        """In words that are empty where half precision is not to blame."""
        assert self.sides.backend
        emulation = self.sides.backend.emulation
        for name, tensor in trial.inputs.tensors().items() if self.loaded.stated_precision == torch.float16 else ():
            if largest_of(tensor) > FLOAT16_MAX and not self._takes_it(trial):
                given = Activation(name, "input", "", "float16", largest_of(tensor))
                return (
                    f"the input {name} overflows float16: it reaches {given.value:.3g}, and the limit is 65504",
                    given,
                )
        observe(self.sides, trial, Mode.LOCATING)
        locate, loss = emulation.locate, emulation.loss
        culprit = self._in_the_model(locate()) if locate else None
        where = f" on input '{trial.name}'" if is_of_a_metric else ""
        hidden = f". {_HIDDEN}" if emulation.is_hidden else ""
        if culprit and culprit.overflows:
            value = f"its value is {culprit.value:.3g}, and the limit is 65504"
            return f"float16 overflows first at {_place(culprit)}{where}: {value}{hidden}", culprit
        if culprit and self.sides.backend.is_emulated and loss > _LEAST_LOSS:
            harm = f"rounding to {culprit.dtype} first does harm at {_place(culprit)}{where}"
            return f"{harm}, whose values reach {culprit.value:.3g}{hidden}", culprit
        observe(self.sides, trial, Mode.ROUNDED)
        of_sum = emulation.largest_sum
        if of_sum and of_sum.overflows and not emulation.is_hidden:
            return f"the likely cause is that {self._about(of_sum)}", self._in_the_model(of_sum)
        return "", None

    def _takes_it(self, trial: Trial) -> bool:
        """Whether the graph gives finite answers to an input that is too large for float16, when nothing is rounded."""
        got = observe(self.sides, trial, Mode.UNROUNDED)
        return all(map(all_finite, got.values.values()))

    def _about(self, of_sum: Activation) -> str:
        return (
            f"the sum inside {_place(self._in_the_model(of_sum))} reaches {of_sum.value:.3g}, which overflows float16"
        )

    def _in_the_model(self, activation: Activation) -> Activation:
        """A graph's names begin with those of the wrappers that it was exported in."""
        generation = self.loaded.generation
        known = dict((generation.model if generation else self.loaded.module).named_modules())
        parts = activation.module.split(".")
        endings = [".".join(parts[start:]) for start in range(len(parts))]
        # TorchScript numbers the later calls of a module.
        endings = [each for ending in endings for each in (ending, re.sub(r"_\d+(?=\.|$)", "", ending))]
        own = "" if set(parts) == {"model"} else activation.module
        return replace(activation, module=next((ending for ending in endings if ending in known), own))

    def conclusions(self) -> Iterator[Conclusion]:
        """Whether such a sum does harm depends on the provider, which the emulation cannot know."""
        if self._sum and self.sides.backend and self.sides.backend.is_emulated:
            reason = f"{self._about(self._sum)} on a provider that adds in that type, as WebGPU does"
            advice = f"{_KEEP} Or check on your own provider, with --provider."
            yield Conclusion(INNER_SUMS, Finding.LEFT_OUT, reason, advice)

    def record(self) -> dict[str, Any]:
        if self._largest is None:
            return {}
        largest = self._in_the_model(self._largest[0])
        headroom = FLOAT16_MAX / largest.value
        found = f"on your inputs the largest activation is {largest.value:.3g}, at {_place(largest)}"
        if not largest.overflows:
            self.notes[f"{found}, so float16 has a headroom of {headroom:,.{2 if headroom < 10 else 0}f} times"] = None
        elif not self._has_explained:
            self.notes[
                f"{found}. It overflows float16, so there is no headroom, but the outputs are within their limits"
            ] = None
        return {"headroom": headroom}


def _place(activation: Activation) -> str:
    module = f" in module {activation.module}" if activation.module else ""
    return f"node {activation.node} ({activation.operator}){module}"
