"""Known results, and which of them holds for a case on a machine."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchparity.common.errors import UsageError
from torchparity.results import signature
from torchparity.results.plan import Environment
from torchparity.results.record import Case, Result, Stage, Status

_ARCHITECTURES = {"arm64": "aarch64", "arm": "aarch64", "amd64": "x86_64", "x86": "x86_64", "x86-64": "x86_64"}


@dataclass(frozen=True)
class Expectation:
    """A row names one case by id. An imported row names a model, and perhaps a dtype."""

    status: Status
    case_id: str = ""
    stage: Stage | None = None
    graph_breaks: int | None = None
    reason: str = ""
    imported_from: str = ""
    model: str = ""
    dtype: str = ""
    signature: str = ""
    versions: str = ""  # The row holds only for these, as in "torch<2.16 onnxruntime>=1.30".
    processor: str = ""  # The row holds only where this is part of the processor's description.

    @property
    def subject(self) -> tuple[str, str, str]:
        return (self.case_id, "", "") if self.case_id else ("", self.model, self.dtype)

    @property
    def key(self) -> tuple[str, ...]:
        return (*self.subject, self.versions, self.processor)

    def holds_in(self, environment: Environment | None) -> bool:
        if environment is None:
            return not (self.versions or self.processor)
        packages = {canonicalize_name(name): version for name, version in environment.packages.items()}
        wanted = requirements(self.versions, self.case_id)
        return all(_meets(packages.get(canonicalize_name(each.name), ""), each) for each in wanted) and (
            not self.processor or _has_processor(environment, self.processor)
        )


def requirements(text: str, where: str) -> list[Requirement]:
    """Version ranges, with a space between those of two packages."""
    try:
        found = [Requirement(part) for part in re.split(r"[\s,;]+(?=[A-Za-z])", text.strip()) if part]
    except InvalidRequirement:
        found = []
    if text.strip() and not (found and all(each.specifier for each in found)):
        raise UsageError(f"{where}: versions takes ranges such as 'torch>=2.15,<2.16', not {text!r}")
    return found


def _meets(version: str, requirement: Requirement) -> bool:
    try:  # A build from source, such as 2.17.0a0+git1234, counts as the release that it leads to.
        return Version(version).base_version in requirement.specifier
    except InvalidVersion:
        return False


def _has_processor(environment: Environment, text: str) -> bool:
    wanted = text.casefold().strip()
    if wanted.startswith("not "):
        return not _has_processor(environment, wanted.removeprefix("not "))
    facts = " ".join(str(environment.machine.get(key, "")) for key in ("platform", "cpu", "cpu_features"))
    words = [_ARCHITECTURES.get(word, word) for word in facts.casefold().split()]
    return _ARCHITECTURES.get(wanted, wanted) in " ".join(words)


class Expectations:
    def __init__(self, rows: Iterable[Expectation] = ()) -> None:
        self._rows: dict[tuple[str, str, str], dict[tuple[str, ...], Expectation]] = defaultdict(dict)
        for row in rows:
            self._rows[row.subject][row.key] = row

    def __iter__(self) -> Iterator[Expectation]:
        return (row for rows in self._rows.values() for row in rows.values())

    def __len__(self) -> int:
        return sum(map(len, self._rows.values()))

    def find(self, case: Case, environment: Environment | None = None) -> Expectation | None:
        """The most specific row for a case: by id before by model, and with conditions before without."""
        if not self._rows:
            return None
        for subject in ((case.case_id, "", ""), ("", case.model, case.dtype), ("", case.model, "")):
            if rows := [row for row in self._rows.get(subject, {}).values() if row.holds_in(environment)]:
                return max(rows, key=lambda row: bool(row.versions) + bool(row.processor))
        return None

    def about(self, cases: Iterable[Case], environment: Environment | None) -> "Expectations":
        """The rows that hold for these cases here, without their conditions."""
        found = (self.find(case, environment) for case in cases)
        return Expectations(replace(row, versions="", processor="") for row in found if row)

    def row_for(self, result: Result, environment: Environment | None) -> Expectation:
        """The row that expects this result, in place of the one that holds now. A reason that still holds is kept."""
        failed = result.status.is_failure
        new = Expectation(
            result.status,
            result.case_id,
            stage=result.stage if failed else None,
            graph_breaks=result.graph_breaks,
            reason=_generated_reason(result) if result.status != Status.PASS else "",
            signature=result.cause.signature if failed and result.cause else "",
        )
        if (old := self.find(result, environment)) is None or not old.case_id:
            return new
        is_same = (old.status, old.stage or new.stage) == (new.status, new.stage)
        keeps_reason = old.reason and is_same and not signature.news(old.signature, new.signature)
        reason = old.reason if keeps_reason else new.reason
        return replace(new, reason=reason, versions=old.versions, processor=old.processor)


def _generated_reason(result: Result) -> str:
    """A result's detail without what differs from run to run: folders and addresses."""
    detail = result.cause.finding if result.cause and result.cause.finding else result.detail
    text = re.sub(r"(?<![\w./\]])(?:/[\w.+-]+)+/([\w+-]+\.\w+)", r"\1", detail)
    return " ".join(re.sub(r"\b0x[0-9a-f]{6,}", "0x", text).split())[:300]
