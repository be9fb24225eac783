"""Known results as data: one CSV format, one updater, and importers for PyTorch's and Intel's files."""

import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from torchparity.axes import DTYPES, choose
from torchparity.errors import UsageError, nearest
from torchparity.files import write_text
from torchparity.results.record import Case, Result, Stage, Status
from torchparity.tables import Table, column_name, format_csv, read_table

FORMAT = 1
_BANNER = "# torchparity expectations, format {}"
_COLUMNS = ("case_id", "status", "stage", "graph_breaks", "reason", "imported_from", "model", "dtype")

# Statuses of PyTorch's runner that have another name here.
_FOREIGN_STATUSES = {
    "pass_due_to_skip": Status.PASS,
    "infra_error": Status.CRASH,
    "eager_1st_run_OOM": Status.OOM,
    "eager_2nd_run_OOM": Status.OOM,
    "eager_1st_run_fail": Status.EAGER_FAIL_TO_RUN,
    "eager_2nd_run_fail": Status.EAGER_FAIL_TO_RUN,
    "out_of_memory": Status.OOM,
}
_ROW_IN_A_CELL = re.compile(rf"\n.*[,;\t|] *({'|'.join([*Status, *_FOREIGN_STATUSES])}) *([,;\t|]|$)", re.I | re.M)


@dataclass(frozen=True)
class Expectation:
    """A row names one case by id. An imported row names a model, and perhaps a dtype."""

    status: Status
    case_id: str = ""
    stage: Stage | None = None
    graph_breaks: int | None = None
    reason: str = ""
    imported_from: str = ""
    model: str = ""
    dtype: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        return (self.case_id, "", "") if self.case_id else ("", self.model, self.dtype)


class Expectations:
    def __init__(self, rows: Iterable[Expectation] = ()) -> None:
        self._rows = {row.key: row for row in rows}

    def __iter__(self) -> Iterator[Expectation]:
        return iter(self._rows.values())

    def __len__(self) -> int:
        return len(self._rows)

    def find(self, case: Case) -> Expectation | None:
        """The most specific row for a case."""
        if not self._rows:
            return None
        keys = ((case.case_id, "", ""), ("", case.model, case.dtype), ("", case.model, ""))
        return next((self._rows[key] for key in keys if key in self._rows), None)

    def about(self, cases: Iterable[Case]) -> "Expectations":
        return Expectations(row for case in cases if (row := self.find(case)))

    def updated(self, results: Iterable[Result]) -> "Expectations":
        """These rows, with those of the cases that ran rewritten. A reason that still holds is kept."""
        rows = dict(self._rows)
        for result in results:
            failed = result.status.is_failure
            new = Expectation(
                result.status,
                result.case_id,
                stage=result.stage if failed else None,
                graph_breaks=result.graph_breaks,
                reason=_generated_reason(result.detail) if result.status != Status.PASS else "",
            )
            old = rows.get(new.key)
            if old and old.reason and (old.status, old.stage or new.stage) == (new.status, new.stage):
                new = replace(new, reason=old.reason)
            rows[new.key] = new
        return Expectations(rows.values())

    def write(self, path: Path) -> None:
        rows = sorted(self, key=lambda row: row.key)
        columns = _COLUMNS if any(row.imported_from or row.model for row in rows) else _COLUMNS[:5]
        table = [columns, *([getattr(row, name) for name in columns] for row in rows)]
        write_text(path, _BANNER.format(FORMAT) + "\n" + format_csv(table))


def _generated_reason(detail: str) -> str:
    """A result's detail without what differs from run to run: folders and addresses."""
    text = re.sub(r"(?<![\w./\]])(?:/[\w.+-]+)+/([\w+-]+\.\w+)", r"\1", detail)
    return " ".join(re.sub(r"\b0x[0-9a-f]{6,}", "0x", text).split())[:300]


def update(path: Path, results: Iterable[Result]) -> Path | None:
    """Rewrite the rows of the cases that ran. A foreign file is converted; its backup is returned."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f".{path.name}.lock")
    with FileLock(lock):
        known = read(path) if path.exists() else Expectations()
        backup = None
        if len(known) and "case_id" not in _table(path).names:
            backup = Path(shutil.copy(path, path.with_name(path.name + ".orig")))
        known.updated(results).write(path)
    return backup


def read(path: Path) -> Expectations:
    """Read a file in torchparity's, PyTorch's or Intel's layout."""
    table = _table(path)
    seen: dict[tuple[str, str, str], tuple[int, Expectation]] = {}
    for line, values in table.records():
        where = f"{path}, line {line}"
        if any(_ROW_IN_A_CELL.search(cell) for cell in values.values()):
            raise UsageError(f"{where}: a cell begins with a quote that is not closed, and so takes in the next rows")
        for row in [_own_row(values, where)] if "case_id" in table.names else _foreign_rows(values, where):
            first_line, first = seen.setdefault(row.key, (line, row))
            if first != row:
                raise UsageError(f"{where}: {row.case_id or row.model} has another entry on line {first_line}")
    return Expectations(row for _, row in seen.values())


def _is_header(cells: list[str]) -> bool:
    names = set(map(column_name, cells))
    return {"case_id", "status"} <= names or ("name" in names and bool({"accuracy", *DTYPES} & names))


def _table(path: Path) -> Table:
    table = read_table(path, _is_header)
    above = "\n".join(table.preamble if table.header else [row.cells[0] for row in table.rows])
    banner = re.search(_BANNER.format(r"(\d+)").replace(", ", r"\W+"), above, re.IGNORECASE)
    if banner and int(banner[1]) > FORMAT:
        raise UsageError(f"{path} has format {banner[1]}, but this torchparity reads up to {FORMAT}: upgrade it")
    if table.header is None and (first := next((row for row in table.rows if not row.is_comment), None)):
        raise UsageError(
            f"{path}, line {first.line}: no header of an expectations file. It needs the columns case_id and "
            "status; or name and accuracy, as in PyTorch's files; or name and a column for each dtype, as in Intel's"
        )
    if table.header and "case_id" in table.names:
        for name in set(table.names) - {*_COLUMNS, ""}:
            if (match := nearest(name, _COLUMNS)) and match not in table.names and len(name) > 4:
                raise UsageError(f"{path}, line {table.header.line}: unknown column {name!r}. Did you mean {match!r}?")
    return table


def _own_row(values: dict[str, str], where: str) -> Expectation:
    if not values.get("case_id") and not values.get("model"):
        raise UsageError(f"{where}: the row has no case_id")
    return Expectation(
        Status(choose("status", values.get("status", ""), Status, where)),
        values.get("case_id", ""),
        Stage(choose("stage", values["stage"], Stage, where)) if values.get("stage") else None,
        _count(values.get("graph_breaks", ""), where),
        values.get("reason", ""),
        values.get("imported_from", ""),
        values.get("model", ""),
        choose("dtype", values["dtype"], DTYPES, where) if values.get("dtype") else "",
    )


def _foreign_rows(values: dict[str, str], where: str) -> Iterator[Expectation]:
    if not values.get("name"):
        raise UsageError(f"{where}: the row has no model name")
    if "accuracy" in values:
        source, cells = "pytorch", {"": values["accuracy"]}
    else:
        source, cells = "intel", {dtype: values[dtype] for dtype in DTYPES if values.get(dtype)}
    for dtype, text in cells.items():
        yield Expectation(
            foreign_status(text, where),
            graph_breaks=_count(values.get("graph_breaks", ""), where),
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
