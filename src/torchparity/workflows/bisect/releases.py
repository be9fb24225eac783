"""The search among releases, and the contents of ``bisect.json``."""

from collections.abc import Callable, Sequence

from pydantic import Field

from torchparity.common.errors import UsageError
from torchparity.results.record import Record, Stage, Status

FILE = "bisect.json"


class Tried(Record):
    version: str
    status: Status | None = None  # None for a release that could not be tried
    stage: Stage | None = None
    detail: str = ""
    overlay: dict[str, str] = {}  # every package that differed from the environment
    results: str | None = None  # the run's folder

    @property
    def summary(self) -> str:
        return f"{self.status}{': ' if self.detail else ''}{self.detail}" if self.status else self.detail


class Change(Record):
    """``last_good`` and ``first_bad`` are as seen going from ``--good`` to ``--bad``, whichever is older."""

    last_good: Tried
    first_bad: Tried
    undecided: list[str]  # releases between the two that are like neither end


class Bisection(Record):
    schema_version: int = Field(default=1, alias="schema")
    case_id: str
    package: str
    good: str
    bad: str
    last_good: str | None = None
    first_bad: str | None = None
    undecided: list[str] = []
    tried: list[Tried] = []


def search(versions: Sequence[str], attempt: Callable[[str], Tried]) -> Change:
    """``versions`` runs from the good end to the bad one.

    Example:
        >>> status = lambda version: Status.PASS if version < "3" else Status.CRASH
        >>> search("12345", lambda version: Tried(version=version, status=status(version))).first_bad.version
        '3'
    """
    ends = []
    for flag, version in (("--good", versions[0]), ("--bad", versions[-1])):
        ends.append(attempt(version))
        if ends[-1].status is None:
            raise UsageError(f"{flag} {version} {ends[-1].detail}")
    good, bad = ends
    if good.status == bad.status:
        raise UsageError(f"the status is {good.status} at both {good.version} and {bad.version}: nothing to bisect")
    low, high, passed_over = 0, len(versions) - 1, set[int]()
    while left := [index for index in range(low + 1, high) if index not in passed_over]:
        middle = left[len(left) // 2]
        tried = attempt(versions[middle])
        if tried.status == good.status:
            low, good = middle, tried
        elif tried.status == bad.status:
            high, bad = middle, tried
        else:
            passed_over.add(middle)
    return Change(last_good=good, first_bad=bad, undecided=list(versions[low + 1 : high]))
