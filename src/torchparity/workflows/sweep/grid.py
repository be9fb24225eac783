"""Which points to sweep: the default grid or a file's, narrowed by flags."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchparity.common.axes import MAX_BATCH_SIZE, MODES, parse_mode
from torchparity.common.errors import UsageError, unknown
from torchparity.common.tables import column_name, read_table
from torchparity.models import names
from torchparity.models.suites import catalogue

MAX_POINTS, MAX_BYTES = 10_000, 2 * 2**20
BATCH_SIZES = (1, *(2**power for power in range(5, 14)))  # of the default grid
COLUMNS = ("model", "mode", "batch_size")
_OTHER_HEADINGS = {"batch": "batch_size", "batchsize": "batch_size", "bs": "batch_size", "model_name": "model"}


@dataclass(frozen=True)
class Point:
    model: str
    mode: str
    batch_size: int
    where: str = field(default="", compare=False)  # its file and line


def model_name(text: str, configured: Collection[str] = ()) -> str:
    """A target from the config, a short name in any letter case, or a TARGET that is there."""
    text = text.strip()
    if text in configured:
        return text
    if text.casefold() in catalogue.entries("sweep"):
        return text.casefold()
    if ":" not in text and not text.endswith(".py"):
        error = unknown("model", text, [*catalogue.entries("sweep"), *configured])
        raise UsageError(f"{error} Other models are named as a TARGET, such as timm:NAME or file.py:function.")
    names.check(text)
    return text


def select(
    file: Path | None,
    models: Sequence[str],
    modes: Sequence[str],
    batch_sizes: Sequence[int],
    configured: Collection[str] = (),
) -> list[Point]:
    """Flags filter a file's points. Without a file, each flag replaces that axis of the default grid."""
    models = list(dict.fromkeys(model_name(text, configured) for text in models))
    modes = list(dict.fromkeys(map(parse_mode, modes)))
    if file is None:
        points = _product(models, modes, sorted(set(batch_sizes)) or BATCH_SIZES)
    else:
        points = read(file, configured)
        for column, wanted in zip(COLUMNS, (models, modes, batch_sizes), strict=True):
            points = [point for point in points if not wanted or getattr(point, column) in wanted]
        for column, wanted in zip(COLUMNS, (models, modes, batch_sizes), strict=True):
            for value in wanted:
                if all(getattr(point, column) != value for point in points):
                    raise UsageError(f"--{column.replace('_', '-')} {value} matches no selected point of {file}")
    _limit(len(points), "the sweep")
    return points


def _product(models: Sequence[str], modes: Sequence[str], batch_sizes: Sequence[int]) -> list[Point]:
    usual = {name: entry.modes for name, entry in catalogue.entries("sweep").items()}
    if models:
        pairs = [(model, mode) for model in models for mode in modes or usual.get(model) or MODES]
    else:
        pairs = [(model, mode) for model in usual for mode in usual[model] if not modes or mode in modes]
    return [Point(model, mode, batch) for model, mode in pairs for batch in batch_sizes]


def _limit(count: int, what: str) -> None:
    if count > MAX_POINTS:
        raise UsageError(f"{what} has {count:,} points, and the limit is {MAX_POINTS:,}")


def read(path: Path, configured: Collection[str] = ()) -> list[Point]:
    """Lines of ``model,mode,batch_size``. Under a header, the columns may be in any order and among others."""
    table = read_table(path, lambda cells: set(COLUMNS) <= set(_headings(_cells(cells))), limit=MAX_BYTES)
    _limit(len(table.rows) - 1, str(path))
    header, points = list(COLUMNS), []
    known: dict[str, str] = {}
    for row in filter(None, [table.header, *table.rows]):
        where, cells = f"{path}, line {row.line}", _cells(row.cells)
        headings = _headings(cells)
        if set(COLUMNS) <= set(headings):
            header = headings
        elif cells:
            values = dict(zip(header, cells, strict=False))
            if len(cells) > len(header) or not all(values.get(column) for column in COLUMNS):
                raise UsageError(f"{where}: expected {','.join(header)}, but found {','.join(cells)[:120]!r}")
            try:
                if values["model"] not in known:
                    known[values["model"]] = model_name(values["model"], configured)
                mode, batch = parse_mode(values["mode"]), _batch_size(values["batch_size"])
            except UsageError as error:
                raise UsageError(f"{where}: {error}") from None
            points.append(Point(known[values["model"]], mode, batch, where))
    if not points:
        raise UsageError(f"{path} has no points; it takes lines of {','.join(COLUMNS)}, such as alexnet,eval,1")
    return list(dict.fromkeys(points))


def _headings(cells: list[str]) -> list[str]:
    return [_OTHER_HEADINGS.get(name, name) for name in map(column_name, cells)]


def _cells(cells: list[str]) -> list[str]:
    """A grid may be copied from a shell script, with a comment after each line, and each line in quotes."""
    kept = []
    for cell in cells:
        value, *comment = re.split(r"(?:^|\s|(?<=\d))#", cell, maxsplit=1)
        kept.append(value.strip().strip("'"))
        if comment:
            break
    kept = kept if kept[-1] else kept[:-1]
    return [cell.strip() for cell in kept[0].split(",")] if len(kept) == 1 else kept


def _batch_size(text: str) -> int:
    # Spreadsheets write 32.0. But 1.000 may mean a thousand, so it is refused.
    match = re.fullmatch(r"\+?([0-9]{1,9})(?:[.,]00?)?", text)
    if not match or not 1 <= int(match[1]) <= MAX_BATCH_SIZE:
        raise UsageError(f"a batch size is a whole number from 1 to {MAX_BATCH_SIZE}, not {text[:40]!r}")
    return int(match[1])
