"""What a run set out to do (``plan.json``), and where it ran (``environment.json``)."""

import hashlib
import json
from typing import Any

from pydantic import Field

from torchparity.results.record import SCHEMA, Case, Record

_LATER_FACTS = ("cpu_features", "deterministic_algorithms", "cublas_workspace", "cudnn")


class Plan(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    experiment: str
    cases: list[Case]  # of all shards
    settings: dict[str, Any] = {}
    sources: dict[str, str] = {}  # hashes of the user's files
    shard: tuple[int, int] | None = None
    selected: list[str] | None = None  # the ids in this shard
    found: list[Case] = []  # cases that the results of the others gave rise to, such as the findings of `fuzz`

    @property
    def own_ids(self) -> list[str]:
        """The cases that this folder must have a result for."""
        planned = [case.case_id for case in self.cases] if self.selected is None else self.selected
        return [*planned, *(case.case_id for case in self.found)]

    @property
    def digest(self) -> str:
        """Equal for the shards of one plan."""
        content = [self.experiment, sorted(case.case_id for case in self.cases), self.settings, self.sources]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    def differences(self, other: "Plan") -> list[str]:
        """How ``other`` differs from this plan, shard aside."""
        found = [f"{name} has changed" for name in changed(self.sources, other.sources)]
        found += [f"{k}: {a!r} -> {b!r}" for k, (a, b) in changed(self.settings, other.settings).items()]
        ours, theirs = ({case.case_id for case in plan.cases} for plan in (self, other))
        for ids, verb in ((ours - theirs, "gone"), (theirs - ours, "new")):
            if ids:
                found.append(f"{len(ids)} case(s) {verb}, such as {min(ids)}")
        return found


class Environment(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    packages: dict[str, str]  # Python itself is among them
    machine: dict[str, str | int]  # platform, cpu, threads, accelerators
    seed: int = 0
    started: str = ""

    def differences(self, other: "Environment", *, machine: bool = True) -> list[str]:
        pairs = changed(self.packages, other.packages)
        if machine:
            # A fact that only one release records is no difference.
            pairs |= {
                key: pair
                for key, pair in changed(self.machine, other.machine).items()
                if all(pair) or key not in _LATER_FACTS
            }
        return [f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in pairs.items()]

    def is_compatible(self, other: "Environment") -> bool:
        """Whether the packages are the same, but for Python's patch release."""
        pairs = changed(self.packages, other.packages)
        pythons = {tuple(str(version).split(".")[:2]) for version in pairs.pop("python", ())}
        return not pairs and len(pythons) <= 1


def changed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The keys whose values differ, with both values."""
    return {key: (old.get(key), new.get(key)) for key in sorted(old | new) if old.get(key) != new.get(key)}
