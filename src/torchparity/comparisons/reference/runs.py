"""The other runs of the eager model on one input: recorded, in float64, and with errors."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls.flow import Monitor
from torchparity.calls.observe import Observation
from torchparity.calls.operators import is_plain
from torchparity.common.errors import describe
from torchparity.comparisons.reference.exact import InFloat64
from torchparity.comparisons.reference.noise import Errors, Noise
from torchparity.comparisons.reference.recording import Chooser, Recording
from torchparity.comparisons.reference.reference import Reference
from torchparity.models.inputs import Calls
from torchparity.results.failure import is_out_of_memory


class Runs:
    """A run that fails gives nothing. Fewer runs can only narrow a tolerance."""

    def __init__(self, reference: Reference, calls: Calls, chooser: Chooser | None = None) -> None:
        self._reference, self._loaded, self._calls = reference, reference.loaded, calls
        self._problem = ""
        self.recording = Recording(chooser, with_precision=self._loaded.is_mixed or reference.widens)
        self.recorded = self._observe(calls, self.recording)

    def _observe(self, calls: Calls, monitor: Monitor | None) -> Observation | None:
        try:
            with _step_by_step(self._loaded.module), _parameters_kept(self._loaded.module, self.recording.written):
                return self._reference.observe(self._loaded.module, calls, monitor)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._problem = describe(error, 120)
            return None

    def followed_by(self, monitor: Monitor) -> Observation | None:
        return self._observe(self._calls, monitor) if self.recorded else None

    def in_float64(self) -> Observation | None:
        reference = self._reference
        monitor = InFloat64(self.recording.sites, self._loaded.device)
        exact = self.followed_by(monitor) if reference.has_float64 else None
        if exact is None and not reference.answers:
            reference.has_float64 = False
            reference.notes.append(f"the model does not run in float64 ({self._problem}), so eager is the reference")
        return exact

    def with_errors(self, errors: Errors, *, repeats_choices: bool = True) -> Observation | None:
        sites = self.recording.sites if repeats_choices else None
        return self.watched_by(Noise(self.stated(errors), sites, self._loaded.module))

    def stated(self, errors: Errors) -> Errors:
        return replace(errors, coarsest=self._loaded.finest)

    def watched_by(self, noise: Noise) -> Observation | None:
        """If the model's operators cannot be followed, only its inputs get errors."""
        return self._observe(self._calls.map_values(noise.on_input), noise if self.recorded else None)


@contextmanager
def _step_by_step(module: torch.nn.Module) -> Iterator[None]:
    """oneDNN runs a whole LSTM as one operator, which has no float64 and hides the errors of its steps."""
    has_lstm = any(isinstance(layer, torch.nn.LSTM) for layer in module.modules())
    others: dict[str, Any] = dict.fromkeys(("deterministic", "allow_tf32", "fp32_precision"))
    with torch.backends.mkldnn.flags(enabled=False, **others) if has_lstm else nullcontext():
        yield


@contextmanager
def _parameters_kept(module: torch.nn.Module, written: Collection[int]) -> Iterator[None]:
    """A model that rewrites its weights, as under a constraint on their norm, would store the run's errors in them."""
    originals = [(parameter, parameter.data) for parameter in module.parameters() if is_plain(parameter)]
    copies = [(data, data.clone()) for _, data in originals if data.untyped_storage().data_ptr() in written]
    try:
        yield
    finally:
        for parameter, data in originals:
            parameter.data = data
        for data, copy in copies:
            data.copy_(copy)
