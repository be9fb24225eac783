"""What every command that runs cases does around its experiment: list or run, gate, report."""

import pkgutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from torchparity.cli.command import RunFlags
from torchparity.errors import UsageError
from torchparity.report import publish, terminal
from torchparity.results import expectations, gate, store
from torchparity.results.expectations import Expectations
from torchparity.results.payloads import CheckData
from torchparity.results.record import Result
from torchparity.results.store import Run
from torchparity.runner import execute
from torchparity.runner.jobs import Experiment, RunOptions, parse_shard

# For each experiment, after a run or a merge: the function (Run) -> list[Path] that writes its own
# tables, if it has any, and the function (Run, Gate) -> None that shows it on the terminal.
_PRESENTERS: dict[str, tuple[str | None, str]] = {
    "check": ("results.pytorch_csv:write_all", "report.terminal:parity_table"),
    "bench": ("results.pytorch_csv:write_all", "report.terminal:parity_table"),
    "sweep": ("report.sweep:write_csv", "report.sweep:show"),
    "finetune": (None, "report.training:show_finetune"),
    "amp": (None, "report.training:show_amp"),
}


@dataclass(frozen=True)
class Gating:
    """Where the known results come from."""

    file: Path | None = None
    update: bool = False
    configured: Expectations = field(default_factory=Expectations)

    def read(self) -> Expectations:
        if self.update and self.file is None:
            raise UsageError("--update-expected needs --expected FILE")
        if self.file is None or (self.update and not self.file.exists()):
            return self.configured
        return Expectations([*self.configured, *expectations.read(self.file)])


def run_options(flags: RunFlags, *, append: bool = False) -> RunOptions:
    assert flags.out
    if not flags.timeout > 0:
        raise UsageError(f"--timeout takes a number of seconds above 0, not {flags.timeout}")
    shard = None if flags.shard is None else parse_shard(flags.shard)
    return RunOptions(flags.out, flags.jobs, flags.threads, flags.timeout, flags.resume, shard, append)


def run(
    experiment: Experiment,
    flags: RunFlags,
    *,
    append: bool = False,
    on_result: Callable[[Result], None] = lambda result: None,
) -> int:
    """Returns the exit code."""
    options = run_options(flags, append=append)
    gating = Gating(flags.expected, flags.update_expected, experiment.expectations)
    plan = execute.make_plan(experiment, options.shard)
    gating.read()  # A bad file is refused before any work.
    if flags.list_cases:
        print("".join(f"{terminal.plain(case_id).plain}\n" for case_id in plan.own_ids), end="")
        return 0
    with store.locked(options.out):
        with closing(terminal.Progress()) as progress:
            finished = execute.execute(experiment, options, progress, on_result)
        return conclude(finished, gating)


def conclude(finished: Run, gating: Gating) -> int:
    """Gate a run, write its reports and print its verdict. Returns the exit code."""
    if gating.update and gating.file:
        if backup := expectations.update(gating.file, finished.results):
            terminal.say(f"converted {gating.file} to torchparity's format; the original is {backup}")
        terminal.say(f"updated {len(finished.results)} row(s) of {gating.file}")
    known = gating.read().about(finished.results)
    if len(known):  # Kept with the results, so that `report` and `merge` reach the same verdict.
        known.write(finished.folder / store.EXPECTED)
    else:
        (finished.folder / store.EXPECTED).unlink(missing_ok=True)
    if (exports := finished.folder / store.EXPORTS).is_dir() and any(CheckData.of(r).exports for r in finished.results):
        store.claim(finished.folder, [exports])
    verdict = gate.judge(finished, known)
    write_tables, show = _PRESENTERS.get(finished.plan.experiment if finished.plan else "", (None, None))
    if write_tables:
        store.claim(finished.folder, pkgutil.resolve_name(f"torchparity.{write_tables}")(finished))
    report = publish.publish(finished, verdict)
    if show:
        pkgutil.resolve_name(f"torchparity.{show}")(finished, verdict)
    terminal.verdict(finished, verdict, report)
    return verdict.exit_code
