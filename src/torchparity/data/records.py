"""CSV, JSON and Parquet files as examples, for ``check`` and ``finetune`` alike."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torchparity.common.errors import UsageError, describe
from torchparity.common.files import MAX_TEXT_BYTES
from torchparity.common.tables import delimiter_of, filled, split_line, split_rows
from torchparity.data import text
from torchparity.data.columns import Columns, listed
from torchparity.models.examples import Example

JSON = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".parquet", *JSON)
_TITLE_LINES = 100
_COMMENT = re.compile(r'"?(#+( |$)|sep=)')
_NO_NAME = re.compile(r"[-+]?[\d.,]+|.* .*[.?!]|(\S+ ){4}.*", re.DOTALL)  # a number or a sentence
_Records = Iterator[tuple[str, Mapping[str, Any]]]


def examples(path: Path, columns: Columns, encoding: str | None, notes: dict[str, None]) -> Iterator[Example]:
    """An example's value is the list of its input cells. An empty label is None."""
    if path.suffix.lower() == ".parquet":
        names = next((list(record) for _, record in _parquet(path)), [])
        records = _parquet(path)
    elif path.suffix.lower() in JSON:
        names = list({name: None for _, record in _json(path, encoding) for name in record})
        records = _json(path, encoding)
    else:
        names, records = _table(path, columns, encoding, notes)
    if not names:
        return
    inputs, label = columns.choose(names, str(path))
    unused = [name for name in names if name and name not in (*inputs, label)]
    if unused and not columns.inputs:
        notes[f"{path}: the input was taken from {listed(inputs)}, and {listed(unused)} left out"] = None
    for where, record in records:
        for name in inputs:
            if record.get(name) is None or (record[name] == "" and not columns.may_be_empty):
                raise UsageError(f"{where}: {name!r} is empty")
        own = record.get(label) if label else None
        is_empty = str(own).strip() in ("", "nan", "NaN")
        yield Example(where, [record[name] for name in inputs], None if is_empty else own)


def _table(path: Path, columns: Columns, encoding: str | None, notes: dict[str, None]) -> tuple[list[str], _Records]:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB; save it as Parquet")
    lines = text.read(path, encoding).split("\n")
    if not "".join(lines).strip():
        return [], iter(())
    start, delimiter = _header(path, lines, columns)
    header, *rows = split_rows(path, lines, start, delimiter, strict=True)
    names, records = header.cells, []
    left_out = [number for number, line in enumerate(lines[:start], 1) if line.strip()]
    for row in rows:
        where, is_short = f"{path}, line {row.line}", len(row.cells) < len(names)
        if row.cells == names or (is_short and row.is_comment):
            left_out.append(row.line)
        elif is_short and len(row.cells) == 1 and delimiter in row.cells[0]:
            raise UsageError(f"{where}: the whole row is in quotes, so it has one cell of {len(names)}")
        else:
            records.append((where, dict(zip(names, filled(row.cells, len(names), where), strict=True))))
    if not columns.inputs and columns.count_known(names) < 2:  # One usual name may be a data cell, such as `question`.
        for name in filter(None, names):
            if _NO_NAME.fullmatch(name) or any(record[name] == name for _, record in records):
                raise _no_header(f"{path}, line {header.line}", names, columns)
        notes[f"{path}: line {header.line} was taken for the header, with the columns {listed(names)}"] = None
    if rows and len(names) > 1 and rows[-1].cells[0].rstrip(":") in ("Total", "TOTAL", "Totals", "Grand Total"):
        raise UsageError(f"{path}, line {rows[-1].line} looks like a row of totals; remove it, or move an example up")
    if left_out:
        notes[f"{path}: left out {len(left_out)} row(s) as titles or comments, from line {left_out[0]}"] = None
    return names, iter(records)


def _header(path: Path, lines: list[str], columns: Columns) -> tuple[int, str]:
    """The header's place and its delimiter. It names a known column, and no row of data stands above it."""
    content = [(number, line) for number, line in enumerate(lines) if line.strip()][:_TITLE_LINES]
    headers = []
    for place, (number, line) in enumerate(content):
        delimiter = "\t" if path.suffix.lower() == ".tsv" and delimiter_of(line) not in line else delimiter_of(line)
        cells = split_line(line, delimiter)
        above = [split_line(title, delimiter) for _, title in content[:place] if not _COMMENT.match(title)]
        has_only_titles = all(len(cells) > 1 and not any(title[1:]) and "```" not in title[0] for title in above)
        if columns.count_known(cells) and has_only_titles:
            headers.append((number, delimiter))
            if not _COMMENT.match(line):  # A comment that names the columns yields to a header below it.
                break
    if headers:
        return headers[-1]
    number, line = next((each for each in content if not _COMMENT.match(each[1])), content[0])
    raise _no_header(f"{path}, line {number + 1}", split_line(line, delimiter_of(line)), columns)


def _no_header(where: str, cells: list[str], columns: Columns) -> UsageError:
    missing = f"no column {listed(columns.inputs)}" if columns.inputs else "no header with usual names"
    return UsageError(
        f"{where}: found {missing}, but the cells {listed(cells)}. If these are the names of the columns, name the "
        f"model's input with {columns.flag}. Otherwise make the first line a header, such as text,label"
    )


def _json(path: Path, encoding: str | None) -> _Records:
    """A value on each line, or in a .json file one list of them."""
    whole = text.read(path, encoding) if path.suffix.lower() == ".json" else ""
    whole = re.sub(r"(?m)^[ \t]*(#|//).*", "", whole)
    is_list = whole.lstrip().startswith("[")
    if _holds_columns(whole):
        raise UsageError(
            f"{path} is one object with {listed(list(json.loads(whole)))}, not a list of examples; "
            "save a list of objects, as pandas does with to_json(orient='records')"
        )
    for line, piece in enumerate([whole] if is_list else text.lines(path, encoding), 1):
        if not piece.strip() or piece.lstrip().startswith(("#", "//")):
            continue
        try:
            value = json.loads(piece.rstrip())
        except (ValueError, RecursionError) as error:
            where = f"{path}, line {line + getattr(error, 'lineno', 1) - 1}"
            raise UsageError(f"{where} is not JSON: {getattr(error, 'msg', 'too deep or long')}") from None
        if not is_list and isinstance(value, list) and any(isinstance(each, dict) for each in value):
            raise UsageError(f"{path}, line {line} is a list of examples; put each on a line, or call the file .json")
        for number, record in enumerate(value, 1) if is_list else [(line, value)]:
            where = f"{path}, {'example' if is_list else 'line'} {number}"
            yield where, record if isinstance(record, dict) else {"text": record}


def _holds_columns(whole: str) -> bool:
    """Such a file would be read as a single example."""
    if not whole.lstrip().startswith("{"):
        return False
    try:
        return any(isinstance(value, list | dict) for value in json.loads(whole).values())
    except (ValueError, RecursionError):  # It has a value on each line.
        return False


def _parquet(path: Path) -> _Records:
    import pyarrow.parquet

    try:
        rows = (row for part in pyarrow.parquet.ParquetFile(path).iter_batches(256) for row in part.to_pylist())
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"cannot read {path} as Parquet: {describe(error, 150)}") from None
