"""Several calls in a row. For a model that is recurrent, keeps state or draws random numbers, one tells too little."""

import itertools
from collections.abc import Iterator, Sequence

from torchparity.calls.observe import Observation, observe
from torchparity.calls.trial import TWO_CALLS, Proposal
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.comparisons.reference import determinism
from torchparity.comparisons.reference.reference import Reference
from torchparity.models.inputs import Calls, Inputs
from torchparity.probes.base import Probe
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Stage, Status

_STATEFUL_CALLS, _RECURRENT_CALLS, _MOST_CALLS = 4, 8, 32
_MANY_CALLS_WORK = 1.5e8
_NAME = "later calls"


def taking_turns(pool: Sequence[Inputs], count: int) -> tuple[Inputs, ...]:
    """So many calls, from those of the inputs that have the shapes of the first."""

    def shapes(inputs: Inputs) -> list[object]:
        return [tensor.shape for tensor in inputs.tensors().values()]

    alike = [inputs for inputs in pool if shapes(inputs) == shapes(pool[0])]
    return tuple(itertools.islice(itertools.cycle(alike), count))


def _in_a_row(reference: Reference, count: int) -> Calls:
    pool = [trial.inputs for trial in reference.trials if len(trial.calls.inputs) == 1 and trial.proposal.is_typical]
    return Calls(taking_turns(pool, count), reference.loaded.feedback)


def many(probe: Probe) -> int:
    """A compiler builds a graph for each value of a counter."""
    most = 6 if probe.reach.recompiles and probe.reference.state else _MOST_CALLS
    return probe.profile.runs_within(_MANY_CALLS_WORK, 6, most)


class LaterCalls(Probe):
    """It also finds out which of the things that a call changes are state."""

    level = "off"
    is_thorough = True

    def proposals(self) -> Iterator[Proposal]:
        reference, loaded = self.reference, self.loaded
        may_matter = (reference.changed or reference.random) and not (loaded.training or loaded.sequences)
        if not (loaded.feedback or may_matter):
            return
        most, why_not = (loaded.feedback_calls or _RECURRENT_CALLS) if loaded.feedback else _STATEFUL_CALLS, ""
        for count in range(most, 1, -2):
            calls = _in_a_row(reference, count)
            seen, why_not = reference.try_eager(calls)
            if seen is None:
                continue
            if reference.changed:
                _find_state(reference, calls)
            if loaded.feedback or reference.is_stateful or reference.random:
                yield Proposal(f"{count} calls in a row", lambda: calls, is_generated=False)  # noqa: B023 (the last)
            return
        if loaded.feedback:
            raise CaseFailed(Status.EAGER_FAIL_TO_RUN, Stage.REFERENCE, f"on a second call, with feedback: {why_not}")
        reference.dropped[_NAME] = why_not

    def conclusions(self) -> Iterator[Conclusion]:
        if why_not := self.reference.dropped.get(_NAME):
            yield Conclusion(_NAME, Finding.LEFT_OUT, f"later calls were not checked: {why_not}")


class TwoCalls(Probe):
    """A back end may write each answer into the memory of the last. In training, the call after the step shows that."""

    def budget(self) -> float:
        return 0.1

    def fewest(self) -> int:
        return int(self.loaded.weights == "user" or self.reach.is_handwritten)

    def proposals(self) -> Iterator[Proposal]:
        if not (self.loaded.training or self.loaded.feedback or self.reference.state or self.reference.random):
            yield Proposal(TWO_CALLS, lambda: _in_a_row(self.reference, 2), calls=2, has_new_values=False)


class ManyCalls(Probe):
    """State such as a counter or a ring buffer may act only after many calls."""

    def proposals(self) -> Iterator[Proposal]:
        if self.reference.state or self.loaded.feedback:
            count = many(self)
            yield Proposal(f"{count} calls in a row", lambda: _in_a_row(self.reference, count), calls=count)


def _find_state(reference: Reference, calls: Calls) -> None:
    """A cache is filled once and changes no output. All else that a call changes is state."""
    loaded = reference.loaded
    independent = Calls(calls.inputs)
    together = observe(loaded.module, loaded, independent, reference.grad_inputs, with_changes=True)
    alone = reference.observe(loaded.module, calls.inputs[-1])
    last = {name._replace(call=1): value for name, value in together.values.items() if name.call == len(calls.inputs)}
    reference.is_stateful = any(
        determinism.difference(Observation({name: value}), Observation({name: last.get(name)}), loaded.precision)
        for name, value in alone.values.items()
        if name.path not in reference.random
    )
    later = list(dict.fromkeys(itertools.chain(*together.changes[1:])))
    reference.changed = list(dict.fromkeys([*reference.changed, *later]))
    reference.state = later or (reference.changed if reference.is_stateful else [])
