"""A comparison of two runs as a Document, as JSON and on the terminal."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchparity.common.files import write_text
from torchparity.report import cases, terminal
from torchparity.report.document import Alert, Cell, Document, Section, Table, Tone, View, number, shorten
from torchparity.report.formats import actions, markdown, webpage
from torchparity.report.sections import figures
from torchparity.results import folders
from torchparity.results.comparing.compare import RED_KINDS, Change, Comparison, Kind
from torchparity.results.comparing.latency import ALPHA, FEWEST_SAMPLES, Speed, Timing
from torchparity.results.plan import changed
from torchparity.results.record import Result
from torchparity.results.store import Run

PAGE, SUMMARY, DATA = "compare.html", "compare.md", "compare.json"
FORMAT = 1
_COSTS = (Kind.GRAPH_BREAKS, Kind.COMPILE_TIME, Kind.MEMORY)
_SPEEDS = (Kind.SLOWER, Kind.FASTER)
_TERMINAL_ROWS, _CHART_CASES = 30, 40
_GPU = re.compile(r"\w+:\d+")
_ADVICE = {
    Speed.FEW: f"each run needs {FEWEST_SAMPLES} or more (--repeat), and an imported row has one",
    Speed.NOISY: "take more samples (--repeat), or use a quieter machine",
    Speed.NO_CONTROL: "eager was not timed beside them, so the change may be the machine's",
    Speed.BUSY: "other programs used the cores; time both runs again on an idle machine",
    Speed.UNLIKE: "time both runs alike",
}


def publish(comparison: Comparison, out: Path) -> None:
    document = describe(comparison)
    if not (out / DATA).is_file() or b'"green":' not in (out / DATA).read_bytes()[:100]:  # It shows them to be ours.
        folders.refuse_collisions(out, [DATA, SUMMARY, PAGE])
    write_text(out / DATA, json.dumps(_data(comparison), indent=1) + "\n")
    write_text(out / SUMMARY, markdown.render(document))
    write_text(out / PAGE, webpage.render(document))
    actions.announce(document)
    _show(document, out / PAGE)


def describe(comparison: Comparison) -> Document:
    failing = comparison.failing
    alerts = [Alert("the comparison", problem) for problem in comparison.problems]
    alerts += [Alert(c.case.case_id, f"{c.kind}: {c.message}", c.case.repeat, (i,)) for i, c in enumerate(failing)]
    rest = [change for change in comparison.changes if not comparison.fails(change)]
    environment = _environment(comparison)
    differences = (environment | _sources(comparison)).items()
    rows: list[list[Cell | str]] = [[name, *(str(side or "absent") for side in pair)] for name, pair in differences]
    sections = [
        Section("Packages, machine and sources", tables=[Table(["what", "old", "new"], rows)]),
        Section("Other changes", tables=[_changes([c for c in rest if c.kind not in (*_COSTS, *_SPEEDS)])]),
        _latency(comparison),
        Section(
            "Compile time and memory",
            "Each is measured once a run, so a change is shown and never fails.",
            [_changes([change for change in rest if change.kind in _COSTS])],
        ),
    ]
    return Document(
        title="torchparity compare",
        tally=_tally(comparison, same_environment=not environment),
        context=f"OLD {_origin(comparison.old)} · NEW {_origin(comparison.new)}",
        alerts=alerts,
        warnings=[*comparison.warnings, *_doubts(comparison)],
        sections=[section for section in sections if section],
        details=[_detail(change, comparison.new, with_log=index < 200) for index, change in enumerate(failing)],
    )


def _origin(run: Run) -> str:
    if any(result.imported for result in run.results):
        return f"{run.folder} (imported)"
    return f"{run.folder} ({run.environment.started})" if run.environment else str(run.folder)


def _environment(comparison: Comparison) -> dict[str, tuple[object, object]]:
    old, new = comparison.old.environment, comparison.new.environment
    if not (old and new):
        return {}
    before, after = ({**side.packages, **side.machine, "seed": str(side.seed)} for side in (old, new))
    return changed(before, after)


def _sources(comparison: Comparison) -> dict[str, tuple[object, object]]:
    old, new = comparison.old.plan, comparison.new.plan
    return {name: pair for name, pair in changed(old.sources, new.sources).items() if all(pair)} if old and new else {}


def _tally(comparison: Comparison, *, same_environment: bool) -> str:
    counts = Counter(change.kind for change in comparison.changes if change.kind not in _COSTS)
    changes = [f"{n:,} {kind}" + " (allowed)" * (kind in comparison.allowed) for kind, n in counts.items()]
    scope = f"{comparison.compared:,} case(s) compared"
    if comparison.outputs_compared:
        scope += f", and the reference outputs of {comparison.outputs_compared:,} model(s)"
    if same_environment and comparison.old.environment and comparison.new.environment:
        scope += "; same packages and machine"
    changes += [f"{len(comparison.problems)} problem(s) with the runs"] * bool(comparison.problems)
    return f"{', '.join(changes) or 'no regression found'}; {scope}"


def _doubts(comparison: Comparison) -> Iterator[str]:
    """What was not judged, so that a pass is not taken for more than it says."""
    counts = Counter(timing.outcome for timing in comparison.timings)
    for outcome, advice in _ADVICE.items():
        if counts[outcome]:
            yield f"{counts[outcome]:,} of {len(comparison.timings):,} timing(s) not judged, {outcome}: {advice}"
    if comparison.timings and any(name == "cpu" or _GPU.fullmatch(name) for name in _environment(comparison)):
        yield "the runs are from different processors, which may favour eager and the back end differently"
    if others := comparison.other_weights:
        names = ", ".join(list(dict.fromkeys(result.model for result in others))[:5])
        yield f"reference outputs of {len(others):,} model(s) not compared, as weights or inputs differ: {names}"


def _changes(changes: Sequence[Change]) -> Table:
    def kind(change: Change) -> Cell:
        if change.kind in RED_KINDS:
            return Cell(change.kind, tone="known", aside="allowed")
        return Cell(change.kind, tone="good" if change.kind == Kind.BETTER else "")

    return Table(["case", "change", "what"], [[c.case.case_id, kind(c), shorten(c.message, 400)] for c in changes])


def _latency(comparison: Comparison) -> Section:
    timings = sorted(comparison.timings, key=lambda timing: (timing.outcome != Speed.SLOWER, -timing.ratio))
    spell = cases.distinguish(cases.axes(timing.case) for timing in timings)
    tones: dict[Speed, Tone] = {Speed.FASTER: "good", Speed.BOTH_SLOWER: "known"}
    tones[Speed.SLOWER] = "known" if Kind.SLOWER in comparison.allowed else "bad"

    def name(case: Result) -> str:
        return f"{case.model} {spell(cases.axes(case))}".rstrip()

    def row(timing: Timing) -> list[Cell | str]:
        spread = "({:+.0%} to {:+.0%})".format(*(bound - 1 for bound in timing.interval)) if timing.interval else ""
        change = "" if timing.outcome == Speed.BUSY else Cell(f"{timing.ratio - 1:+.1%}", timing.ratio, aside=spread)
        outcome = Cell(timing.outcome, tone=tones.get(timing.outcome, ""))
        return [name(timing.case), timing.case.backend, outcome, number(timing.old_ms), number(timing.new_ms), change]

    note = (
        f"The change is the back end's time against eager's. Slower means by more than {comparison.threshold * 100:g}%,"
        f" and significant at {ALPHA:.0%} for all cases together."
    )
    if any(timing.in_turns for timing in timings):
        note += " Where the two runs took turns, the back end's times are compared directly, unless eager's changed."
    elif comparison.machine:
        note += f" Eager's time as a whole, taken as the machine's: {comparison.machine - 1:+.0%}."
    tested = [timing for timing in timings if timing.interval][:_CHART_CASES]
    bars = [figures.Bar(name(timing.case), timing.case.backend, timing.ratio, timing.interval) for timing in tested]
    views = [View("", [figures.ratios(bars, "new latency over old, with its 95% interval")])] if bars else []
    headers = ["model", "back end", "outcome", "old ms", "new ms", "change (95%)"]
    return Section("Latency", note, [Table(headers, [row(timing) for timing in timings])], views)


def _detail(change: Change, new: Run, *, with_log: bool) -> dict[str, object]:
    case = change.case
    shown: dict[str, object] = {"id": case.case_id, "status": change.kind, "tone": "bad", "repeat": case.repeat}
    shown |= {"cause": shorten(change.message, 4000), "explain": case.explain}
    if with_log and change.kind == Kind.WORSE and case.log:
        shown["logText"] = cases.log_tail(new.folder, case.log)
    return shown


def _data(comparison: Comparison) -> dict[str, object]:
    def side(run: Run) -> dict[str, object]:
        return {"path": str(run.folder), "imported": any(result.imported for result in run.results)}

    return {
        "schema": FORMAT,
        "green": comparison.passed,
        "old": side(comparison.old),
        "new": side(comparison.new),
        "compared": comparison.compared,
        "environment": _environment(comparison),
        "machine_ratio": comparison.machine,
        "problems": comparison.problems,
        "warnings": [*comparison.warnings, *_doubts(comparison)],
        "changes": [
            {"case_id": change.case.case_id, "kind": change.kind, "red": comparison.fails(change)}
            | {"message": change.message}
            for change in comparison.changes
        ],
        "timings": [
            {"case_id": timing.case.case_id} | {name: value for name, value in vars(timing).items() if name != "case"}
            for timing in comparison.timings
        ],
    }


def _show(document: Document, page: Path) -> None:
    terminal.say(document.context, "dim")
    for section in document.sections:
        terminal.say()
        terminal.say(section.title, "bold")
        if section.note:
            terminal.say(section.note, "dim")
        for table in section.tables:
            terminal.show_table(Table(table.headers, table.rows[:_TERMINAL_ROWS]), left=3, width=400)
            _more(len(table.rows))
    for alert in document.alerts[:_TERMINAL_ROWS]:
        terminal.say()
        terminal.say(alert.subject, "bold red")
        terminal.say(f"  what:    {alert.message}")
        if alert.command:
            terminal.say(f"  repeat:  {alert.command}")
    _more(len(document.alerts))
    terminal.say()
    for warning in document.warnings[:_TERMINAL_ROWS]:
        terminal.say(warning, "yellow")
    terminal.say(f"{document.verdict}: {document.tally}", "bold red" if document.alerts else "bold green")
    terminal.say(f"report: {page}")


def _more(total: int) -> None:
    if total > _TERMINAL_ROWS:
        terminal.say(f"... and {total - _TERMINAL_ROWS:,} more, all in the report")
