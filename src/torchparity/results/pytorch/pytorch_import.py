"""The CSV files of PyTorch's ``benchmarks/dynamo`` runner, read as results."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchparity.common.errors import UsageError
from torchparity.common.files import read_text
from torchparity.common.tables import Table, column_name, read_table
from torchparity.results.expectations_file import foreign_status
from torchparity.results.folders import PREVIOUS
from torchparity.results.pytorch.pytorch_csv import STATS
from torchparity.results.record import Case, Compilation, Performance, Result, Stage, Status
from torchparity.results.store import Run

UNKNOWN = "unknown"  # an axis that the file's name does not give
_MOST_FILES = 2000
_NAME = (
    r"(?P<backend>.+)_(?P<suite>{suites}|check)"
    r"_(?P<dtype>float32|float16|bfloat16|amp_fp16|amp_bf16|amp|int64|bool)_(?P<mode>inference|training)"
    r"_(?P<device>[a-z0-9]+)_(?:accuracy|performance)(?:_(?P<shapes>dynamic_batch|dynamic))?(?![a-z0-9_])"
)


def load(path: Path, suites: Sequence[str]) -> Run:
    """One file, or every such file in a folder and the folders under it. A file's name may name one of ``suites``."""
    run = Run(path, None, None, [])
    for file in _files(path):
        if (table := read_table(file, _is_header)).header:
            named = re.match(_NAME.format(suites="|".join(suites)), file.stem, re.IGNORECASE)
            run.results += _results(table, named, run.warnings)
        elif file == path:
            raise UsageError(
                f"{path} is not a result file of PyTorch's runner: it needs the column name, and accuracy or speedup"
            )
    return run


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    for file in path.rglob("*.[cC][sS][vV]"):
        if file.is_file() and not any(p.startswith(".") or p == PREVIOUS for p in file.relative_to(path).parts):
            found.append(file)
        if len(found) > _MOST_FILES:
            raise UsageError(f"{path} holds more than {_MOST_FILES} CSV files; name the folder of one run")
    return sorted(found)


def _is_header(cells: list[str]) -> bool:
    names = set(map(column_name, cells))
    return "name" in names and bool(names & {"accuracy", "speedup"})


def _results(table: Table, named: re.Match[str] | None, warnings: list[str]) -> list[Result]:
    results: dict[str, Result] = {}
    for line, values in table.records():
        where, last = f"{table.path}, line {line}", table.rows[-1]
        if line == last.line and len(last.cells) < len(values) and not read_text(table.path).endswith("\n"):
            warnings.append(f"{where} is cut short and was left out")
            continue
        result = _result(table.path, named, values, where)
        # That runner appends, so a file that served twice has the older row first.
        if result.case_id in results:
            warnings.append(f"{where}: {result.model} has an earlier row too; the later one counts")
        results[result.case_id] = result
    return list(results.values())


def _result(path: Path, named: re.Match[str] | None, row: dict[str, str], where: str) -> Result:
    if not row["name"]:
        raise UsageError(f"{where}: the row has no model name")
    timed = "speedup" in row
    figures = {name: _number(row, name, where) for name in ("batch_size", "compilation_latency", *STATS)}
    case = Case(
        **_axes(named, row.get("dev", "").lower().partition(":")[0]),
        model=row["name"],
        scenario="performance" if timed else "accuracy",
        batch_size=int(figures["batch_size"] or 0) or None,
    )
    status, performance = _timing(row, where) if timed else (foreign_status(row["accuracy"], where), None)
    stats = {name: int(value) for name in STATS if (value := figures[name]) is not None}
    return case.result(
        status,
        Stage.TIMING if timed else Stage.COMPARE,
        f"imported from {path.name}",
        imported=True,
        performance=performance,
        compilation=Compilation(seconds=figures["compilation_latency"] or 0, stats=stats),
    )


def _axes(match: re.Match[str] | None, device: str) -> dict[str, Any]:
    if match is None:
        return dict.fromkeys(("experiment", "suite", "backend", "dtype"), UNKNOWN) | {"device": device or UNKNOWN}
    axes: dict[str, Any] = {name: value.lower() for name, value in match.groupdict().items() if value}
    axes |= {"device": device or axes["device"], "experiment": "bench"}
    if axes["dtype"] == "amp":  # What that runner's --amp means when no --amp-dtype is given
        axes["dtype"] = "amp_fp16" if axes["device"] == "cuda" else "amp_bf16"
    if axes["suite"] == "check":
        axes |= {"suite": None, "experiment": "check"}
    return axes


def _timing(row: dict[str, str], where: str) -> tuple[Status, Performance | None]:
    """A failed row has a speed-up of 0, or a status in its place."""
    if row["speedup"][:1].isalpha() and row["speedup"].lower() not in ("nan", "inf"):
        return foreign_status(row["speedup"], where), None
    if not (speedup := _number(row, "speedup", where)):
        return Status.FAIL_TO_RUN, None
    latency = _number(row, "abs_latency", where) or None
    peaks = [_number(row, name, where) for name in ("eager_peak_mem", "dynamo_peak_mem")]
    eager_peak, backend_peak = (round(peak * 1e9) if peak else None for peak in peaks)
    return Status.PASS, Performance(
        threads=0,
        speedup=speedup,
        backend_ms=latency,
        eager_ms=latency and latency * speedup,
        eager_peak_bytes=eager_peak,
        backend_peak_bytes=backend_peak,
    )


def _number(row: dict[str, str], column: str, where: str) -> float | None:
    """That runner never groups digits, so a comma is a spreadsheet's decimal mark."""
    text = row.get(column, "")
    if text.lower() in ("", "nan", "inf", "none"):
        return None
    with suppress(ValueError):
        if 0 <= (value := float(text.replace(",", "."))) < 1e100:
            return value
    raise UsageError(f"{where}: {column} must be a number from 0 up, not {text!r}")
