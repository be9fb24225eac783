"""Half precision as a device computes it: the headroom on the user's inputs, and the node that overflows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls import chunks
from torchparity.calls.emulation import FLOAT16_MAX, Activation, Mode
from torchparity.calls.observe import Observation
from torchparity.calls.trial import Trial
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.conclusion import Conclusion
from torchparity.models.loaded import LoadedModel

_LEAST_LOSS = 1e-3  # Rounding that moves no output by this share of its largest value explains no failure.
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
        unrounded, rounded = (is_right(observe(sides, trial, mode)) for mode in (Mode.UNROUNDED, Mode.ROUNDED))
        # Where eager overflows too, it is the CPU provider's float32 that differs from it.
        return unrounded != rounded and (unrounded or backend.emulation.is_hidden)
    return False


def largest_of(value: Any) -> float:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
        return 0.0
    return chunks.largest(lambda chunk: chunk.float().abs().nan_to_num(0, 0, 0), value)


def _leaves_float16(value: Any) -> bool:
    largest = largest_of(value)
    return largest > FLOAT16_MAX or 0 < largest < torch.finfo(torch.float16).smallest_normal


def observe(sides: Sides, trial: Trial, mode: Mode) -> Observation:
    assert sides.backend
    with sides.backend.running() as call, sides.backend.emulation.running(mode):
        return sides.reference.observe(call, trial.calls)


class HalfPrecision(Comparison):
    """It reads what the back end's last call has left, so it comes before any comparison that calls again."""

    _largest: tuple[Activation, Trial] | None = None
    _has_explained = False

    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return torch.finfo(loaded.precision).bits == 16

    def add(self, trial: Trial, got: Observation) -> None:
        seen = self.sides.backend.emulation.largest if self.sides.backend else None
        if seen and trial.proposal.is_users_own and (not self._largest or seen.value > self._largest[0].value):
            self._largest = seen, replace(trial, kept=None)

    def reword(self, conclusion: Conclusion) -> Conclusion:
        """A metric's failure names no input, and is explained on the one with the largest activation."""
        trial = conclusion.trial or (self._largest and self._largest[1])
        backend = self.sides.backend
        if not (trial and backend and backend.emulation.types) or self._has_explained:
            return conclusion
        self._has_explained = True
        emulation = backend.emulation
        with suppress(Exception):  # The failure then stands as it is.
            observe(self.sides, trial, Mode.LOCATING)
            if emulation.locate and emulation.loss > _LEAST_LOSS:
                return self._explained(conclusion, emulation.locate(), trial)
        return conclusion

    def _explained(self, conclusion: Conclusion, culprit: Activation, trial: Trial) -> Conclusion:
        assert self.sides.backend
        emulation, culprit = self.sides.backend.emulation, self._in_the_model(culprit)
        where = _place(culprit) + ("" if conclusion.trial else f" on input '{trial.name}'")
        if culprit.overflows:
            words = f"float16 overflows first at {where}: its value is {culprit.value:.3g}, and the limit is 65504"
        elif self.sides.backend.is_emulated and (conclusion.trial or emulation.loss > _LEAST_LOSS * 10):
            words = f"rounding to {culprit.dtype} first does harm at {where}, whose values reach {culprit.value:.3g}"
        else:
            return conclusion
        hidden = f". {_HIDDEN}" if emulation.is_hidden else ""
        reason = f"{words}{hidden}. {conclusion.reason[0].upper()}{conclusion.reason[1:]}"
        return replace(conclusion, reason=reason, advice=_KEEP, culprit=culprit)

    def _in_the_model(self, activation: Activation) -> Activation:
        """A graph's names begin with those of the wrappers that it was exported in."""
        generation = self.loaded.generation
        known = dict((generation.model if generation else self.loaded.module).named_modules())
        parts = activation.module.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        own = "" if set(parts) == {"model"} else activation.module
        return replace(activation, module=next((ending for ending in endings if ending in known), own))

    def record(self) -> dict[str, Any]:
        if self._largest is None:
            return {}
        largest = self._in_the_model(self._largest[0])
        headroom = FLOAT16_MAX / largest.value
        found = f"on your inputs the largest activation is {largest.value:.3g}, at {_place(largest)}"
        if not largest.overflows:
            self.notes[f"{found}, so float16 has a headroom of {headroom:,.{2 if headroom < 10 else 0}f} times"] = None
        elif not self._has_explained:
            self.notes[f"{found}. It overflows float16, so there is no headroom, but the outputs do not suffer"] = None
        return {"headroom": headroom}


def _place(activation: Activation) -> str:
    module = f" in module {activation.module}" if activation.module else ""
    return f"node {activation.node} ({activation.operator}){module}"
