"""Cutting a tape down to the fewest steps that still fail, each cut fed with its true eager values."""

from collections import Counter
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from torchparity.models.inputs import Inputs
from torchparity.workflows.explain.parts import Part
from torchparity.workflows.explain.scripts.program import Program
from torchparity.workflows.explain.tape import WEIGHT, Tape

_MOST_TO_THIN = 16  # Steps are left out one at a time only from a run this short: each try is an export.


class Segments:
    """``tapes`` have the same steps, and are the part's calls on each of its inputs."""

    def __init__(self, part: Part, tapes: Sequence[Tape], label: str) -> None:
        self._part, self._tapes, self._tape, self._label = part, tapes, tapes[0], label
        self.steps = self._tape.steps
        self._made = {name: index for index, step in enumerate(self.steps) for name in step.results}
        self._last_use = {name: index for index, step in enumerate(self.steps) for name in step.reads}
        self._last_use |= dict.fromkeys(self._tape.outputs, len(self.steps))
        self._last_write = {storage: index for index, step in enumerate(self.steps) for storage in step.changes}

    def can_start_at(self, index: int) -> bool:
        """Not between a view and a write through it: the two would arrive as unrelated inputs."""
        live = (name for name, last in self._last_use.items() if self._made.get(name, -1) < index <= last)
        users = Counter(self._tape.storage[name] for name in live)
        return index == 0 or all(n == 1 or self._last_write.get(storage, -1) < index for storage, n in users.items())

    def can_leave_out(self, index: int) -> bool:
        step = self.steps[index]
        return not step.changes and all(self._tape.storage[name] not in self._last_write for name in step.results)

    def name(self, chosen: Sequence[int]) -> str:
        is_run = len(chosen) == chosen[-1] - chosen[0] + 1
        steps = f"{chosen[0]} to {chosen[-1]}" if is_run else ", ".join(map(str, chosen))
        return f"{self._part.name}, {self._label}, steps {steps}"

    def program(self, chosen: Sequence[int]) -> Program:
        steps, inside = [self.steps[index] for index in chosen], set(chosen)
        made = [name for step in steps for name in step.results]
        free = [name for name in dict.fromkeys(name for step in steps for name in step.reads) if name not in made]
        written = {storage for step in steps for storage in step.changes}
        changed = [name for name in free if self._tape.storage[name] in written and not name.startswith(WEIGHT)]
        later = (step for index, step in enumerate(self.steps) if index > chosen[0] and index not in inside)
        wanted = {*self._tape.outputs, *(name for step in later for name in step.reads)}
        outputs = [name for name in (*changed, *made) if name in wanted] or list(steps[-1].results) or changed
        values = [self._values(tape, free, chosen) for tape in self._tapes]
        weights = {name.removeprefix(WEIGHT): values[0][name] for name in free if name.startswith(WEIGHT)}
        arguments = [name for name in free if not name.startswith(WEIGHT)]
        lines = ["class Part(torch.nn.Module):", "    def __init__(self, weights):", "        super().__init__()"]
        for name in weights:
            if WEIGHT + name in self._tape.parameters:
                lines.append(f'        self.{name} = torch.nn.Parameter(weights["{name}"])')
            else:
                lines.append(f'        self.register_buffer("{name}", weights["{name}"])')
        lines += [f"        self.train({self._part.module.training})", ""]
        lines += [f"    def forward({', '.join(['self', *arguments])}):", *(f"        {step.code}" for step in steps)]
        lines.append(f"        return ({', '.join(outputs)}{',' if len(outputs) == 1 else ''})")
        inputs = [{name: each[name] for name in arguments} for each in values]
        return Program(self.name(chosen), "\n".join(lines) + "\n", weights, inputs)

    def _values(self, tape: Tape, names: list[str], chosen: Sequence[int]) -> dict[str, torch.Tensor]:
        """Replay the tape. What a left-out step makes is never written to, so it may be taken late."""
        scope: dict[str, Any] = {"torch": torch, "self": SimpleNamespace()}

        def home(name: str) -> dict[str, Any]:
            return vars(scope["self"]) if name.startswith(WEIGHT) else scope

        def take(wanted: list[str]) -> dict[str, torch.Tensor]:
            return _copies({name: home(name)[name.removeprefix(WEIGHT)] for name in wanted})

        for name, tensor in _copies(tape.start).items():
            home(name)[name.removeprefix(WEIGHT)] = tensor
        early = [name for name in names if self._made.get(name, -1) < chosen[0]]
        late = [name for name in names if name not in early]
        with self._part.running():
            for step in self.steps[: chosen[0]]:
                exec(step.code, scope)
            found = take(early)
            for step in self.steps[chosen[0] : chosen[-1]] if late else ():
                exec(step.code, scope)
            return found | take(late)


def _copies(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """With their strides, and overlapping as the originals do."""
    return Inputs((), tensors, ()).clone().kwargs


def shrink(
    count: int,
    fails: Callable[[Sequence[int]], bool],
    can_start_at: Callable[[int], bool] = lambda index: True,
    can_leave_out: Callable[[int], bool] = lambda index: True,
) -> list[int]:
    """A small choice among ``count`` steps that fails, given that all of them together do.

    Late steps are tried first. What fails there reaches the output, whereas an early error may die out.

    Example:
        >>> shrink(100, lambda chosen: {40, 43} <= set(chosen))
        [40, 43]
    """
    low, high = 0, count
    while starts := [index for index in range(low + 1, high) if can_start_at(index)]:
        middle = starts[len(starts) // 2]
        if fails(range(middle, high)):
            low = middle
        elif fails(range(low, middle)):
            high = middle
        else:  # The fault spans the middle, so each end is drawn in by itself.
            low = _furthest([low, *(i for i in starts if i < middle)], lambda start: fails(range(start, high)))  # noqa: B023
            break
    else:
        middle = low
    high = _furthest(range(high, middle, -1), lambda end: fails(range(low, end)))
    chosen = list(range(low, high))
    for index in chosen[-2:0:-1] if len(chosen) <= _MOST_TO_THIN else ():
        if can_leave_out(index) and fails(fewer := [other for other in chosen if other != index]):
            chosen = fewer
    return chosen


def _furthest(options: Sequence[int], holds: Callable[[int], bool]) -> int:
    """The last option that holds, given that the first does. Most faults are short, so the far end goes first."""
    good, bad, reach = 0, len(options), 1
    while bad - good > 1:
        index = max(bad - reach, (good + bad) // 2)
        good, bad, reach = (index, bad, reach) if holds(options[index]) else (good, index, reach * 2)
    return options[good]
