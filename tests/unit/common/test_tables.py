import csv
import itertools
import re

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from torchparity.common import files, tables

quick = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


cells = st.text(st.sampled_from("ab =+-@#,;\"'|\n1é"), min_size=1).map(str.strip).filter(bool)


@quick
@given(rows=st.lists(st.tuples(cells, cells, cells), max_size=6))
def test_any_text_survives_csv_and_is_never_a_formula(rows, tmp_path):
    table = [("one", "two", "three"), *rows]
    files.write_text(tmp_path / "t.csv", tables.format_csv(table))
    read = tables.read_table(tmp_path / "t.csv", lambda cells: cells[0] == "one")
    assert [tuple(values.values()) for _, values in read.records()] == rows
    with (tmp_path / "t.csv").open(newline="", encoding="utf-8") as file:
        for cell in itertools.chain.from_iterable(csv.reader(file)):
            assert not cell.startswith(("=", "+", "-", "@")) or re.fullmatch(r"[+-]\d+", cell)
