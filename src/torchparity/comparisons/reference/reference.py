"""What the eager model answers on several inputs, and how far from that is still right."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from torchparity.calls import chunks, device_asserts
from torchparity.calls.flow import Monitor, name_of
from torchparity.calls.observe import Observation, observe
from torchparity.calls.quantity import Kind, Quantity
from torchparity.calls.trial import Trial
from torchparity.common.errors import describe
from torchparity.comparisons.reference.tolerance import Expected, as_tensor
from torchparity.hardware.devices import RandomState
from torchparity.measure import memory
from torchparity.models.inputs import Calls, Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.results.failure import is_out_of_memory
from torchparity.results.record import OutputSample

_MOST_BYTES = 2**26
_SAMPLED_OUTPUTS, _SAMPLED_VALUES = 4, 16
_ORDERING = {"argmax", "argmin", "topk", "sort", "argsort", "max", "min", "amax", "amin", "long", "int"}
INVALID = "the target's `valid` rejects it"


@dataclass
class Answer:
    """The right answer to one sequence of calls."""

    name: str
    calls: Calls
    containers: dict[Quantity, str]
    values: dict[Quantity, Expected]
    effects: dict[Quantity, Expected]
    precision: torch.dtype  # the coarsest of any output

    def expected(self, effects: Collection[Kind]) -> dict[Quantity, Expected]:
        """The outputs and gradients, and these kinds of side effect."""
        return self.values | {name: value for name, value in self.effects.items() if name.kind in effects}

    def sample(self) -> list[OutputSample]:
        """Evenly spaced values of the first outputs."""
        samples = []
        for name, output in self.values.items():
            if isinstance(output.centre, torch.Tensor) and output.centre.numel():
                count, shape = output.centre.numel(), list(output.centre.shape)
                places = torch.linspace(0, count - 1, min(count, _SAMPLED_VALUES), dtype=torch.float64).long()
                allowed = torch.as_tensor(output.allowed()).reshape(-1).expand(count)[places]
                values = [float(f"{value:.9g}") for value in output.centre.reshape(-1)[places].double().tolist()]
                samples.append(OutputSample(name=str(name), shape=shape, values=values, bound=float(allowed.max())))
            if len(samples) == _SAMPLED_OUTPUTS:
                break
        return samples


@dataclass
class Reference:
    loaded: LoadedModel
    grad_inputs: frozenset[str] = frozenset()
    example_output: Any = None
    first_answer: Observation | None = None  # to the example, until the search has taken it over
    unlike_runs: tuple[Observation, Observation] | None = None  # of the example, where they differ by rounding
    output_paths: list[str] = field(default_factory=list)
    tensor_paths: list[str] = field(default_factory=list)  # those of them that are no flag or count in Python
    chosen_outputs: list[str] = field(default_factory=list)  # those that the user has named
    not_finite: frozenset[Quantity] = frozenset()  # on the example
    trials: list[Trial] = field(default_factory=list)  # of the thorough probes, the example first
    answers: dict[str, Answer] = field(default_factory=dict)  # to those, by name, once they have been needed
    typical_scales: dict[Quantity, dict[int, torch.Tensor]] | None = None  # of each output's rows and columns
    typical_sizes: dict[Quantity, float] | None = None  # of each output as a whole
    writes_to_arguments: bool = False
    writes_to_buffers: bool = False
    dropped: dict[str, str] = field(default_factory=dict)
    has_float64: bool = True
    widens: bool = False  # It has an output in float64, though its inputs and weights are narrower.
    notes: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)  # the buffers and attributes that a call changes
    state: list[str] = field(default_factory=list)  # those of them that are no mere cache
    is_stateful: bool = False  # A call's outputs were seen to depend on the calls before it.
    random: frozenset[str] = frozenset()  # the paths of the outputs that depend on random draws, in inference
    random_shapes: frozenset[str] = frozenset()
    random_state: RandomState | None = None  # after the example, if that draws any numbers
    fingerprint: str = ""

    _held_bytes: int = 0

    def add_trial(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.writes_to_buffers |= any(name.kind == Kind.BUFFER for name in trial.eager.effects)

    def add(self, answer: Answer) -> Answer:
        """Beyond a limit the answers' values go to files, so that memory does not grow with their number."""
        for expected in (*answer.values.values(), *answer.effects.values()):
            if isinstance(expected.centre, torch.Tensor):
                self._held_bytes += expected.centre.nbytes
                expected.centre = chunks.in_file(expected.centre) if self._held_bytes > _MOST_BYTES else expected.centre
        if self._held_bytes > _MOST_BYTES:
            memory.return_freed()
        self.answers[answer.name] = answer
        return answer

    def observe(
        self, function: Callable[..., Any], calls: Calls | Inputs, monitor: Monitor | None = None
    ) -> Observation:
        calls = calls if isinstance(calls, Calls) else Calls.single(calls)
        return observe(function, self.loaded, calls, self.grad_inputs, monitor)

    def run_eager(self, calls: Calls) -> Observation:
        return self.observe(self.loaded.module, calls)

    def orders_nan(self, calls: Calls) -> bool:
        """Whether a NaN reaches an operator whose result for NaN is a matter of convention."""
        self.try_eager(calls, monitor := _OrderedNan())
        return monitor.is_found

    def try_eager(self, calls: Calls, monitor: Monitor | None = None) -> tuple[Observation | None, str]:
        """Eager's answer to a generated input, or else why the model is not meant for that input."""
        try:
            if not all(map(self.loaded.accepts, calls.inputs)):
                return None, INVALID
            with device_asserts.as_errors(self.loaded.device):
                seen = self.observe(self.loaded.module, calls, monitor)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None, f"eager raised {describe(error, 120)}"
        for name, value in seen.values.items():
            if name._replace(call=1) not in self.not_finite and not all_finite(value):
                return None, f"{name} is not finite in eager"
        return seen, ""

    @property
    def separable(self) -> list[str]:
        """The inputs that are the very tensor of an earlier one, where separate tensors would mean the same."""
        return self.loaded.example.repeats() if self.loaded.probes and not self.writes_to_arguments else []


class _OrderedNan(Monitor):
    is_found = False

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name_of(func) in _ORDERING and args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
            self.is_found |= bool(args[0].isnan().any())
        return func(*args, **kwargs)


def all_finite(value: Any) -> bool:
    tensor = as_tensor(value)
    return tensor is None or not tensor.is_floating_point() or not chunks.count(lambda t: ~t.float().isfinite(), tensor)
