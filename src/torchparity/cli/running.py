"""What every command that runs cases does around its experiment: list or run, gate, report."""

import pkgutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchparity.cli.command import RunFlags
from torchparity.common.errors import UsageError
from torchparity.report import publish, terminal
from torchparity.results import expectations_file, folders, gate
from torchparity.results.expectations import Expectations
from torchparity.results.plan import Plan
from torchparity.results.record import CauseKind, Result, Status
from torchparity.results.store import Run
from torchparity.runner import execute
from torchparity.runner.jobs import Experiment, RunOptions, parse_shard

# For each experiment, after a run or a merge: the module that writes its own tables, if it has any, with
# `file_names(cases)` and `write_all(run)`; and the function (Run, Gate) -> None that shows it on the terminal.
_PRESENTERS: dict[str, tuple[str | None, str]] = {
    "check": ("results.pytorch.pytorch_csv", "report.terminal:parity_table"),
    "bench": ("results.pytorch.pytorch_csv", "report.terminal:parity_table"),
    "sweep": ("report.sections.sweep", "report.sections.sweep:show"),
    "finetune": (None, "report.sections.training:show_finetune"),
    "amp": (None, "report.sections.training:show_amp"),
    "fuzz": (None, "report.sections.fuzz:show"),
}


def _presenters(plan: Plan | None) -> list[Any]:
    names = _PRESENTERS.get(plan.experiment if plan else "", (None, None))
    return [name and pkgutil.resolve_name(f"torchparity.{name}") for name in names]


def refuse_collisions(out: Path, plan: Plan, gating: "Gating") -> None:
    """Before any work: a run must not replace a file of the user's, or one that it reads."""
    tables, _ = _presenters(plan)
    names = [*folders.RUN_FILES, *folders.REPORTS, *(tables.file_names(plan.cases) if tables else [])]
    folders.refuse_collisions(out, names, [*map(Path, plan.sources), *filter(None, [gating.file])])


@dataclass(frozen=True)
class Gating:
    """Where the known results come from."""

    file: Path | None = None
    update: bool = False
    configured: Expectations = field(default_factory=Expectations)
    record_load_failures: bool = False

    @classmethod
    def of(cls, flags: RunFlags, configured: Expectations) -> "Gating":
        return cls(flags.expected, flags.update_expected, configured, flags.record_load_failures)

    def read(self) -> Expectations:
        if self.record_load_failures and not self.update:
            raise UsageError("--record-load-failures goes with --update-expected")
        if self.update and self.file is None:
            raise UsageError("--update-expected needs --expected FILE")
        if self.file is None or (self.update and not self.file.exists()):
            return self.configured
        return Expectations([*self.configured, *expectations_file.read(self.file)])


def run_options(flags: RunFlags, *, append: bool = False) -> RunOptions:
    assert flags.out
    if not flags.timeout > 0:
        raise UsageError(f"--timeout takes a number of seconds above 0, not {flags.timeout}")
    shard = None if flags.shard is None else parse_shard(flags.shard)
    return RunOptions(
        flags.out, flags.jobs, flags.threads, flags.timeout, flags.resume, shard, append, flags.take_turns
    )


def run(
    experiment: Experiment,
    flags: RunFlags,
    *,
    append: bool = False,
    on_result: Callable[[Result], None] = lambda result: None,
) -> int:
    """Returns the exit code."""
    options = run_options(flags, append=append)
    gating = Gating.of(flags, experiment.expectations)
    plan = execute.make_plan(experiment, options.shard)
    experiment = replace(experiment, expectations=gating.read())  # A bad file is refused before any work.
    if flags.list_cases:
        print("".join(f"{terminal.plain(case_id).plain}\n" for case_id in plan.own_ids), end="")
        return 0
    refuse_collisions(options.out, plan, gating)
    with folders.locked(options.out):
        with closing(terminal.Progress()) as progress:
            finished = execute.execute(experiment, options, progress, on_result)
        return conclude(finished, gating)


def _update(finished: Run, file: Path, record_load_failures: bool) -> None:
    """A broken set-up or an accident of the machine is nothing to expect again."""
    recorded = []
    for result in finished.results:
        if result.status == Status.MODEL_FAIL_TO_LOAD and not record_load_failures:
            terminal.say(f"not recorded: {result.case_id} did not load; --record-load-failures records that", "yellow")
        elif result.cause and result.cause.kind == CauseKind.MACHINE:
            terminal.say(f"not recorded: {result.case_id} was ended by the machine; run it again", "yellow")
        else:
            recorded.append(result)
    if backup := expectations_file.update(file, recorded, finished.environment):
        terminal.say(f"converted {file} to torchparity's format; the original is {backup}")
    terminal.say(f"updated {len(recorded)} row(s) of {file}")


def conclude(finished: Run, gating: Gating) -> int:
    """Gate a run, write its reports and print its verdict. Returns the exit code."""
    if gating.update and gating.file:
        _update(finished, gating.file, gating.record_load_failures)
    known = gate.store_expectations(finished, gating.read())
    verdict = gate.judge(finished, known)
    tables, show = _presenters(finished.plan)
    if tables:
        tables.write_all(finished)
    report = publish.publish(finished, verdict)
    if show:
        show(finished, verdict)
    terminal.verdict(finished, verdict, report)
    return verdict.exit_code
