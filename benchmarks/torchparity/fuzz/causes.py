"""Telling which findings have one cause, and naming it. This module does not import torch."""

from collections.abc import Iterable, Sequence

from torchparity.fuzz.operators import OPERATORS
from torchparity.results.payloads import FuzzFinding

_MARKS = ("dynamic", "gradient", "crash", "hang", "error")


def name_of(finding: FuzzFinding) -> str:
    """Its operators, and then how it shows, unless that is a wrong result at fixed shapes."""
    return "-".join([*finding.operators[:6], *finding.marks])


def from_name(name: str) -> FuzzFinding:
    parts = name.split("-")
    return FuzzFinding(operators=[p for p in parts if p in OPERATORS], marks=[p for p in parts if p in _MARKS])


def is_same(one: FuzzFinding, other: FuzzFinding) -> bool:
    """Whether two shrunk programs differ only in how they spell or reach one combination of operators."""
    if one.marks != other.marks:
        return False
    if one.error and one.error == other.error:
        return True
    ours, theirs = set(one.operators), set(other.operators)
    if ours == theirs or _includes(ours, theirs) or _includes(set(one.aten_operators), set(other.aten_operators)):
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
    groups: dict[str, list[FuzzFinding]] = {}
    for finding in sorted(
        findings, key=lambda each: (len(each.operators), not each.is_shrunk, name_of(each), each.number)
    ):
        met = (name for name, group in groups.items() if any(is_same(finding, member) for member in group))
        named = (
            name
            for name in sorted(known, key=lambda name: name != name_of(finding))
            if is_same(finding, from_name(name))
        )
        groups.setdefault(next(met, None) or next(named, name_of(finding)), []).append(finding)
    return {name: group[0].model_copy(update={"count": len(group)}) for name, group in groups.items()}
