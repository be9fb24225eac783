"""Running a prepared back end on every input: those of the reference, the draws of a sampling model, the search."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torchparity.backends.base import BaseBackend
from torchparity.backends.protocol import Prepared
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind
from torchparity.check.workspace import Workspace
from torchparity.comparisons import distribution, generation
from torchparity.comparisons.elements import Comparison
from torchparity.comparisons.metrics.quality import Tally
from torchparity.comparisons.reference import answers
from torchparity.comparisons.reference.reference import EXAMPLE, Answer, Reference
from torchparity.comparisons.reference.tolerance import as_tensor
from torchparity.models.decoding import Decoder
from torchparity.models.inputs import Calls
from torchparity.probes import derived
from torchparity.probes.search import Reach, Search, looks_right
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Stage, Status

_MOST_ERRORS = 3
_MOST_NEW_GRAPHS = 12  # that the search may make a compiler build
# In the units of `Watch.work`
_RELOAD_WORK, _PREPARE_WORK, _TIES_WORK, _DRAWS_WORK = 5e7, 4e8, 1e9, 3e8


@dataclass
class Error:
    """The back end raised on an input."""

    failure: CaseFailed
    name: str
    calls: Calls
    is_generated: bool
    is_resized: bool


@dataclass
class BackendCalls:
    """It goes on after a failure, so that a known one does not hide another."""

    reference: Reference
    search: Search
    backend: BaseBackend
    prepared: Prepared
    prepare_again: Callable[[], Prepared]
    workspace: Workspace
    errors: list[Error] = field(default_factory=list)
    first_call_seconds: float = 0.0  # where that call compiles

    def __post_init__(self) -> None:
        effects = [kind for kind in self.backend.side_effects if kind not in self.prepared.lost_effects]
        self.comparison = Comparison(self.reference, effects, self.prepared.lacks)
        self.comparison.runs = lambda: self.search.runs_within(_TIES_WORK, 12, 1000)
        self._is_used = False

    def _reset(self) -> None:
        """Return the back end's own copy of the model's state to the start."""
        if self._is_used and self.reference.state and not self.backend.can_reset:
            self.prepared = self.prepare_again()
        elif self._is_used and (self.reference.writes_to_buffers or self.reference.state):
            self.prepared.reset()
        self._is_used = True

    def _observe(self, name: str, calls: Calls, *, is_generated: bool, is_resized: bool) -> Observation | None:
        workspace, compiling = self.workspace, self.backend.compiles_when_called and name == EXAMPLE
        context = "" if name == EXAMPLE else f"on input '{name}'"
        self._reset()
        try:
            with workspace.steps.attempt(Stage.COMPILE if compiling else Stage.RUN, Status.FAIL_TO_RUN, context):
                with self.prepared.edits(), self.prepared.settings():
                    start = workspace.clock()
                    got = self.reference.observe(workspace.wrap_call(name, calls, self.prepared.call), calls)
                self.first_call_seconds += workspace.clock() - start if compiling else 0
                return got
        except CaseFailed as failure:
            if isinstance(decoder := self.prepared.call, Decoder):
                failure.detail = f"at step {decoder.step_number}{' ' if context else ': '}{failure.detail}"
            if name == EXAMPLE or failure.status != Status.FAIL_TO_RUN:
                raise
            self.errors.append(Error(failure, name, calls, is_generated, is_resized))
            return None

    def run_reference(self) -> None:
        for answer in self.reference.answers:
            if len(self.errors) >= _MOST_ERRORS:
                return
            self.comparison.inputs.append(answer.name)
            self.comparison.count(answer.resized)
            got = self._observe(
                answer.name, answer.calls, is_generated=answer.is_generated, is_resized=bool(answer.resized)
            )
            if got:
                with self.workspace.steps.attempt(Stage.COMPARE, Status.FAIL_TO_RUN, "comparing the outputs"):
                    self._compare(answer, got)

    def _compare(self, answer: Answer, got: Observation) -> None:
        loaded, comparison = self.reference.loaded, self.comparison
        if loaded.is_statistical:
            return
        if loaded.generation and not comparison.first and comparison.differs(answer, got):
            answer = generation.answer_with_cache(comparison, answer)
        comparison.add(answer, got)
        is_right = loaded.generation and not comparison.first and not loaded.states_loss
        if loaded.generation and is_right and (step := generation.first_tie(answer, got, loaded.generation.pad)):
            comparison.notes[
                f"on '{answer.name}' two tokens tie at step {step}, so the greedy texts may part there"
            ] = None

    def run_data(self, tally: Tally) -> None:
        """Real examples get the element-wise rule, unless requirements take its place. All get metrics."""
        reference, comparison, steps = self.reference, self.comparison, self.workspace.steps
        assert reference.loaded.data
        batches = reference.loaded.data.batches()
        while not self.errors:
            with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
                if (batch := next(batches, None)) is None:
                    break
            with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN, f"on {batch.name}"):
                eager = reference.observe(reference.loaded.module, calls := Calls.single(batch.inputs))
            if not (got := self._observe(batch.name, calls, is_generated=False, is_resized=False)):
                break
            with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):  # A label or an output's name may be wrong.
                tally.add(batch, eager, got)
            with steps.attempt(Stage.COMPARE, Status.FAIL_TO_RUN, "comparing the outputs"):
                skipped = comparison.lacks | (set() if comparison.same_draws else reference.random)
                if reference.loaded.is_statistical:
                    comparison.add_plainly(tally.loose_answer(batch, eager), got)
                elif not comparison.first and not looks_right(reference, eager, got, comparison.effects, skipped):
                    self._compare(answers.derive(reference, batch.name, calls, eager), got)
        comparison.notes |= dict.fromkeys(reference.loaded.data.notes())
        comparison.unchecked |= dict.fromkeys(tally.unchecked)

    def compare_draws(self) -> None:
        """For a back end that draws other random numbers than eager."""
        reference, comparison = self.reference, self.comparison
        if comparison.same_draws:
            return
        if reference.state and not self.backend.can_reset:
            comparison.unchecked["the distribution of a model that also keeps state was not compared"] = None
            return
        count = self.search.runs_within(_DRAWS_WORK, distribution.FEWEST_DRAWS, distribution.MOST_DRAWS)
        usable = [a for a in reference.answers if len(a.calls.inputs) == 1 and a.name != derived.SCALED]
        failed = {error.name for error in self.errors}
        for answer in [each for each in usable if each.name not in failed][:2]:
            with self.workspace.steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN):
                eager = distribution.draw(
                    reference, reference.loaded.module, answer.inputs, count, _nothing if reference.state else None
                )
            with self.workspace.steps.attempt(Stage.RUN, Status.FAIL_TO_RUN, f"on input '{answer.name}'"):
                with self.prepared.edits(), self.prepared.settings():
                    got = distribution.draw(
                        reference, self.prepared.call, answer.inputs, count, self._reset if reference.state else None
                    )
                wanted = {path: draws for path, draws in eager.items() if path not in comparison.lacks}
                comparison.record(answer, distribution.compare(answer, wanted, got))
        outputs = ", ".join(sorted(reference.random)[:6])
        comparison.notes[
            f"the back end draws its own random numbers, so {outputs} was compared by its "
            f"distribution over {count} draws, with a false-alarm rate below {2 * distribution.FALSE_ALARM_RATE:g}"
        ] = None

    def run_search(self) -> None:
        reference, comparison, prepared = self.reference, self.comparison, self.prepared
        has_maximum = any(bound.axis.max for bound in reference.loaded.axes) and not reference.loaded.is_statistical
        if reference.loaded.search == "off" and not has_maximum:
            return
        reset_work = _RELOAD_WORK * prepared.reloads if self.backend.can_reset else _PREPARE_WORK
        reach = Reach(
            self.backend.compiles_when_called,
            prepared.size_limits,
            prepared.frozen_lines or (),
            reset_work * bool(reference.state),
        )
        graphs = prepared.stats().get("unique_graphs", 0)
        with self.workspace.steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN, "searching for inputs"):
            for tried in self.search.inputs(reach) if self._has_more_to_find() else ():
                candidate = tried.candidate
                too_many_graphs = self.prepared.stats().get("unique_graphs", 0) - graphs >= _MOST_NEW_GRAPHS
                if too_many_graphs and not candidate.required:
                    comparison.notes[
                        f"the search stopped early, once it had caused {_MOST_NEW_GRAPHS} recompilations"
                    ] = None
                    continue
                got = self._observe(candidate.name, tried.calls, is_generated=True, is_resized=bool(candidate.sizes))
                self.workspace.steps.current = Stage.REFERENCE
                settled = {name.path for name in comparison.differences} | comparison.lacks
                settled |= set() if comparison.same_draws else _finite(reference.random, got)
                if got and not looks_right(reference, tried.seen, got, comparison.effects, settled):
                    if not candidate.extreme and self.search.orders_nan(tried.calls):
                        continue
                    answer = answers.derive(reference, candidate.name, tried.calls, tried.seen, is_generated=True)
                    answer.resized = candidate.sizes
                    comparison.add(answer, got)
                comparison.searched += 1
                comparison.count(candidate.sizes)
                if not self._has_more_to_find():
                    break
        comparison.unchecked |= self.search.unchecked
        if reference.loaded.search != "off" and not self.backend.follows_decisions:
            comparison.unchecked |= dict.fromkeys(self.search.frozen_decisions(prepared.frozen_lines))

    def _has_more_to_find(self) -> bool:
        outputs = {name.path for name in self.reference.answers[0].values if name.kind == Kind.OUTPUT}
        wrong = {name.path for name in self.comparison.differences}
        only_outputs = all(name.kind == Kind.OUTPUT for name in self.comparison.differences)
        return (
            len(self.errors) < _MOST_ERRORS
            and only_outputs
            and not (wrong and outputs - self.comparison.lacks <= wrong)
        )


def _nothing() -> None:
    pass


def _finite(paths: frozenset[str], got: Observation | None) -> set[str]:
    """Of a random output, a single draw can only show that it is finite."""
    values = {name.path: as_tensor(value) for name, value in got.values.items()} if got else {}
    return {path for path in paths if (value := values.get(path)) is not None and bool(value.isfinite().all())}
