import pytest

from torchparity.common.errors import UsageError
from torchparity.results import folders, gate, store
from torchparity.results.plan import Environment, Plan
from torchparity.results.pytorch import pytorch_csv
from torchparity.results.record import Case, Compilation, Stage, Status


def case(model="m", **axes):
    return Case(experiment="bench", suite="s", model=model, backend="b", **axes)


def result(model="m", status="pass", stage="compare", breaks=None, **axes):
    stats = None if breaks is None else Compilation(seconds=1, stats={"graph_breaks": breaks})
    return case(model, **axes).result(Status(status), Stage(stage), "why", compilation=stats)


def run(folder, results, models="ab", shard=None, torch="1"):
    plan = Plan(experiment="bench", cases=[case(model) for model in models], shard=shard)
    return store.Run(folder, plan, Environment(packages={"torch": torch}, machine={}), list(results))


def test_a_damaged_line_costs_only_itself(tmp_path):
    store.save(run(tmp_path, [result("a"), result("b")]))
    path = tmp_path / folders.RESULTS
    path.write_bytes(path.read_bytes()[:-30])
    loaded = store.load(tmp_path)
    assert loaded.results == [result("a")]
    assert "line 2 is cut short" in loaded.warnings[0]
    assert not gate.judge(loaded).passed


def test_moving_aside_takes_only_the_run(tmp_path):
    for _ in range(2):
        store.save(run(tmp_path, [result("a")]))
        pytorch_csv.write_all(store.load(tmp_path))
        (tmp_path / "notes.csv").write_text("mine")
        aside = folders.move_aside(tmp_path)
        assert store.load(aside).results == [result("a")]
    assert {path.name for path in tmp_path.iterdir()} == {"notes.csv", "previous"}
    assert len(list((tmp_path / "previous").iterdir())) == 2


def test_rows_of_pytorchs_csv_are_replaced_by_name(tmp_path):
    path = tmp_path / "x.csv"
    for one in (result("a", "crash"), result("b"), result("a")):
        pytorch_csv.add_rows(path, [one])
    assert [tuple(line.split(",")[1:4:2]) for line in path.read_text().splitlines()] == [
        ("name", "accuracy"),
        ("a", "pass"),
        ("b", "pass"),
    ]
    with pytest.raises(UsageError, match="columns of performance"):
        pytorch_csv.add_rows(path, [result(scenario="performance")])
