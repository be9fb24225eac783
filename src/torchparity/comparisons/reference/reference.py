"""What the eager model answers on several inputs, and how far from that is still right."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchparity.calls import chunks
from torchparity.calls.flow import Monitor
from torchparity.calls.observe import Observation, observe
from torchparity.calls.quantity import Kind, Quantity
from torchparity.common.errors import describe
from torchparity.comparisons.reference.tolerance import Expected, as_tensor
from torchparity.hardware.devices import RandomState
from torchparity.measure import memory
from torchparity.models.inputs import Calls, Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.probes import derived
from torchparity.results.failure import is_out_of_memory

EXAMPLE = "example"
_MOST_BYTES = 2**26
INVALID = "the target's `valid` rejects it"


@dataclass
class Answer:
    """The right answer to one sequence of calls."""

    name: str
    calls: Calls
    containers: dict[Quantity, str]
    values: dict[Quantity, Expected]
    effects: dict[Quantity, Expected]
    aliases: dict[Quantity, str]
    precision: torch.dtype  # the coarsest of any output
    is_generated: bool = False  # The user did not give this input.
    resized: Mapping[str, int] = field(default_factory=dict)  # the sizes of the axes that are not as in the example

    @property
    def inputs(self) -> Inputs:
        """Of the first call."""
        return self.calls.inputs[0]

    def expected(self, effects: Collection[Kind]) -> dict[Quantity, Expected]:
        """The outputs and gradients, and these kinds of side effect."""
        return self.values | {name: value for name, value in self.effects.items() if name.kind in effects}


@dataclass
class Reference:
    loaded: LoadedModel
    grad_inputs: frozenset[str] = frozenset()
    example_output: Any = None
    answers: list[Answer] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)
    has_float64: bool = True
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)  # the buffers and attributes that a call changes
    state: list[str] = field(default_factory=list)  # those of them that are no mere cache
    is_stateful: bool = False  # A call's outputs were seen to depend on the calls before it.
    random: frozenset[str] = frozenset()  # the paths of the outputs that depend on random draws, in inference
    random_shapes: frozenset[str] = frozenset()
    random_state: RandomState | None = None  # after the example, if that draws any numbers
    fingerprint: str = ""

    _held_bytes: int = 0

    def add(self, answer: Answer) -> Answer:
        """Beyond a limit the answers' values go to files, so that memory does not grow with their number."""
        for expected in (*answer.values.values(), *answer.effects.values()):
            if isinstance(expected.centre, torch.Tensor):
                self._held_bytes += expected.centre.nbytes
                expected.centre = chunks.in_file(expected.centre) if self._held_bytes > _MOST_BYTES else expected.centre
        if self._held_bytes > _MOST_BYTES:
            memory.return_freed()
        self.answers.append(answer)
        return answer

    def observe(
        self, function: Callable[..., Any], calls: Calls | Inputs, monitor: Monitor | None = None
    ) -> Observation:
        calls = calls if isinstance(calls, Calls) else Calls.single(calls)
        return observe(function, self.loaded, calls, self.grad_inputs, monitor)

    @property
    def writes_to_arguments(self) -> bool:
        return any(name.kind == Kind.ARGUMENT for name in self.answers[0].effects)

    @property
    def writes_to_buffers(self) -> bool:
        return any(name.kind == Kind.BUFFER for answer in self.answers for name in answer.effects)

    def try_eager(self, calls: Calls, monitor: Monitor | None = None) -> tuple[Observation | None, str]:
        """Eager's answer to a generated input, or else why the model is not meant for that input."""
        try:
            if not all(map(self.loaded.accepts, calls.inputs)):
                return None, INVALID
            seen = self.observe(self.loaded.module, calls, monitor)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None, f"eager raised {describe(error, 120)}"
        usual = self.answers[0].values
        for name, value in seen.values.items():
            on_example = usual.get(name._replace(call=1))
            if not _all_finite(value) and _all_finite(on_example and on_example.centre):
                return None, f"{name} is not finite in eager"
        return seen, ""

    @property
    def separable(self) -> list[str]:
        """The inputs that are the very tensor of an earlier one, where separate tensors would mean the same."""
        return self.loaded.example.repeats() if self.loaded.probes and not self.writes_to_arguments else []

    def responsive(self, effects: Collection[Kind] = tuple(Kind)) -> dict[Quantity, float]:
        """The outputs that can fail, each with its best sensitivity: above their noise, and not constant."""
        answers = [answer.expected(effects) for answer in self.answers]
        # A constant output changes its shape with the batch too, which shows nothing.
        same_size = [expected for expected, answer in zip(answers, self.answers, strict=True) if not answer.resized]
        # Larger inputs may rise above noise that drowns the model's real ones.
        typical = [
            expected for expected, answer in zip(answers, self.answers, strict=True) if answer.name != derived.SCALED
        ]
        found = {}
        for name, first in answers[0].items():
            best = min(expected[name].sensitivity for expected in typical if name in expected)
            others = (expected.get(name) for expected in same_size[1:])
            if best < 1 and any(not other or first.tells_apart(other) or other.tells_apart(first) for other in others):
                found[name] = best
        return found


def _all_finite(value: Any) -> bool:
    tensor = as_tensor(value)
    return tensor is None or not tensor.is_floating_point() or not chunks.count(lambda t: ~t.float().isfinite(), tensor)
