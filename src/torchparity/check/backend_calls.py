"""Calling a prepared back end, each time from its start state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torchparity.backends.base import BaseBackend
from torchparity.backends.diagnosis import unsupported
from torchparity.backends.protocol import OutOfBounds, Prepared
from torchparity.backends.torch.recompiles import Recompiles
from torchparity.calls.emulation import Emulation
from torchparity.calls.observe import Observation
from torchparity.calls.trial import EXAMPLE, Trial
from torchparity.check.workspace import Workspace
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.comparisons.reference.reference import Reference
from torchparity.models.decoding import Decoder
from torchparity.probes.base import Reach
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Stage, Status

_RELOAD_WORK, _PREPARE_WORK = 5e7, 4e8  # in the units of `Watch.work`


@dataclass
class BackendCalls:
    reference: Reference
    backend: BaseBackend
    prepared: Prepared
    prepare_again: Callable[[], Prepared]
    workspace: Workspace
    errors: list[Conclusion] = field(default_factory=list)
    refusals: list[Conclusion] = field(default_factory=list)  # errors on inputs that it need not take
    first_call_seconds: float = 0.0  # where that call compiles
    recompiles: Recompiles = field(default_factory=Recompiles)
    _is_used: bool = False

    @property
    def can_reset(self) -> bool:
        """A user's own object may keep copies of the state, which only preparing it again puts back."""
        return self.backend.compiles_when_called or not self.backend.may_edit_model

    @property
    def has_default(self) -> bool:
        return self.prepared.default_call is not None

    @property
    def emulation(self) -> Emulation:
        return self.prepared.emulation

    @property
    def is_emulated(self) -> bool:
        return self.prepared.is_emulated

    def reach(self) -> Reach:
        reset_work = _RELOAD_WORK * bool(self.prepared.reload) if self.can_reset else _PREPARE_WORK
        return Reach(
            recompiles=self.backend.compiles_when_called,
            is_handwritten=self.backend.is_handwritten,
            follows_decisions=self.prepared.frozen_lines == (),
            size_limits=self.prepared.size_limits,
            frozen_lines=self.prepared.frozen_lines,
            traced_lines=self.prepared.traced_lines,
            reset_work=reset_work if self.reference.state else 0,
        )

    def reset(self) -> None:
        """Return the back end's own copy of the model's state to the start."""
        if self._is_used and self.reference.state and not self.can_reset:
            self.prepared = self.prepare_again()
        elif self._is_used and self.prepared.reload and (self.reference.writes_to_buffers or self.reference.state):
            self.prepared.reload()
        self._is_used = True

    @contextmanager
    def running(self, *, default: bool = False) -> Iterator[Callable[..., Any]]:
        self.reset()
        with self.prepared.settings(), self.prepared.guards():
            yield self.prepared.default_call if default and self.prepared.default_call else self.prepared.call

    def observe(self, trial: Trial) -> Observation | None:
        """None where the back end raised. The check then goes on, so that a known failure does not hide another."""
        workspace, is_example = self.workspace, trial.name == EXAMPLE
        compiling = self.backend.compiles_when_called and is_example
        stage, context = Stage.COMPILE if compiling else Stage.RUN, "" if is_example else f"on input '{trial.name}'"
        is_users_own = not trial.proposal.is_generated or bool(trial.proposal.sizes)
        is_users_own &= not self.reference.loaded.samples  # Those of an operator are ours, packed into one function.
        counting = self.recompiles.counting() if self.backend.compiles_when_called and is_users_own else nullcontext()
        try:
            with workspace.steps.attempt(stage, Status.FAIL_TO_RUN, context), self.running() as call, counting:
                workspace.steps.current, start = stage, workspace.clock()
                got = self.reference.observe(workspace.wrap_call(trial.name, trial.calls, call), trial.calls)
        except CaseFailed as failure:
            if isinstance(self.prepared.call, Decoder):
                failure.detail = f"at step {self.prepared.call.step_number}{' ' if context else ': '}{failure.detail}"
            if is_example or failure.status != Status.FAIL_TO_RUN:
                raise
            is_out_of_bounds = failure.cause and failure.cause.error_type == OutOfBounds.__name__
            message = failure.cause.message if failure.cause else failure.detail
            is_refusal = trial.proposal.may_be_refused and self.prepared.is_refusal(message)
            if is_out_of_bounds or not is_refusal:
                self.errors.append(Conclusion.of(with_missing_operator(failure), trial))
            elif not self.refusals:
                reason = f"it refuses another size, which the model takes: {failure.detail}"
                self.refusals.append(Conclusion("other sizes", Finding.LEFT_OUT, reason))
            return None
        if compiling:
            self.first_call_seconds += workspace.clock() - start
        return got


def with_missing_operator(failure: CaseFailed) -> CaseFailed:
    """Its cause then says what the back end lacks, if the error is about an unsupported operator."""
    if failure.cause:
        lacking = unsupported(failure.cause.message, failure.cause.error_type)
        failure.cause = failure.cause.model_copy(update={"lacking": lacking})
    return failure
