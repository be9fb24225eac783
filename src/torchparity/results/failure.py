"""Turning what goes wrong inside a case into its status."""

import errno
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchparity.common.errors import describe, message_of, root_cause
from torchparity.results.record import Case, Cause, CauseKind, Result, Stage, Status

_ALLOCATION_FAILURES = ("can't allocate memory", "out of memory", "bad_alloc", "failed to allocate memory")
_EXHAUSTED = (
    errno.EMFILE,
    errno.ENFILE,
    errno.EAGAIN,
    errno.ENOMEM,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EIO,
)


class CaseFailed(Exception):
    """A case cannot go on. This is its result."""

    def __init__(self, status: Status, stage: Stage, detail: str, cause: Cause | None = None) -> None:
        super().__init__(detail)
        self.status, self.stage, self.detail, self.cause = status, stage, detail, cause

    def result(self, case: Case) -> Result:
        return case.result(self.status, self.stage, self.detail, cause=self.cause)


def cause_of(error: BaseException) -> Cause:
    cause = root_cause(error)
    kind = CauseKind.MACHINE if isinstance(cause, OSError) and cause.errno in _EXHAUSTED else CauseKind.ERROR
    return Cause(kind=kind, error_type=type(cause).__name__, message=message_of(error))


def is_out_of_memory(error: BaseException) -> bool:
    cause = root_cause(error)
    return isinstance(cause, MemoryError) or any(words in str(cause).lower() for words in _ALLOCATION_FAILURES)


class Steps:
    """Follows a case through its stages, and knows which one an exception belongs to."""

    def __init__(self, announce: Callable[[Stage, str], None] = lambda *_: None, *, verbose: bool = True) -> None:
        self.current = Stage.PLAN
        self._announce = announce
        self._verbose = verbose

    def enter(self, stage: Stage, context: str = "") -> None:
        self.current = stage
        self._announce(stage, context)

    def quiet(self) -> "Steps":
        """The same, but with no traceback in the log."""
        return Steps(self._announce, verbose=False)

    @contextmanager
    def attempt(self, stage: Stage, status: Status, context: str = "") -> Iterator[None]:
        """Enter ``stage``. Anything raised inside, ``sys.exit`` included, ends the case with ``status``."""
        self.enter(stage, context)
        try:
            yield
        except (CaseFailed, KeyboardInterrupt):
            raise
        except BaseException as error:
            if self._verbose:
                traceback.print_exc()
            detail = f"{context}: {describe(error)}" if context else describe(error)
            status = Status.OOM if is_out_of_memory(error) else status
            raise CaseFailed(status, self.current, detail, cause_of(error)) from error
