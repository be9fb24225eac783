"""Numbers in a table's cells. The rest of the file must settle whether 12,000 is twelve or twelve thousand."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from torchparity.common.errors import UsageError


def readings_of(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that it allows."""
    found = {}
    for mark, separator in (".,", ",."):
        grouped = re.match(rf"[+-]?[1-9]\d{{0,2}}([{separator}\s']\d{{3}})+(?=[{mark}]|$)", cell)
        plain = re.sub(rf"[{separator}\s']", "", grouped[0]) + cell[grouped.end() :] if grouped else cell
        if separator not in plain:
            with suppress(ValueError):
                found[mark] = float(plain.replace(mark, "."))
    return found


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Those of the cells that can be read in one way only."""
    return {mark for readings in map(readings_of, cells) if len(readings) == 1 for mark in readings}


def parse(cell: str, where: str, marks_in_file: Callable[[], set[str]], usual_mark: str | None) -> float:
    """``usual_mark`` counts where no other number shows one."""
    readings = readings_of(cell)
    if not readings:
        raise UsageError(f"{where}: the model takes numbers, but {cell[:40]!r} is none")
    if len(readings) == 1 or not {".", ","} & set(cell):
        return next(iter(readings.values()))
    marks = marks_in_file()
    if len(marks) == 1:
        return readings[next(iter(marks))]
    if not marks and usual_mark and usual_mark in cell:
        return readings[usual_mark]
    small, large = sorted(readings.values(), key=abs)
    raise UsageError(
        f"{where}: {cell!r} may be {small:g} or {large:.0f}, and the file's other numbers do not settle it; "
        "write all numbers with a decimal point and without thousands separators"
    )
