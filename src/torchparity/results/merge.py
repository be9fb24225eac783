"""Joining shards into one run."""

import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torchparity.common.errors import UsageError
from torchparity.results import folders, gate, provenance
from torchparity.results.expectations import Expectations
from torchparity.results.payloads import FuzzData
from torchparity.results.record import Result
from torchparity.results.store import Run

_LOG = re.compile(rf"{folders.LOGS}/[\w.-]*-[0-9a-f]{{8}}\.log")
_FINDING = re.compile(rf"({folders.FINDINGS}|{folders.REPRODUCERS}|{folders.WORKAROUNDS}/[\w-]+)/[\w-]+\.(py|md|pt)")


def merge(shards: Sequence[Run], out: Path) -> Run:
    """One run that answers to the shards' whole plan. What does not fit becomes its problems."""
    for shard in shards:
        if shard.plan is None or shard.environment is None:
            raise UsageError(f"{shard.folder} lacks {folders.PLAN} or {folders.ENVIRONMENT}, so it cannot be merged")
    first = shards[0]
    assert first.plan and first.environment
    merged = Run(out, first.plan.model_copy(update={"shard": None, "selected": None}), first.environment, [])
    for shard in shards:
        assert shard.plan and shard.environment
        whole = shard.plan.model_copy(update={"shard": None, "selected": None})
        if whole != merged.plan and whole.digest != first.plan.digest:  # The first test is the quick one.
            how = "; ".join(first.plan.differences(shard.plan)) or "another experiment"
            merged.problems.append(f"{shard.folder} has another plan than {first.folder}: {how}")
        if versions := first.environment.differences(shard.environment, machine=False):
            # Hosted runners differ in Python's patch release from one job to the next.
            notes = merged.warnings if first.environment.is_compatible(shard.environment) else merged.problems
            notes.append(f"{shard.folder} has other packages than {first.folder}: {'; '.join(versions)}")
        merged.results += shard.results
        merged.problems += filter(None, [*shard.problems, shard.outdated])
        merged.warnings += shard.warnings
    _join_found(shards, merged)
    _compare_sources(shards, merged)
    merged.problems += _uneven(Counter(s.plan.shard for s in shards if s.plan and s.plan.shard))
    merged.sort()
    return merged


def join(runs: Sequence[Run], out: Path) -> Run:
    """One run that answers to several plans. Each plan may come in shards, and no case may be in two plans."""
    by_plan: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_plan[run.plan.digest if run.plan else ""].append(run)
    parts = [merge(shards, shards[0].folder) for shards in by_plan.values()]
    plans = [part.plan for part in parts if part.plan]
    if len(experiments := sorted({plan.experiment for plan in plans})) > 1:
        raise UsageError(f"--join takes runs of one command, and these are of {' and '.join(experiments)}")
    cases = {case.case_id: case for plan in plans for case in plan.cases}
    sources = {name: value for plan in plans for name, value in plan.sources.items()}
    settings = plans[0].settings
    if any(plan.settings != settings for plan in plans):
        settings = {"joined": [plan.settings for plan in plans]}
    whole = {"cases": list(cases.values()), "sources": sources, "settings": settings}
    for part, plan in zip(parts, plans, strict=True):
        stale = [name for name, value in plan.sources.items() if value != sources[name]]
        part.problems += [f"{name} differs between the runs" for name in stale]
        part.plan = plan.model_copy(update=whole)
    return merge(parts, out)


def _join_found(shards: Sequence[Run], merged: Run) -> None:
    """Two shards of ``fuzz`` may find one cause. The first one's result stands for both."""
    assert merged.plan
    if not (found := {case.case_id: case for shard in reversed(shards) if shard.plan for case in shard.plan.found}):
        return
    merged.plan = merged.plan.model_copy(update={"found": list(found.values())})
    firsts: dict[str, Result] = {}
    for result in (result for result in merged.results if result.case_id in found):
        if (first := firsts.setdefault(result.case_id, result)) is not result:
            total = FuzzData(count=FuzzData.of(first).count + FuzzData.of(result).count)
            firsts[result.case_id] = first.model_copy(update={"data": first.data.updated(total)})
    merged.results = [*(result for result in merged.results if result.case_id not in found), *firsts.values()]


def _compare_sources(shards: Sequence[Run], merged: Run) -> None:
    processors: dict[str, dict[str, set[object]]] = defaultdict(lambda: defaultdict(set))  # by source and hash
    for shard in shards:
        for name, value in {pair for result in shard.results for pair in result.sources.items()}:
            processors[name][value].add(shard.environment and shard.environment.machine.get("cpu"))
    for name, by_hash in sorted(processors.items()):
        if len(by_hash) > 1:
            seen = [processor for group in by_hash.values() for processor in group]
            # Weights that are computed, and not read from a file, may round differently on another processor.
            excused = name.startswith(provenance.MODEL) and len(seen) == len(set(seen))
            why = ", perhaps only because their processors do" if excused else ""
            (merged.warnings if excused else merged.problems).append(f"{name} differs between the shards{why}")


def _uneven(present: Counter[tuple[int, int]]) -> list[str]:
    totals = sorted({total for _, total in present})
    if len(totals) > 1:
        return [f"the shards come from different splits: into {' and '.join(map(str, totals))}"]
    return [
        f"shard {index}/{total} " + ("is missing" if count == 0 else f"was given {count} times")
        for total in totals
        for index in range(1, total + 1)
        if (count := present[index, total]) != 1
    ]


def gather(shards: Sequence[Run], out: Path) -> Expectations:
    """Copy the shards' logs and findings to ``out``, and return the expectations that they ran with."""
    (out / folders.LOGS).mkdir(exist_ok=True)
    for shard in shards:
        for name in (result.log for result in shard.results if result.log and _LOG.fullmatch(result.log)):
            with suppress(FileNotFoundError):  # As strings: making a Path takes longer than the link does.
                _link_or_copy(f"{shard.folder}/{name}", f"{out}/{name}")
    for shard in reversed(shards):
        names = [
            name for result in shard.results for name in FuzzData.of(result).files.values() if _FINDING.fullmatch(name)
        ]
        for name in (name for name in names if (shard.folder / name).is_file()):
            folders.claim(out, [name])
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(shard.folder / name, out / name)
    return Expectations(row for shard in shards for row in gate.stored_expectations(shard))


def _link_or_copy(source: str, copy: str) -> None:
    """A finished case's log never changes, and a link costs a small part of a copy."""
    try:
        os.link(source, copy)
    except OSError:  # Another file system, or a doubled case
        Path(copy).unlink(missing_ok=True)
        shutil.copyfile(source, copy)
