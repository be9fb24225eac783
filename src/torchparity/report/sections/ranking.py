"""The candidates for one model, best first. The terminal shows this table too."""

import math
from collections.abc import Sequence

from torchparity.common.axes import CANDIDATE
from torchparity.report import cases
from torchparity.report.cases import Entry, speedup_of
from torchparity.report.document import SEVERITY, Cell, Section, Table, number, shorten
from torchparity.results.payloads import CheckData
from torchparity.results.record import Status

_NOTE = "Those that pass are ranked by speed if they were timed, and otherwise by how close they are to the model."
_ERRORS = ("kl", "perplexity_ratio")  # the metrics of which less is better


def ranking(entries: Sequence[Entry]) -> Section:
    groups = cases.grouped(entries, lambda case: (case.model, *cases.axes(case)))
    groups = {key: members for key, members in groups.items() if any(map(_is_candidate, members))}
    spell = cases.distinguish(groups)
    rows: list[list[Cell | str]] = []
    for key, members in groups.items():
        rivals = sorted(cases.grouped(members, lambda case: case.backend).values(), key=_order)
        for rank, own in enumerate(rivals, 1) if len(rivals) > 1 else ():
            worst, speedup = _worst(own), _speedup(own)
            status = Cell(worst.label, SEVERITY[worst.tone], worst.tone, details=[entry.index for entry in own])
            name = worst.case.backend.removeprefix(CANDIDATE)
            if worst.label == Status.PASS:
                rows.append([spell(key), number(rank), name, status, number(speedup, "x"), _closeness(worst)[1]])
            else:
                rows.append(
                    [spell(key), "", name, status, "", shorten(worst.result.detail if worst.result else "", 200)]
                )
    return Section("Ranking", _NOTE, [Table(["model", "rank", "candidate", "status", "speed-up", "difference"], rows)])


def _is_candidate(entry: Entry) -> bool:
    is_named = entry.case.experiment in ("check", "bench") and CheckData.of(entry.result).is_candidate
    return entry.case.backend.startswith(CANDIDATE) or bool(is_named)


def _worst(own: Sequence[Entry]) -> Entry:
    """Of a candidate's accuracy case and performance case. One that cannot be timed may still pass."""
    return min(own, key=lambda entry: (entry.label == Status.SKIPPED, entry.label == Status.PASS))


def _speedup(own: Sequence[Entry]) -> float | None:
    return next(filter(None, map(speedup_of, own)), None)


def _closeness(entry: Entry) -> tuple[float, str]:
    """A number to sort by, the closest first, and the same in words."""
    accuracy = entry.result.accuracy if entry.result else None
    if accuracy and accuracy.worst_error is not None:
        return accuracy.worst_error, f"{accuracy.worst_error:.2g} of the tolerance"
    if not (accuracy and accuracy.quality and accuracy.quality.metrics):
        return math.inf, ""
    metric = accuracy.quality.metrics[0]
    is_error = any("<" in text for text in metric.requirements) if metric.requirements else metric.name in _ERRORS
    return metric.value if is_error else -metric.value, f"{metric.name} {metric.value:.6g}"


def _order(own: Sequence[Entry]) -> tuple[bool, float, float, str]:
    worst = _worst(own)
    if worst.label != Status.PASS:
        return True, 0, 0, worst.case.backend
    return False, -(_speedup(own) or 0), _closeness(worst)[0], worst.case.backend
