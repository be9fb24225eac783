"""A run's cases as a report sees them: each with its colour, its short label and what a click on it shows."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torchparity.report import advice
from torchparity.report.document import Cell, Tone, number, shorten, text_of
from torchparity.results.gate import Gate
from torchparity.results.record import Accuracy, Case, Result, Status
from torchparity.results.store import Run

MISSING, UNSUPPORTED = "missing", "unsupported"
BUSY = "other programs used the cores during the timing, so there is no speed-up; run it again on an idle machine"
LOG_BYTES, ALL_LOG_BYTES = 2**14, 2**22
# In a larger run, a passing case shows only its status, its log and its repeat command.
MOST_IN_FULL = 5000
_PLAIN_PATH = re.compile(r"[A-Za-z0-9._/-]+")


@dataclass(slots=True)
class Entry:
    index: int
    case: Case
    result: Result | None  # None for a planned case that has none
    tone: Tone
    remark: str  # why it fails the run, or why its failure is known
    label: str = MISSING

    def link(self, text: str) -> Cell:
        return Cell(text, details=(self.index,))


def entries(run: Run, gate: Gate) -> list[Entry]:
    findings: dict[str, str] = {}
    for finding in gate.findings:
        findings.setdefault(finding.case_id, finding.message)
    found = []
    for index, result in enumerate(run.results):
        tone: Tone = "good" if result.status == Status.PASS else "quiet"
        remark = ""
        if result.case_id in findings:
            tone, remark = "bad", findings[result.case_id]
        elif known := gate.known_failures.get(result.case_id):
            tone, remark = "known", known.reason
        found.append(
            Entry(index, result, result, tone, remark, UNSUPPORTED if result.is_unsupported else str(result.status))
        )
    present = {result.case_id for result in run.results}
    for case in run.plan.cases if run.plan else []:
        if case.case_id in findings and case.case_id not in present:
            found.append(Entry(len(found), case, None, "bad", findings[case.case_id]))
    return found


def speedup_of(entry: Entry) -> float | None:
    """A wrong result has no speed-up, however quickly it came."""
    result = entry.result
    timed = result.performance if result and result.status == Status.PASS else None
    value = timed.speedup if timed and not timed.disturbed else None  # Earlier releases stored one all the same.
    return value if value and 0 < value < math.inf else None


def tally(run: Run, gate: Gate) -> str:
    counts = Counter(result.status for result in run.results)
    tally = ", ".join(f"{n:,} {status}" for status, n in counts.most_common()) or "no results"
    known = f"; {len(gate.known_failures):,} known to fail" if gate.known_failures else ""
    partly = sum(bool(unchecked(result)) for result in run.results)
    gaps = f"; {partly:,} passed with parts unchecked" if partly else ""
    failed = {finding.case_id for finding in gate.findings if finding.case_id}
    total = len(failed | {result.case_id for result in run.results})
    cases = f"{total:,} case{'s' * (total != 1)}"
    others = sum(not finding.case_id for finding in gate.findings)
    heads = [f"{len(failed):,} of {cases}"] * bool(failed) + [
        f"{others} problem{'s' * (others > 1)} with the run"
    ] * bool(others)
    return f"{', and '.join(heads) or cases} ({tally}{known}){gaps}"


def unchecked(result: Result) -> list[str]:
    """What a pass does not speak for."""
    return result.accuracy.unchecked if result.accuracy and result.status == Status.PASS else []


def unchecked_lines(run: Run) -> list[str]:
    found = (f"{r.model}, {r.backend}: {what}" for r in run.results for what in unchecked(r))
    return [f"unchecked in {line}" for line in dict.fromkeys(found)]


def size_ranges(sizes: Iterable[int]) -> str:
    """Sizes in a few words.

    Example:
        >>> size_ranges([2, 5, 1]), size_ranges(range(8, 257)), size_ranges([1, 2, 3, 5, 9, 64])
        ('1, 2, 5', 'all of 8 to 256', '6 of 1 to 64')
    """
    ordered = sorted(set(sizes))
    if len(ordered) <= 4:
        return ", ".join(map(str, ordered))
    count = "all" if len(ordered) == ordered[-1] - ordered[0] + 1 else len(ordered)
    return f"{count} of {ordered[0]} to {ordered[-1]}"


def input_count(accuracy: Accuracy) -> int:
    """Under requirements, which leave no sensitivity, only the real examples count."""
    real = accuracy.quality.examples if accuracy.quality else 0
    return real if real and accuracy.sensitivity is None else real + len(accuracy.inputs) + accuracy.searched


def tried_sizes(accuracy: Accuracy) -> str:
    return "; ".join(f"{name}: {size_ranges(sizes)}" for name, sizes in accuracy.dynamic_axes.items())


def caveats(result: Result) -> list[str]:
    """What a reader must know to weigh a result that does not fail the run."""
    lines = [f"skipped: {result.detail}"] if result.status == Status.SKIPPED else []
    if accuracy := result.accuracy:
        lines += accuracy.notes
        if accuracy.tolerance:
            lines.append(f"judged with a tolerance of {accuracy.tolerance:g}: {accuracy.tolerance_reason}")
        if result.dtype == "float32" and accuracy.precision != "float32":
            lines.append(f"judged at the precision of {accuracy.precision}")
    if (timed := result.performance) and timed.disturbed:
        lines.append(BUSY)
    if timed and timed.software_driver:
        lines.append("timed on a software driver, which runs on the CPU, so the timing says nothing about a GPU")
    if result.weights not in (None, "user", "seeded", "pretrained"):  # Part of a pretrained model is seeded.
        lines.append(f"weights: {result.weights}")
    return lines


def grouped(members: Iterable[Entry], key: Callable[[Case], Any]) -> dict[Any, list[Entry]]:
    groups = defaultdict(list)
    for entry in members:
        groups[key(entry.case)].append(entry)
    return groups


def axes(case: Case) -> tuple[str, ...]:
    """What tells cases apart besides model, back end and scenario."""
    qualifiers = [] if case.experiment == "fuzz" else case.qualifiers  # There, the name tells all.
    return (case.mode, case.dtype, case.device, *qualifiers)


def distinguish(keys: Iterable[Sequence[str]]) -> Callable[[Sequence[str]], str]:
    """A function that spells a key without the parts that all of ``keys`` share.

    Example:
        >>> distinguish([("cpu", "float32"), ("cpu", "float16")])(("cpu", "float16"))
        'float16'
    """
    distinct = {frozenset(key) for key in keys}
    common = frozenset.intersection(*distinct) if distinct else frozenset()
    return lambda key: " ".join(part for part in key if part not in common)


def details(members: Sequence[Entry], folder: Path) -> list[dict[str, Any]]:
    shown = [_detail(entry, in_full=len(members) <= MOST_IN_FULL or entry.tone != "good") for entry in members]
    room = ALL_LOG_BYTES
    for entry in (entry for tone in ("bad", "known") for entry in members if entry.tone == tone):
        if room > 0 and entry.result and entry.result.log and (text := log_tail(folder, entry.result.log)):
            shown[entry.index]["logText"] = text
            room -= len(text) + 500  # Reading many tiny logs takes time too.
    return shown


def _detail(entry: Entry, *, in_full: bool) -> dict[str, Any]:
    shown: dict[str, Any] = {"id": entry.case.case_id, "status": entry.label, "tone": entry.tone}
    result = entry.result
    cause = entry.remark if entry.tone == "bad" or result is None else result.detail
    shown["cause"] = shorten(cause, 4000)
    if result:
        shown |= {"repeat": result.repeat, "explain": result.explain}
        if result.log and not result.log.startswith("/") and ".." not in result.log.split("/"):
            shown["log"] = "./" + (
                result.log if _PLAIN_PATH.fullmatch(result.log) else quote(result.log, errors="replace")
            )
        if in_full:
            shown["facts"] = [(name, shorten(text, 1000)) for name, text in _facts(entry, result) if text]
    return {key: value for key, value in shown.items() if value}


def log_tail(folder: Path, name: str) -> str:
    """The end of a log. Results may come from anywhere, so a path that leaves the folder is not followed."""
    try:
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()) or not path.is_file():
            return ""
        with path.open("rb") as file:
            start = max(0, file.seek(0, os.SEEK_END) - LOG_BYTES)
            file.seek(start)
            text = file.read().decode(errors="replace")
    except (OSError, ValueError):
        return ""
    return f"[the first {start:,} bytes are in the log file]\n{text}" if start else text


def _facts(entry: Entry, result: Result) -> Iterator[tuple[str, str]]:
    if entry.tone == "known":
        yield (
            "recorded reason",
            entry.remark if entry.remark not in ("", result.detail) else "listed in the expectations",
        )
    yield "what to do", advice.for_result(result) if entry.tone == "bad" else ""
    yield "ended at", f"{result.stage}, after {result.seconds:.1f} s"
    yield "weights", result.weights or ""
    yield "GPU", result.card or ""
    if accuracy := result.accuracy:
        yield "reference", f"{accuracy.reference}; {accuracy.outputs} output(s) on: {', '.join(accuracy.inputs)}"
        yield "search", f"{accuracy.searched} further inputs" if accuracy.searched else ""
        yield "unchecked", "; ".join(accuracy.unchecked)
        if accuracy.sensitivity is not None:
            share = f"an error of {accuracy.sensitivity:.0e} of the largest value"
            yield "smallest error caught", share if accuracy.sensitivity else "any difference"
        if accuracy.part_sensitivity:
            part = f"{accuracy.least_sensitive_part}, at {accuracy.part_sensitivity:.0e} of its own largest value"
            yield "least sensitive part", part
        yield "worst error", text_of(number(accuracy.worst_error, " times the tolerance"))
        yield "insensitive outputs", ", ".join(accuracy.blind_outputs)
        yield "dropped inputs", "; ".join(f"{name}: {why}" for name, why in accuracy.dropped_inputs.items())
        yield "dynamic axes", tried_sizes(accuracy)
        yield "tolerance", f"{accuracy.tolerance:g}: {accuracy.tolerance_reason}" if accuracy.tolerance else ""
        yield "judged as", accuracy.precision if result.dtype == "float32" != accuracy.precision else ""
        yield "notes", "; ".join(accuracy.notes)
    if compiled := result.compilation:
        counts = [f"{name.replace('_', ' ')} {value}" for name, value in compiled.stats.items() if value]
        yield "export or compile", ", ".join([f"{compiled.seconds:.1f} s", *counts])
        if compiled.aten_calls is not None:
            yield (
                "passed to ATen",
                ", ".join(compiled.aten_calls) or "nothing; inductor generated code for all operators",
            )
    if timed := result.performance:
        for side, samples in (("eager", timed.eager_samples_ms), ("back end", timed.backend_samples_ms)):
            yield f"{side}, ms", " ".join(f"{sample:.4g}" for sample in samples[:100])
    for name, value in result.data.model_dump(exclude_unset=True).items():
        if isinstance(value, int | float | str):
            figure = number(value, " MB", 1e6) if name.endswith("_bytes") else number(value)
            yield name.removesuffix("_bytes").replace("_", " "), text_of(figure)
