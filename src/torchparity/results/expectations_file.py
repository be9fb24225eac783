"""Expectations as a CSV file: one format, one updater, and importers for PyTorch's and Intel's files."""

import bisect
import difflib
import itertools
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock

from torchparity.common.axes import DTYPES, choose
from torchparity.common.errors import UsageError
from torchparity.common.files import write_text
from torchparity.common.tables import Table, column_name, format_csv, read_table
from torchparity.results.expectations import Expectation, Expectations, requirements
from torchparity.results.plan import Environment
from torchparity.results.record import Result, Stage, Status

FORMAT = 3
_BANNER = "# torchparity expectations, format {}"
_BANNER_PATTERN = re.compile(_BANNER.format(r"(\d+)").replace(", ", r"\W+"), re.IGNORECASE)
_USUAL = ("case_id", "status", "stage", "graph_breaks", "reason")
_SINCE_FORMAT_2 = ("signature", "versions", "processor")
_COLUMNS = (*_USUAL, *_SINCE_FORMAT_2, "imported_from", "model", "dtype")
_FOREIGN_COLUMNS = ("name", "accuracy", "graph_breaks", *DTYPES)
# Statuses of PyTorch's runner that have another name here.
_FOREIGN_STATUSES = {
    "pass_due_to_skip": Status.SKIPPED,  # That runner did not check the model.
    "infra_error": Status.CRASH,
    "eager_1st_run_OOM": Status.OOM,
    "eager_2nd_run_OOM": Status.OOM,
    "eager_1st_run_fail": Status.EAGER_FAIL_TO_RUN,
    "eager_2nd_run_fail": Status.EAGER_FAIL_TO_RUN,
    "out_of_memory": Status.OOM,
}
_ROW_IN_A_CELL = re.compile(rf"\n.*[,;\t|] *({'|'.join([*Status, *_FOREIGN_STATUSES])}) *([,;\t|]|$)", re.I | re.M)


@dataclass
class _Line:
    row: Expectation
    own_cells: dict[int, str] = field(default_factory=dict)  # those of the user's own columns, by place
    comments: list[str] = field(default_factory=list)  # the lines above it


def write(path: Path, rows: Iterable[Expectation]) -> None:
    _write(path, [_Line(row) for row in sorted(rows, key=lambda row: row.key)])


def _write(path: Path, lines: Sequence[_Line], old: Table | None = None, last_comments: Sequence[str] = ()) -> None:
    """``old`` gives the lines above the header, the delimiter and the columns."""
    titles = old.header.cells if old and old.header else []
    is_own = "case_id" in map(column_name, titles)
    # Each column is a field of the rows, or the place of a column of the user's.
    columns: dict[str | int, str] = {} if is_own else {name: name for name in _USUAL}
    for place, title in enumerate(titles):
        if is_own and column_name(title) in _COLUMNS:
            columns[column_name(title)] = title
        elif is_own or column_name(title) not in _FOREIGN_COLUMNS:
            columns[place] = f"imported {title}" if column_name(title) in _COLUMNS else title
    used = (name for name in _COLUMNS if any(getattr(line.row, name) not in ("", None) for line in lines))
    columns |= {name: name for name in used if name not in columns}
    delimiter = old.delimiter if old and old.header else ","
    above = [line for line in (old.preamble if old else []) if not _BANNER_PATTERN.search(line)]
    place = int(bool(above) and "sep=" in above[0])  # Excel reads its hint only on the first line.
    text = [f"{line}\n" for line in (*above[:place], _BANNER.format(FORMAT), *above[place:])]
    text.append(format_csv([columns.values()], delimiter))
    for line in lines:
        cells = [getattr(line.row, key) if isinstance(key, str) else line.own_cells.get(key) for key in columns]
        text += [*(f"{comment}\n" for comment in line.comments), format_csv([cells], delimiter)]
    write_text(path, [*text, *(f"{comment}\n" for comment in last_comments)])


def update(path: Path, results: Iterable[Result], environment: Environment | None = None) -> Path | None:
    """Rewrite the rows of the cases that ran, and keep all else. A foreign file is converted; returns its backup."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        table = _table(path) if path.exists() else None
        lines, last_comments = _lines(table) if table else ([], [])
        known, backup = Expectations(line.row for line in lines), None
        if table and lines and "case_id" not in table.names:
            names = (path.with_name(f"{path.name}.orig{number or ''}") for number in itertools.count())
            backup = Path(shutil.copy(path, next(name for name in names if not name.exists())))
        by_key = {line.row.key: line for line in lines}
        is_sorted = list(by_key) == sorted(by_key)
        for row in (known.row_for(result, environment) for result in results):
            if row.key not in by_key:
                place = bisect.bisect(lines, row.key, key=lambda line: line.row.key) if is_sorted else len(lines)
                lines.insert(place, by_key.setdefault(row.key, _Line(row)))
            by_key[row.key].row = row
        _write(path, lines, table, last_comments)
    return backup


def read(path: Path) -> Expectations:
    """Read a file in torchparity's, PyTorch's or Intel's layout."""
    return Expectations(line.row for line in _lines(_table(path))[0])


