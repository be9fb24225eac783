"""A run on the terminal: progress while it goes, then a table and the verdict."""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from torchparity.report import advice, cases, document
from torchparity.report.document import Cell, shorten, text_of
from torchparity.report.sections import quality, ranking
from torchparity.results.gate import Finding, Gate
from torchparity.results.record import Activity, Result, Stage, Status
from torchparity.results.store import Run

MAX_ROWS, MAX_FINDINGS = 200, 30
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_MOST_WITH_EXAMPLES = 4
_LOG_SECONDS = 20
_DOING = {
    Stage.PLAN: "starting",
    Stage.LOAD: "loading the model",
    Stage.PREDICT: "predicting memory",
    Stage.EAGER: "running in eager",
    Stage.REFERENCE: "computing the reference",
    Stage.EXPORT: "exporting",
    Stage.SESSION: "loading the export",
    Stage.COMPILE: "compiling",
    Stage.RUN: "running",
    Stage.TRAIN: "training",
    Stage.COMPARE: "comparing",
    Stage.TIMING: "timing",
}
_STYLES = {"bad": "red", "good": "green", "known": "yellow"}
_UNBOUNDED = 10_000
_HEADERS = (
    "model", "back end", "", "status", "sensitivity", "inputs", "sizes", "build s", "eager ms", "back end ms",
    "speed-up (95%)", "eager MB", "back end MB",
)  # fmt: skip


def plain(text: object, style: str = "") -> Text:
    """Text that neither rich, a terminal nor the log of GitHub Actions will take for a command."""
    line = _CONTROL.sub(" ", str(text))
    if os.environ.get("GITHUB_ACTIONS"):
        line = re.sub(r"^(\s*):(?=:)", "\\1:\u200b", line).replace("##[", "##\u200b[")
    return Text(line, style=style)


def console(*, errors: bool = False) -> Console:
    stream = sys.stderr if errors else sys.stdout
    return Console(file=stream, highlight=False, width=None if stream.isatty() else _UNBOUNDED)


def say(text: object = "", style: str = "", *, errors: bool = False) -> None:
    console(errors=errors).print(plain(text, style), soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Iterable[object]], *, left: int = 1) -> None:
    """Print a table whose first ``left`` columns are text. Columns that stay empty are left out."""
    body = [[cell if isinstance(cell, Text) else plain("" if cell is None else cell) for cell in row] for row in rows]
    used = [index for index in range(len(headers)) if any(row[index].plain for row in body)]
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index in used:
        grid.add_column(headers[index], justify="left" if index < left else "right", overflow="fold")
    for row in body:
        grid.add_row(*(row[index] for index in used))
    console().print(grid)


def show_table(shown: document.Table, *, left: int | None = None, width: int = 70) -> None:
    """A table of a report, with its colours, and each cell cut to ``width``."""

    def text(cell: Cell | str) -> Text:
        return plain(shorten(text_of(cell), width), "" if isinstance(cell, str) else _STYLES.get(cell.tone, ""))

    table(shown.headers, [map(text, row) for row in shown.rows], left=left or len(shown.headers))


def status_text(status: Status, known: bool = False) -> Text:
    style = "green" if status == Status.PASS else "red" if status.is_failure and not known else "yellow"
    return plain(f"{status} (known)" if known else status, style)


