"""Telling which findings have one cause, and naming it. This module does not import torch."""

import itertools
from collections.abc import Iterable, Sequence

from torchparity.results.payloads import FuzzFinding
from torchparity.workflows.fuzz.programs.operators import OPERATORS
from torchparity.workflows.fuzz.programs.program import CONDITIONS, UNUSUAL_DTYPES

_MARKS = (*UNUSUAL_DTYPES, *CONDITIONS, "alias", "crash", "hang", "error")
# One cause may need another dtype of the same group to show in each program, and then also another layout.
_GROUPS = {"uint8": "narrow", "int8": "narrow", "int16": "narrow", "float16": "half", "bfloat16": "half"}
# A fault that needs one of these is about that, whichever operators show it.
_CAUSES_BY_THEMSELVES = {"shared", "partial_loss"}
_REWRITE, _WRITE = "rewrite_", "write"
_INCIDENTAL = {"alias", "clone", "copy_", "detach", "lift_fresh", "neg", "_unsafe_view"}
# These have one fault in common where they are wrong on narrow integers, or on NaN.
_EXTREMES = {"amax", "amin", "aminmax", "argmax", "argmin", "flat_argmax", "max", "max_index", "min"}


def _about(finding: FuzzFinding) -> list[str]:
    """What a finding is about, where that is not its operators."""
    symptoms = [mark for mark in finding.marks if mark in ("alias", "crash", "hang", "error")]
    if finding.patterns:
        return [*(_REWRITE + name for name in finding.patterns[:1]), *symptoms]
    if not _CAUSES_BY_THEMSELVES.intersection(finding.marks):
        if "alias" in symptoms and any(OPERATORS[name].writes for name in finding.operators):
            return [_WRITE, "alias"]
        return ["alias"] if "alias" in symptoms and finding.is_in_graph else []
    return [mark for mark in finding.marks if mark in _CAUSES_BY_THEMSELVES or mark in symptoms]


def name_of(finding: FuzzFinding) -> str:
    """Its operators, then what it needs, and then how it shows, unless that is as a wrong value."""
    return "-".join(_about(finding) or [*finding.operators[:6], *finding.marks])


def from_name(name: str) -> FuzzFinding:
    parts = name.split("-")
    return FuzzFinding(
        operators=[part for part in parts if part in OPERATORS] + ["neg_"] * (_WRITE in parts),
        marks=[part for part in parts if part in _MARKS],
        patterns=[part.removeprefix(_REWRITE) for part in parts if part.startswith(_REWRITE)],
        is_in_graph=name == "alias",
    )


def _needs(finding: FuzzFinding) -> set[str]:
    needs = {_GROUPS.get(mark, mark) for mark in finding.marks}
    return needs - {"strided"} if _GROUPS.keys() & finding.marks else needs


def is_same(one: FuzzFinding, other: FuzzFinding) -> bool:
    """Whether two shrunk programs differ only in how they spell or reach one combination of operators."""
    if _about(one) or _about(other):
        return _about(one) == _about(other)
    if _needs(one) != _needs(other):  # An operator whose result has a wrong shape makes a later one raise an error.
        single, later = sorted((one, other), key=lambda each: len(_needs(each)))
        is_error = not _needs(single) and _needs(later) == {"error"}
        return is_error and len(single.operators) == 1 and single.operators[0] in later.operators
    if one.error and one.error == other.error:
        return True
    ours, theirs = set(one.operators), set(other.operators)
    reached = (set(each.aten_operators) - _INCIDENTAL for each in (one, other))
    if ours | theirs <= _EXTREMES and _needs(one) & {"narrow", "nonfinite"}:
        return True
    if ours == theirs or _includes(ours, theirs) or _includes(*reached):
        return True
    if one.aten_operators and set(one.aten_operators) == set(other.aten_operators):
        return True
    kinds = [[OPERATORS[name].kind for name in each.operators if name in OPERATORS] for each in (one, other)]
    return kinds[0] == kinds[1] and len(ours ^ theirs) == 2 and bool((ours & theirs) - {"neg", "mul"})


def _includes(one: set[str], other: set[str]) -> bool:
    fewer, more = sorted((one, other), key=len)
    return len(fewer) > 1 and fewer <= more


def distinct(findings: Iterable[FuzzFinding], known: Sequence[str] = ()) -> dict[str, FuzzFinding]:
    """The smallest finding of each cause, with the count of all. A cause with a ``known`` name keeps that name."""
    groups: list[list[FuzzFinding]] = []
    for finding in findings:
        met = [group for group in groups if any(is_same(finding, member) for member in group)]
        groups = [*(group for group in groups if group not in met), [finding, *itertools.chain(*met)]]
    named: dict[str, list[FuzzFinding]] = {}
    for group in sorted((sorted(group, key=_size) for group in groups), key=lambda group: _size(group[0])):
        own = name_of(group[0])
        old = [name for name in known if any(is_same(member, from_name(name)) for member in group)]
        named.setdefault(own if own in old or not old else old[0], []).extend(group)
    return {name: group[0].model_copy(update={"count": len(group)}) for name, group in named.items()}


def _size(finding: FuzzFinding) -> tuple[int, bool, int, str, int]:
    return len(finding.operators), not finding.is_shrunk, len(finding.aten_operators), name_of(finding), finding.number
