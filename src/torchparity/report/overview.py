"""The Document of a run: its verdict, what needs attention, and which case ended how."""

from collections import Counter
from collections.abc import Sequence

from torchparity.models.suites import registry as suites
from torchparity.report import cases
from torchparity.report.cases import UNSUPPORTED, Entry
from torchparity.report.document import SEVERITY, Alert, Cell, Document, Section, Table, Tone, count, shorten
from torchparity.report.sections import fuzz, measurements, quality, ranking
from torchparity.results.gate import Gate
from torchparity.results.plan import Environment
from torchparity.results.record import Status
from torchparity.results.store import Run

_HEADLINE_PACKAGES = ("torch", "onnxruntime", "onnxscript")
_MOST_COLUMNS = 24
_SUPPORT_NOTE = (
    "Unsupported: the back end has no translation or kernel. fail_accuracy: it runs, and the result is wrong."
)


def describe(run: Run, gate: Gate) -> Document:
    entries = cases.entries(run, gate)
    by_item = cases.grouped(entries, lambda case: suites.item_of(case.suite))
    models = by_item.pop(suites.Suite.item, [])
    experiment = run.plan.experiment if run.plan else next((result.experiment for result in run.results), "run")
    item = "test" if experiment == "tests" else "model"
    sections = [
        *fuzz.sections(run, gate),
        Section("Results", _legend(models), [_totals(models), _grid(models, item)]),
        ranking.ranking(entries),
        quality.quality(entries),
        quality.worst_examples(entries),
        quality.generation(entries),
        measurements.speedups(entries),
        measurements.compile_times(models if experiment != "tests" else []),
        *(
            Section(f"{item.capitalize()} support", _SUPPORT_NOTE, [_totals(members), _grid(members, item)])
            for item, members in by_item.items()
        ),
        measurements.batch_sizes(entries),
        measurements.training(entries),
        Section("Known failures", "They are in the expectations, and do not fail the run.", [_known(entries)]),
        Section("Caveats", "What to know when weighing a result that does not fail the run.", [_caveats(entries)]),
        _environment(run),
    ]
    shard = " (shard {}/{})".format(*run.plan.shard) if run.plan and run.plan.shard else ""
    return Document(
        title=f"torchparity {experiment}{shard}",
        tally=cases.tally(run, gate),
        context=context(run.environment),
        alerts=_alerts(gate, entries),
        warnings=[*run.warnings, *cases.unchecked_lines(run)],
        sections=[section for section in sections if section],
        details=cases.details(entries, run.folder),
    )


def context(environment: Environment | None) -> str:
    if environment is None:
        return ""
    packages = [f"{name} {environment.packages[name]}" for name in _HEADLINE_PACKAGES if name in environment.packages]
    return " · ".join(filter(None, [*packages, str(environment.machine.get("cpu", "")), environment.started]))


def _alerts(gate: Gate, entries: Sequence[Entry]) -> list[Alert]:
    """A performance case that only repeats its accuracy case's failure shares its alert."""
    failing = cases.grouped((entry for entry in entries if entry.tone == "bad"), lambda case: case.case_id)
    spell = cases.distinguish(cases.axes(entry.case) for entry in entries)
    alerts: dict[tuple[str, str], Alert] = {}
    for finding in gate.findings:
        key = finding.cause
        command = finding.result.repeat if finding.result else ""
        own = failing.get(finding.case_id, [])
        name = f"{own[0].case.model}, {own[0].case.backend} {spell(cases.axes(own[0].case))}".rstrip() if own else ""
        first = alerts.get(key) or Alert(finding.case_id or "the run", finding.message, command, name=name)
        alerts[key] = first._replace(details=[*first.details, *(entry.index for entry in own)])
    return list(alerts.values())


def _legend(entries: Sequence[Entry]) -> str:
    known = any(entry.tone == "known" for entry in entries)
    return "A failure marked known is in the expectations, and does not fail the run." if known else ""


