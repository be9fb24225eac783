"""The CSV files of PyTorch's ``benchmarks/dynamo`` runner, written from results."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from torchparity.common.errors import UsageError
from torchparity.common.files import write_text
from torchparity.common.tables import format_csv, read_table
from torchparity.results import folders
from torchparity.results.payloads import CheckData
from torchparity.results.record import Case, Result, Status
from torchparity.results.store import Run

STATS = (
    "calls_captured",
    "unique_graphs",
    "fallbacks_to_eager",
    "graph_breaks",
    "unique_graph_breaks",
    "autograd_captures",
    "autograd_compiles",
    "cudagraph_skips",
)
_FIGURES = ("speedup", "abs_latency", "compilation_latency", "compression_ratio", "eager_peak_mem", "dynamo_peak_mem")
COLUMNS = {
    "accuracy": ("dev", "name", "batch_size", "accuracy", *STATS, "compilation_latency"),
    "performance": ("dev", "name", "batch_size", *_FIGURES, *STATS),
}


def _row(result: Result) -> list[object]:
    stats = result.compilation.stats if result.compilation else {}
    values: dict[str, object] = {
        "dev": result.device,
        "name": result.model,
        "batch_size": result.batch_size or CheckData.of(result).batch_size or 0,
        "accuracy": result.status,
        "compilation_latency": result.compilation.seconds if result.compilation else 0,
        **stats,
    }
    if result.status == Status.PASS and (timed := result.performance):
        values |= {} if timed.disturbed else {"speedup": timed.speedup, "abs_latency": timed.backend_ms}
        if timed.eager_peak_bytes and timed.backend_peak_bytes:
            values["compression_ratio"] = timed.eager_peak_bytes / timed.backend_peak_bytes
            values["eager_peak_mem"] = timed.eager_peak_bytes / 1e9
            values["dynamo_peak_mem"] = timed.backend_peak_bytes / 1e9
    cells = (values.get(column, 0) for column in COLUMNS[result.scenario])
    return [f"{cell:.6f}" if isinstance(cell, float) else cell for cell in cells]


def file_name(result: Case) -> str:
    """``{compiler}_{suite}_{dtype}_{mode}_{device}_{scenario}.csv``."""
    compiler = "".join(c if c.isalnum() or c in "-_." else "_" for c in result.backend)
    parts = [compiler, result.suite or result.experiment, result.dtype, result.mode, result.device]
    return "_".join([*parts, result.scenario]) + ".csv"


C = TypeVar("C", bound=Case)


def _by_file(cases: Sequence[C]) -> dict[str, list[C]]:
    """One file for each back end, suite, dtype, mode, device and scenario."""
    groups: dict[str, dict[str, list[C]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        # A name may stand only once in a file, so runs of several shapes get a file for each.
        groups[file_name(case)][case.shapes].append(case)
    return {
        name if shapes == "static" or len(by_shapes) == 1 else name.replace(".csv", f"_{shapes}.csv"): members
        for name, by_shapes in groups.items()
        for shapes, members in by_shapes.items()
    }


def file_names(cases: Sequence[Case]) -> list[str]:
    return list(_by_file(cases))


def write_all(run: Run) -> None:
    files = _by_file(run.results)
    folders.claim(run.folder, files)
    for name, members in files.items():
        rows = {result.model: _row(result) for result in members}
        write_text(run.folder / name, format_csv([COLUMNS[members[0].scenario], *rows.values()]))


def existing_rows(path: Path, scenario: str) -> list[list[str]]:
    """The rows that ``path`` has already. A file of another kind is refused, not overwritten."""
    if not path.exists():
        return []
    table = read_table(path, lambda cells: tuple(cells) == COLUMNS[scenario])
    if table.header is None and table.rows:
        raise UsageError(f"{path} does not have the columns of {scenario} results; choose another output file")
    return [list(values.values()) for _, values in table.records()]


def add_rows(path: Path, results: Sequence[Result]) -> None:
    """Add to a file that other processes also write. A model's new row replaces its old one."""
    scenario = results[0].scenario
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        rows: dict[str, Sequence[object]] = {row[1]: row for row in existing_rows(path, scenario)}
        rows |= {result.model: _row(result) for result in results}
        write_text(path, format_csv([COLUMNS[scenario], *rows.values()]))


def add_to_log_tree(root: Path, result: Result, run_folder: Path) -> None:
    """``root/{suite}/{dtype}/`` gets the result's row, and its log at the end of a ``.log`` of the same stem."""
    name = file_name(result)
    if result.shapes != "static":
        name = name.replace(".csv", f"_{result.shapes}.csv")
    table = root / (result.suite or result.experiment) / result.dtype / name
    add_rows(table, [result])
    with table.with_suffix(".log").open("ab") as log:
        log.write((run_folder / result.log).read_bytes() if result.log else b"")
