"""Running a program, and making a target of its calls to a module."""

import inspect
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from torchparity.common.errors import describe
from torchparity.models import dynamic
from torchparity.models.axis import Axis
from torchparity.models.inputs import Inputs
from torchparity.models.recording import account, axes, listening
from torchparity.models.recording.call import Call
from torchparity.models.recording.sample import Sample

Keep = Callable[[dict[str, Any]], Any]
_MOST_STRUCTURES = 8  # of which calls are held at one time


@dataclass(frozen=True)
class Recording:
    """What ``Target.from_calls`` has to say about the calls that it saw."""

    notes: Sequence[str]
    left_out: Sequence[str]  # the calls that one export cannot take along with the example


class Recorder:
    def __init__(self, module: torch.nn.Module, keep: Keep | None) -> None:
        self._module, self._keep, self._defaults = module, keep, _defaults(module)
        self._numbers, self._lock = itertools.count(1), threading.Lock()
        self.samples: dict[frozenset[tuple[str, str]], Sample] = {}
        self.tally = account.Tally()
        self.problem: tuple[int, Exception] | None = None

    @contextmanager
    def hear(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """An error of ours waits until the end, since the program might catch it and take another path."""
        number, call = next(self._numbers), None
        try:
            call = self._copy(number, Inputs.of(self._module, args, kwargs))
        except Exception as error:
            self.problem = self.problem or (number, error)
        try:
            yield
        except BaseException:
            with self._lock:
                self.tally.raised += 1
            raise
        with self._lock:
            if call:
                self._add(call)
            else:
                self.tally.rejected += 1

    def _copy(self, number: int, inputs: Inputs) -> Call | None:
        if self._keep and not self._keep(self._defaults | inputs.by_name()):
            return None
        return Call.of(number, inputs, self._defaults)

    def _add(self, call: Call) -> None:
        for device in {tensor.device.type for tensor in call.inputs.tensors().values()}:
            if torch.is_autocast_enabled(device):
                self.tally.autocast = torch.get_autocast_dtype(device)
        sample = self.samples.setdefault(frozenset(call.structure.items()), Sample(call))
        if not sample.holds_calls:
            holding = [other for other in self.samples.values() if other.holds_calls]
            if len(holding) >= _MOST_STRUCTURES:
                min(holding, key=lambda other: other.count).forget()
        sample.add(call)


def _defaults(module: torch.nn.Module) -> dict[str, Any]:
    """A call that leaves an argument out is like one that passes its default."""
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(module.forward).parameters.values()
        return {each.name: each.default for each in parameters if isinstance(each.default, int | float | str | None)}
    return {}


def record(
    module: torch.nn.Module, run: Callable[[], Any], keep: Keep | None, fields: Mapping[str, Any]
) -> dict[str, Any]:
    """The fields of the target."""
    _check_arguments(module, run, keep)
    recorder = Recorder(module, keep)
    with listening.listening(module, recorder.hear):
        returned = run()
    if recorder.problem:
        number, error = recorder.problem
        raise ValueError(f"call {number} of {type(module).__name__} could not be recorded: {describe(error)}")
    if not recorder.samples:
        raise ValueError(account.why_none(module, recorder.tally, returned))
    listening.leave_inference_mode(module)
    holding = [sample for sample in recorder.samples.values() if sample.holds_calls]
    used = max(holding, key=lambda sample: (sample.count, sample.first_number))
    calls = used.chosen()
    typical, *others = _in_one_form(calls)
    seen_axes = [] if "dynamic_axes" in fields else axes.infer(typical, used.held())
    example = _fit_for_export(typical, seen_axes)
    if example is not typical:
        others.insert(0, typical)
    unused = [sample for sample in recorder.samples.values() if sample is not used]
    notes = account.notes(used, calls, unused, recorder.tally, is_example=example is typical)
    more_inputs = [*((inputs.args, inputs.kwargs) for inputs in others), *fields.get("more_inputs", ())]
    fields = {"dynamic_axes": seen_axes, **fields, "more_inputs": more_inputs}
    recording = Recording(notes, account.left_out(used, unused))
    return {**fields, "args": example.args, "kwargs": example.kwargs, "_recording": recording}


def _check_arguments(module: Any, run: Any, keep: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        held = [name for name, value in getattr(module, "__dict__", {}).items() if isinstance(value, torch.nn.Module)]
        hint = f"; give one of its modules: {', '.join(f'.{name}' for name in held)}" if held else ""
        raise ValueError(f"from_calls records a torch.nn.Module, not {type(module).__name__}{hint}")
    if not callable(run):
        raise ValueError(
            f"run takes a function that runs your program, such as `lambda: pipeline(texts)`, not {type(run).__name__}"
        )
    if keep is not None and not callable(keep):
        raise ValueError("keep takes a function from a call's arguments, as a dict by name, to True or False")


def _in_one_form(calls: list[Call]) -> list[Inputs]:
    """Each with the same arguments, which are passed by position or by name as in the first call."""
    names = dict.fromkeys(name for call in calls for name in call.inputs.by_name())
    return [calls[0].inputs.override({name: call.arguments[name] for name in names}) for call in calls]


def _fit_for_export(example: Inputs, found: Sequence[Axis]) -> Inputs:
    """A tracer takes a size of 0 or 1 for a constant, and a tensor that is passed twice for one input."""
    repeats = example.repeats()
    with torch.inference_mode(False):
        if repeats:
            example = example.substitute(lambda name, tensor: tensor.clone() if name in repeats else tensor)
        for bound in [dynamic.bind(axis, example) for axis in found]:
            if bound.size(example) <= 1:
                example = bound.resize(example, 2)
    return example
