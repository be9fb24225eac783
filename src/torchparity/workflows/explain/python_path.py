"""The path that a call takes through the model's Python code, and where the paths of two inputs part."""

import dis
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torchparity.calls.flow import ESCAPES, Monitor, tensors_in
from torchparity.models.inputs import Inputs
from torchparity.workflows.explain import frames
from torchparity.workflows.explain.parts import Part

_MOST_EVENTS = 2_000_000
_LEAVE_A_TRACE = ("STORE_", "RETURN_", "YIELD_", "RAISE_", "LIST_APPEND", "MAP_ADD", "SET_ADD")


class _Event(NamedTuple):
    """One instruction of the model's code."""

    code: CodeType
    offset: int
    depth: int
    line: int
    module: str  # the path of the module that was running
    calls: int  # of torch, so far
    frame: int  # tells one call of a Python function from the next


class Parting(NamedTuple):
    line: frames.Line
    module: str
    escape: str | None  # the call that handed a tensor's value to Python there


class _Recorder(Monitor):
    def __init__(self, paths: dict[int, str]) -> None:
        super().__init__()
        self.events: list[_Event] = []
        self.calls: list[tuple[str, ...]] = []  # each function, and its arguments other than tensors and sizes
        self.escapes: dict[frames.Line, str] = {}
        self._paths, self._modules, self._frames = paths, [""], [-1]

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in ESCAPES and self.events:
            self.escapes[self.events[-1].code.co_filename, self.events[-1].line] = f"torch.Tensor.{name}"
        result = func(*args, **kwargs)
        if tensors_in(result) or name == "__setitem__":
            plain = (repr(x) for x in (*args, *kwargs.values()) if isinstance(x, float | bool | str | None))
            self.calls.append((name, *plain))
        return result

    def enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not frames.is_models(frame.f_code.co_filename) or len(self.events) > _MOST_EVENTS:
            return None
        first = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
        self._modules.append(self._paths.get(id(first), self._modules[-1]))
        self._frames.append(len(self.events))
        frame.f_trace, frame.f_trace_opcodes = self._step, True
        return self._step

    def _step(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "opcode" and frame.f_lineno:
            place = frame.f_code, frame.f_lasti, len(self._modules), frame.f_lineno
            self.events.append(_Event(*place, self._modules[-1], len(self.calls), self._frames[-1]))
        elif event == "return":
            self._modules.pop()
            self._frames.pop()
        return self._step


def _record(part: Part, inputs: Inputs, paths: dict[int, str]) -> _Recorder:
    recorder, tracer = _Recorder(paths), sys.gettrace()
    with part.running():
        given = inputs.clone()
        part.module(*given.args, **given.kwargs)  # A first call fills caches, and so takes a path of its own.
    with part.running(), recorder:
        given = inputs.clone()
        sys.settrace(recorder.enter)
        try:
            part.module(*given.args, **given.kwargs)
        finally:
            sys.settrace(tracer)
    return recorder


def partings(part: Part, example: Inputs, other: Inputs, paths: dict[int, str]) -> Iterator[Parting]:
    """The decisions that go another way on ``other``, and so change what is computed, in their order."""
    first, second = _record(part, example, paths), _record(part, other, paths)
    one, two = first.events, second.events
    if first.calls == second.calls:
        return
    ours = theirs = 0
    while ours < len(one) and theirs < len(two):
        if one[ours][:3] == two[theirs][:3]:
            ours, theirs = ours + 1, theirs + 1
            continue
        if not ours or one[ours - 1][:3] != two[theirs - 1][:3]:
            return
        decision = one[ours - 1]
        rejoined = _after_harmless_detours(one, two, ours, theirs)
        if rejoined is None:
            line = decision.code.co_filename, decision.line
            yield Parting(line, decision.module, second.escapes.get(line))
            rejoined = _after_any_detours(one, two, ours, theirs)
        ours, theirs = rejoined


def _after_any_detours(one: Sequence[_Event], two: Sequence[_Event], ours: int, theirs: int) -> tuple[int, int]:
    """The next instruction of the deciding function that both paths reach, or else what follows that function."""
    left, right = _rest_of_the_call(one, ours), _rest_of_the_call(two, theirs)
    reached = {two[index].offset: index for index in reversed(right)}
    shared = ((index, reached[one[index].offset]) for index in left if one[index].offset in reached)
    return next(shared, (max(left, default=ours) + 1, max(right, default=theirs) + 1))


def _rest_of_the_call(events: Sequence[_Event], start: int) -> list[int]:
    decision, found = events[start - 1], []
    for index in range(start, len(events)):
        if events[index].depth <= decision.depth:
            if events[index].frame != decision.frame:
                break
            found.append(index)
    return found


def _after_harmless_detours(
    one: Sequence[_Event], two: Sequence[_Event], ours: int, theirs: int
) -> tuple[int, int] | None:
    """Where both paths go on together, if neither has computed or stored anything meanwhile, as when one only logs."""
    reached = {two[index][:3]: index for index in reversed(_harmless(two, theirs))}
    return next(((index, reached[one[index][:3]]) for index in _harmless(one, ours) if one[index][:3] in reached), None)


def _harmless(events: Sequence[_Event], start: int) -> list[int]:
    """The instructions of the deciding function from there on, up to the first that leaves a trace."""
    decision, found = events[start - 1], []
    for index in range(start, len(events)):
        event = events[index]
        if event.depth < decision.depth or event.calls > decision.calls:
            break
        if event.depth == decision.depth:
            found.append(index)
            if _instructions(event.code).get(event.offset, "").startswith(_LEAVE_A_TRACE):
                break
    return found


@functools.cache
def _instructions(code: CodeType) -> dict[int, str]:
    return {each.offset: each.opname for each in dis.get_instructions(code)}