def _totals(entries: Sequence[Entry]) -> Table:
    groups = cases.grouped(entries, lambda case: (case.backend, case.mode, case.dtype, case.device))
    spell = cases.distinguish(key[1:] for key in groups)
    present = {entry.label for entry in entries}
    labels = [label for label in (Status.PASS.value, UNSUPPORTED, *map(str, Status), cases.MISSING) if label in present]
    labels = list(dict.fromkeys(labels))
    rows: list[list[Cell | str]] = []
    for (backend, *axes), members in sorted(groups.items()):
        counts = Counter(entry.label for entry in members)
        failing = {entry.label for entry in members if entry.tone == "bad"}
        tried = len(members) - counts[Status.SKIPPED] - counts[Status.PREDICTED]
        rate = counts[Status.PASS] / tried if tried else None
        # Rounded down, so that 100% means all.
        share = "" if rate is None else Cell(f"{counts[Status.PASS] * 100 // tried}%", rate)
        cells = [count(counts[label], "bad" if label in failing else "") for label in labels]
        rows.append([backend, spell(axes), count(len(members)), *cells, share])
    return Table(["back end", "configuration", "cases", *labels, "pass rate"], rows)


def _grid(entries: Sequence[Entry], item: str) -> Table:
    """A row for each model in each configuration, the failing ones first, and a column for each back end."""
    backends = sorted({entry.case.backend for entry in entries})
    wide = len(backends) <= _MOST_COLUMNS
    groups = cases.grouped(
        entries, lambda case: (case.suite or "", case.model, *([] if wide else [case.backend]), *cases.axes(case))
    )
    spell = cases.distinguish(key[2:] for key in groups)
    several_suites = len({key[0] for key in groups}) > 1
    rows: list[list[Cell | str]] = []
    for key, members in sorted(groups.items(), key=lambda item: all(entry.tone != "bad" for entry in item[1])):
        columns = [[e for e in members if e.case.backend == backend] for backend in backends] if wide else [members]
        rows.append([key[1], key[0] if several_suites else "", spell(key[2:]), *map(_cell, columns)])
    return Table([item, "suite", "configuration", *(backends if wide else ["status"])], rows, page_rows=50)


def _cell(entries: Sequence[Entry]) -> Cell | str:
    """The worst of a model's cases on one back end, and its speed-up."""
    if not entries:
        return ""
    ordered = sorted(entries, key=lambda entry: SEVERITY[entry.tone])
    worst = ordered[0]
    tone: Tone = worst.tone
    speedup = next((s for entry in entries if (s := cases.speedup_of(entry))), None)
    aside = "known" if tone == "known" else f"{speedup:.2f}x" if speedup and tone == "good" else ""
    timings = (entry.result.performance for entry in entries if entry.result)
    if speedup and tone == "good" and any(timed and timed.software_driver for timed in timings):
        aside += " on a software driver"
    if tone == "bad" and worst.label == Status.PASS:
        aside = "not as expected"
    order = SEVERITY[tone] + (speedup if speedup and tone == "good" else 0)
    return Cell(worst.label, order, tone, aside, [entry.index for entry in ordered])


def _known(entries: Sequence[Entry]) -> Table:
    rows: list[list[Cell | str]] = [
        [entry.link(entry.case.model), entry.case.backend, entry.label, shorten(entry.result.detail, 300), entry.remark]
        for entry in entries
        if entry.tone == "known" and entry.result
    ]
    return Table(["model", "back end", "status", "what happened now", "recorded reason"], rows)


def _caveats(entries: Sequence[Entry]) -> Table:
    rows: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        for line in cases.caveats(entry.result) if entry.result and entry.tone != "bad" else []:
            rows.setdefault((entry.case.model, line), []).append(entry)
    return Table(
        ["model", "back end", "caveat"],
        [
            [
                Cell(model, details=[entry.index for entry in members[:10]]),
                ", ".join(dict.fromkeys(entry.case.backend for entry in members)),
                shorten(line, 400),
            ]
            for (model, line), members in rows.items()
        ],
    )


def _environment(run: Run) -> Section:
    if (environment := run.environment) is None:
        return Section("Environment")
    machine = environment.machine | {"seed": environment.seed, "started": environment.started}
    return Section(
        "Environment",
        tables=[
            Table(["package", "version"], [[name, version] for name, version in environment.packages.items()]),
            Table(["machine", ""], [[name.replace("_", " "), str(value)] for name, value in machine.items()]),
        ],
    )