class Progress:
    """A line for each result. What is running is shown live on a terminal, and now and then in a log."""

    def __init__(self) -> None:
        self._console = console(errors=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._done = self._total = 0
        self._shown: list[str] = []
        self._logged_at = time.monotonic()

    def note(self, message: str) -> None:
        self._console.print(plain(message, "yellow"), soft_wrap=True)

    def started(self, run: Run, remaining: int) -> None:
        self._done, self._total = len(run.results), len(run.results) + remaining
        self._console.print(plain(f"running {remaining} case(s) into {run.folder}"), soft_wrap=True)
        if self._console.is_terminal:
            self._live.start()

    def activity(self, current: list[Activity]) -> None:
        lines = [
            f"  {case.model}, {case.backend}: {_DOING[stage]}{_input_count(*inputs)}, {int(seconds)} s so far"
            + (context and f" ({shorten(context, 50)})")
            for case, stage, context, seconds, inputs in current
        ]
        if self._live.is_started and lines != self._shown:
            self._shown = lines
            self._live.update(Text("\n").join(plain(line, "dim") for line in lines), refresh=True)
        elif not self._live.is_started and time.monotonic() - self._logged_at >= _LOG_SECONDS:
            slow = [line for line, each in zip(lines, current, strict=True) if each.seconds >= _LOG_SECONDS]
            self._logged_at = time.monotonic() if slow else self._logged_at
            for line in slow:
                self._console.print(plain(f"still running: {line.strip()}"), soft_wrap=True)

    def result(self, result: Result) -> None:
        self._done += 1
        count = f"[{self._done:>{len(str(self._total))}}/{self._total}] "
        line = Text.assemble(count, status_text(result.status), plain(f" {result.case_id} ({result.seconds:.1f} s)"))
        self._console.print(line, soft_wrap=True)

    def close(self) -> None:
        if self._live.is_started:
            self._live.stop()


def _input_count(number: int, known: int) -> str:
    """The search and the data add inputs as they go, so their total is not known."""
    if not number:
        return ""
    return f", input {number} of at least {known}" if number <= known else f", input {number}"


def parity_table(run: Run, gate: Gate) -> None:
    """A row for each model and back end, with its accuracy and performance cases side by side."""
    if len(run.results) > 2 * MAX_ROWS:
        return
    pairs: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in run.results:
        pairs[result.suite or "", result.model, result.backend, *cases.axes(result)].append(result)
    if len(pairs) > MAX_ROWS:
        return
    common = set.intersection(*(set(key[3:]) for key in pairs)) if pairs else set()
    rows = []
    for (_, model, backend, *axes), results in pairs.items():
        results = [result for result in results if result.status != Status.SKIPPED] or results
        worst = next((result for result in results if result.status != Status.PASS), results[-1])
        accuracy, compiled = worst.accuracy, worst.compilation
        timed = worst.performance if worst.status == Status.PASS else None
        sensitivity = accuracy.sensitivity if accuracy and worst.status == Status.PASS else None
        row: list[object] = [model, backend, " ".join(axis for axis in axes if axis not in common)]
        row += [status_text(worst.status, worst.case_id in gate.known_failures)]
        row += ["" if sensitivity is None else f"{sensitivity:.0e}" if sensitivity else "exact"]
        passed = accuracy if worst.status == Status.PASS else None
        row += [cases.input_count(passed), cases.tried_sizes(passed)] if passed else ["", ""]
        row += [f"{compiled.seconds:.1f}" if compiled else ""]
        if timed and timed.speedup:
            interval = " ({:.2f}-{:.2f})".format(*timed.speedup_interval) if timed.speedup_interval else ""
            peaks = [
                f"{peak / 1e6:.{0 if peak > 1e7 else 2}f}"
                for peak in (timed.eager_peak_bytes, timed.backend_peak_bytes)
                if peak
            ]
            row += [
                f"{timed.eager_ms:.4g}",
                f"{timed.backend_ms:.4g}",
                f"{timed.speedup:.2f}x{interval}",
                *(peaks if len(peaks) == 2 else []),
            ]
        rows.append(row + [""] * (len(_HEADERS) - len(row)))
    say()
    say(" ".join(axis for axis in next(iter(pairs), ())[3:] if axis in common), "dim")
    table(_HEADERS, rows, left=4)
    entries = cases.entries(run, gate)
    examples = [quality.worst_examples(entries)] if len(pairs) <= _MOST_WITH_EXAMPLES else []
    for section in (quality.quality(entries), *examples, quality.generation(entries), ranking.ranking(entries)):
        for each in section.tables:
            say()
            show_table(each)
    for line in dict.fromkeys(f"{r.model}, {r.backend}: {line}" for r in run.results for line in cases.caveats(r)):
        say(line, "dim")


def _finding(finding: Finding, folder: Path) -> None:
    say()
    say(finding.case_id or finding.message, "bold red")
    if finding.case_id:
        say(f"  what:    {finding.message}")
    if result := finding.result:
        for label, text in (
            ("fix", advice.for_result(result)),
            ("log", result.log and folder / result.log),
            ("repeat", result.repeat),
            ("explain", result.explain),
        ):
            if text:
                say(f"  {label + ':':<8} {text}")


def verdict(run: Run, gate: Gate, report: Path) -> None:
    for warning in [*run.warnings, *cases.unchecked_lines(run)[:MAX_FINDINGS]]:
        say(warning, "yellow")
    known = [result for result in run.results if result.case_id in gate.known_failures]
    for result in known if len(known) <= MAX_FINDINGS else ():
        reason = gate.known_failures[result.case_id].reason
        recorded = f" (recorded: {reason})" if reason and reason not in result.detail else ""
        say(f"known in {result.model}, {result.backend}: {shorten(result.detail, 200)}{recorded}", "dim")
    distinct = {finding.cause: finding for finding in reversed(gate.findings)}
    findings = list(reversed(distinct.values()))
    for finding in findings[:MAX_FINDINGS]:
        _finding(finding, run.folder)
    if len(findings) > MAX_FINDINGS:
        say(f"... and {len(findings) - MAX_FINDINGS} more, all in the report")
    say()
    say(
        f"{'PASSED' if gate.passed else 'FAILED'}: {cases.tally(run, gate)}",
        "bold green" if gate.passed else "bold red",
    )
    say(f"report: {report}")
