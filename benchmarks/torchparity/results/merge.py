"""Joining shards into one run."""

import glob
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from torchparity.errors import UsageError
from torchparity.results import gate, store
from torchparity.results.expectations import Expectations
from torchparity.results.store import Run


def merge(shards: Sequence[Run], out: Path) -> Run:
    """One run that answers to the shards' whole plan. What does not fit becomes its problems."""
    for shard in shards:
        if shard.plan is None or shard.environment is None:
            raise UsageError(f"{shard.folder} lacks {store.PLAN} or {store.ENVIRONMENT}, so it cannot be merged")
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
            merged.problems.append(f"{shard.folder} has other packages than {first.folder}: {'; '.join(versions)}")
        merged.results += shard.results
        merged.problems += shard.problems
        merged.warnings += shard.warnings
    hashes = Counter(name for name, _ in {pair for result in merged.results for pair in result.sources.items()})
    merged.problems += [f"{name} differs between the shards" for name, count in sorted(hashes.items()) if count > 1]
    merged.problems += _uneven(Counter(s.plan.shard for s in shards if s.plan and s.plan.shard))
    merged.sort()
    return merged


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
    """Copy the shards' logs to ``out``, and return the expectations that they ran with."""
    (out / "logs").mkdir(exist_ok=True)
    for logs in (shard.folder / "logs" for shard in shards):
        # As strings: making a Path takes longer than the link does.
        for name in glob.iglob("*.log", root_dir=logs):  # noqa: PTH207
            _link_or_copy(f"{logs}/{name}", f"{out}/logs/{name}")
    return Expectations(row for shard in shards for row in gate.stored_expectations(shard))


def _link_or_copy(source: str, copy: str) -> None:
    """A finished case's log never changes, and a link costs a small part of a copy."""
    try:
        os.link(source, copy)
    except OSError:  # Another file system, or a doubled case
        Path(copy).unlink(missing_ok=True)
        shutil.copyfile(source, copy)
