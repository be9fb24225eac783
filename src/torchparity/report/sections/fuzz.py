"""What a run of ``fuzz`` found, what the back end refused, and how much was tried."""

from collections import Counter
from collections.abc import Sequence

from torchparity.report import terminal
from torchparity.report.document import Cell, Section, Table, text_of
from torchparity.results.gate import Gate
from torchparity.results.payloads import FuzzData, FuzzRefusal
from torchparity.results.record import Result
from torchparity.results.store import Run

_MOST_REFUSALS_ON_A_TERMINAL = 12


def _findings(results: Sequence[Result], gate: Gate) -> Table:
    rows: list[list[Cell | str]] = []
    for result, data in ((result, FuzzData.of(result)) for result in results):
        if data.lines:
            is_known = result.case_id in gate.known_failures
            status = Cell(f"{result.status}{' (known)' * is_known}", tone="known" if is_known else "bad")
            reproducer = {True: "fails", False: "does not fail", None: ""}[data.is_reproduced]
            rows.append(
                [
                    result.model,
                    status,
                    str(data.count),
                    data.fault_stage.replace("_", " "),
                    reproducer,
                    "; ".join(data.lines[:-1]),
                ]
            )
    return Table(["finding", "status", "programs", "stage", "reproducer", "shrunk program"], rows)


def _remedies(results: Sequence[Result]) -> Table:
    found = ((result.model, FuzzData.of(result)) for result in results)
    rows: list[list[Cell | str]] = [
        [name, data.optimization, data.workaround] for name, data in found if data.optimization or data.workaround
    ]
    return Table(["finding", "optimization", "workaround"], rows)


def _refusals(parts: Sequence[FuzzData]) -> Table:
    groups: dict[str, list[FuzzRefusal]] = {}
    for refusal in (refusal for part in parts for refusal in part.refusals):
        groups.setdefault(", then ".join(refusal.operators), []).append(refusal)
    rows: list[list[Cell | str]] = []
    for name, members in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])):
        example = "; ".join(members[0].forms) + "".join(f" ({mark})" for mark in members[0].marks)
        rows.append([name, str(len(members)), example, members[0].error])
    return Table(["operator", "forms", "for example", "error"], rows)


def _coverage(parts: Sequence[FuzzData]) -> list[str]:
    """Operators and pairs count once a program with them has been compared."""
    operators = sum((Counter(part.operators) for part in parts), Counter())
    pairs = {pair for part in parts for pair in part.pairs}
    kind_pairs = {pair for part in parts for pair in part.kind_pairs}
    checked, generated = sum(part.checked for part in parts), sum(part.generated for part in parts)
    table, kinds = parts[0].table_size, parts[0].kind_count
    rate, steered = checked / sum(part.seconds for part in parts), sum(part.steered for part in parts)
    return [
        f"{checked} of {generated} programs were checked, at {rate:.3g} a second in each worker.",
        *([f"Steps that are refused or known to fail were taken out {steered} times."] if steered else []),
        f"Covered: {len(operators)} of {table} operators, {len(pairs)} pairs of them, "
        f"and {len(kind_pairs)} of {kinds**2} pairs of their kinds.",
        *_in_the_compiler(parts),
    ]


def _reached(parts: Sequence[FuzzData]) -> dict[str, list[str]]:
    """By sort: pattern, lowering or loop."""
    found: dict[str, list[str]] = {}
    for entry in sorted({entry for part in parts for entry in part.reached}):
        sort, _, name = entry.partition(": ")
        found.setdefault(sort, []).append(name)
    return found


def _in_the_compiler(parts: Sequence[FuzzData]) -> list[str]:
    reached = _reached(parts)
    if not reached:
        return []
    patterns, lowerings, loops = (reached.get(sort, []) for sort in ("pattern", "lowering", "loop"))
    operators = {name.partition(" of ")[0] for name in lowerings}
    return [
        f"Reached in the compiler: {len(patterns)} patterns, {len(operators)} lowerings "
        f"({len(lowerings)} with their dtypes), and {len(loops)} kinds of loop.",
        f"{sum(part.varied for part in parts)} of the programs were variations of one that had reached something new.",
    ]


def _details(parts: Sequence[FuzzData]) -> list[Table]:
    families = sum((Counter(part.families) for part in parts), Counter())
    return [
        Table(["family", "programs"], [[name, str(count)] for name, count in families.most_common()]),
        Table(["sort", "reached"], [[sort, "; ".join(names)] for sort, names in _reached(parts).items()]),
    ]


def sections(run: Run, gate: Gate) -> list[Section]:
    if not (parts := [data for data in map(FuzzData.of, run.results) if data.generated]):
        return []
    coverage = Table(["search"], [[line] for line in _coverage(parts)])
    return [
        Section(
            "Findings",
            "Each is a target in the folder findings, beside the draft of a bug report.",
            [_findings(run.results, gate), _remedies(run.results)],
        ),
        Section(
            "Coverage", "In a pair, the second operator reads the result of the first.", [coverage, *_details(parts)]
        ),
        Section(
            "Refused",
            "The back end raised an error for these. They were then avoided, and do not fail the run.",
            [_refusals(parts)],
        ),
    ]


def show(run: Run, gate: Gate) -> None:
    if not (found := sections(run, gate)):
        return
    findings, coverage, refusals = (section.tables[0] if section.tables else Table([], []) for section in found)
    terminal.say()
    for (line,) in coverage.rows:
        terminal.say(text_of(line))
    if names := [text_of(row[0]) for row in refusals.rows]:
        more = len(names) - _MOST_REFUSALS_ON_A_TERMINAL
        listed = "; ".join(names[:_MOST_REFUSALS_ON_A_TERMINAL]) + f"; and {more} more in the report" * (more > 0)
        terminal.say(f"Refused in some form: {listed}.")
    if findings.rows:
        terminal.say()
        terminal.show_table(findings)
        if (remedies := _remedies(run.results)).rows:
            terminal.show_table(remedies)
        terminal.say(f"Targets and drafts of bug reports are in {run.folder / 'findings'}.")