def _lines(table: Table) -> tuple[list[_Line], list[str]]:
    """The rows, and the comments below the last of them."""
    seen: dict[tuple[str, ...], tuple[int, _Line]] = {}
    records, comments = dict(table.records()), list[str]()
    for source in table.rows:
        where = f"{table.path}, line {source.line}"
        if source.is_comment and not _BANNER_PATTERN.search(text := table.lines[source.line - 1]):
            comments.append(text)
        if (values := records.get(source.line)) is None:
            continue
        if any(_ROW_IN_A_CELL.search(cell) for cell in values.values()):
            raise UsageError(f"{where}: a cell begins with a quote that is not closed, and so takes in the next rows")
        for row in [_own_row(values, where)] if "case_id" in table.names else _foreign_rows(values, where):
            first_line, first = seen.setdefault(row.key, (source.line, _Line(row, dict(enumerate(source.texts)))))
            if first.row != row:
                raise UsageError(f"{where}: {row.case_id or row.model} has another entry on line {first_line}")
            first.comments, comments = first.comments + comments, []
    return [line for _, line in seen.values()], comments


def _is_header(cells: list[str]) -> bool:
    names = set(map(column_name, cells))
    return {"case_id", "status"} <= names or ("name" in names and bool({"accuracy", *DTYPES} & names))


def _table(path: Path) -> Table:
    table = read_table(path, _is_header)
    above = "\n".join(table.preamble if table.header else [row.cells[0] for row in table.rows])
    banner = _BANNER_PATTERN.search(above)
    if banner and int(banner[1]) > FORMAT:
        raise UsageError(f"{path} has format {banner[1]}, but this torchparity reads up to {FORMAT}: upgrade it")
    if table.header is None and (first := next((row for row in table.rows if not row.is_comment), None)):
        raise UsageError(
            f"{path}, line {first.line}: no header of an expectations file. It needs the columns case_id and "
            "status; or name and accuracy, as in PyTorch's files; or name and a column for each dtype, as in Intel's"
        )
    if table.header and banner and int(banner[1]) == 1:  # There, a column of these names is the user's own.
        titles = [f"own {cell}" if column_name(cell) in _SINCE_FORMAT_2 else cell for cell in table.header.cells]
        table = replace(table, header=table.header._replace(cells=titles))
    if table.header and "case_id" in table.names:
        for name in set(table.names) - {*_COLUMNS, ""}:
            # A column that is merely unlike ours is the user's own, such as `owner`.
            match = "".join(difflib.get_close_matches(name, _COLUMNS, n=1, cutoff=0.8))
            if match in _USUAL and match not in table.names and name != "state":
                raise UsageError(f"{path}, line {table.header.line}: unknown column {name!r}. Did you mean {match!r}?")
    return table


def _own_row(values: dict[str, str], where: str) -> Expectation:
    if not values.get("case_id") and not values.get("model"):
        raise UsageError(f"{where}: the row has no case_id")
    requirements(values.get("versions", ""), where)
    return Expectation(
        Status(choose("status", values.get("status", ""), Status, where)),
        values.get("case_id", ""),
        Stage(choose("stage", values["stage"], Stage, where)) if values.get("stage") else None,
        _count(values.get("graph_breaks", ""), where),
        values.get("reason", ""),
        values.get("imported_from", ""),
        values.get("model", ""),
        choose("dtype", values["dtype"], DTYPES, where) if values.get("dtype") else "",
        **{name: values.get(name, "") for name in _SINCE_FORMAT_2},
    )


def _foreign_rows(values: dict[str, str], where: str) -> Iterator[Expectation]:
    if not values.get("name"):
        raise UsageError(f"{where}: the row has no model name")
    if "accuracy" in values:
        source, cells = "pytorch", {"": values["accuracy"]}
    else:
        source, cells = "intel", {dtype: values[dtype] for dtype in DTYPES if values.get(dtype)}
    for dtype, text in cells.items():
        # Its count of graph breaks belongs to that runner's own models and inputs, so it is left out.
        yield Expectation(
            foreign_status(text, where),
            reason=f"imported as {text.casefold()}",
            imported_from=source,
            model=values["name"],
            dtype=dtype,
        )


def foreign_status(text: str, where: str) -> Status:
    """A status of PyTorch's runner, in torchparity's terms."""
    name = choose("status", text, [*map(str, Status), *_FOREIGN_STATUSES], where)
    return _FOREIGN_STATUSES.get(name) or Status(name)


def _count(text: str, where: str) -> int | None:
    if not text:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})([.,]0+)?", text)):
        raise UsageError(f"{where}: graph_breaks must be a whole number, not {text!r}")
    return int(match[1])
