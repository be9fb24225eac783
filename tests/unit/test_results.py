import codecs

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from torchparity import files
from torchparity.errors import UsageError
from torchparity.results import expectations, gate, merge, pytorch_csv, store
from torchparity.results.expectations import Expectation, Expectations
from torchparity.results.plan import Environment, Plan
from torchparity.results.record import Case, Compilation, Stage, Status
from torchparity.runner import jobs

quick = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def case(model="m", **axes):
    return Case(experiment="bench", suite="s", model=model, backend="b", **axes)


def result(model="m", status="pass", stage="compare", breaks=None, **axes):
    stats = None if breaks is None else Compilation(seconds=1, stats={"graph_breaks": breaks})
    return case(model, **axes).result(Status(status), Stage(stage), "why", compilation=stats)


def run(folder, results, models="ab", shard=None, torch="1"):
    plan = Plan(experiment="bench", cases=[case(model) for model in models], shard=shard)
    return store.Run(folder, plan, Environment(packages={"torch": torch}, machine={}), list(results))


def test_only_one_status_contains_pass():
    assert [status for status in Status if "pass" in status] == [Status.PASS]


def test_a_case_id_covers_every_axis():
    axes = {"scenario": "performance", "mode": "training", "dtype": "float16", "device": "cuda", "batch_size": 3}
    axes |= {"shapes": "dynamic", "variant": {"freezing": True}}
    assert len({case().case_id, *(case(**{name: value}).case_id for name, value in axes.items())}) == len(axes) + 1
    assert case(**axes).case_id == "s/m/b/performance/training/float16/cuda/batch=3/dynamic/freezing"


@pytest.mark.parametrize(
    ("got", "expected", "words"),
    [
        (result(), None, None),
        (result(status="inconclusive"), None, "inconclusive"),
        (result(status="crash", stage="run"), Expectation(Status.CRASH, stage=Stage.RUN), None),
        (result(status="crash", stage="export"), Expectation(Status.CRASH, stage=Stage.RUN), "expected crash at run"),
        (result(status="timeout"), Expectation(Status.CRASH), "expected crash"),
        (result(), Expectation(Status.CRASH), "unexpected pass"),
        (result(status="skipped"), Expectation(Status.PASS), "expected pass"),
        (result(breaks=3), Expectation(Status.PASS, graph_breaks=2), "3 graph break"),
        (result(breaks=1), Expectation(Status.PASS, graph_breaks=2), None),
    ],
)
def test_surprises(got, expected, words):
    message = gate.surprise(got, expected)
    assert message is None if words is None else words in message


@pytest.mark.parametrize(
    ("results", "words"),
    [
        ([result("a")], "missing"),
        ([result("a"), result("b"), result("b")], "doubled"),
        ([result("a"), result("b"), result("c")], "unplanned"),
        ([result("a", "skipped"), result("b", "skipped")], "every case was skipped"),
    ],
)
def test_an_incomplete_run_is_red(results, words, tmp_path):
    (finding,) = gate.judge(run(tmp_path, results)).findings
    assert words in finding.message


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({}, None),
        ({"torch": "2"}, "torch 1 -> 2"),
        ({"models": "abc"}, "another plan"),
        ({"shard": (1, 2)}, "given 2 times"),
        ({"shard": (2, 3)}, "different splits"),
    ],
)
def test_merge_names_shards_that_do_not_belong_together(second, words, tmp_path):
    shards = [run(tmp_path, [result("a")], shard=(1, 2)), run(tmp_path, [result("b")], **{"shard": (2, 2)} | second)]
    findings = gate.judge(merge.merge(shards, tmp_path)).findings
    assert not findings if words is None else words in findings[0].message


@quick
@given(costs=st.lists(st.floats(0, 100), max_size=40), total=st.integers(1, 9), order=st.randoms(use_true_random=False))
def test_shards_are_disjoint_complete_balanced_and_blind_to_order(costs, total, order):
    planned = [jobs.Job((case(str(number)),), cost) for number, cost in enumerate(costs)]
    shuffled = order.sample(planned, len(planned))
    shards = [jobs.select(planned, (index, total)) for index in range(1, total + 1)]
    assert sorted(id(job) for shard in shards for job in shard) == sorted(map(id, planned))
    assert set(map(id, jobs.select(shuffled, (1, total)))) == set(map(id, shards[0]))
    loads = [sum(job.cost for job in shard) for shard in shards]
    assert max(loads) - min(loads) <= max(costs, default=0) + 1e-6


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "a/b", "1/99999"])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(UsageError, match="I/N"):
        jobs.parse_shard(text)


def test_a_damaged_line_costs_only_itself(tmp_path):
    store.save(run(tmp_path, [result("a"), result("b")]))
    path = tmp_path / store.RESULTS
    path.write_bytes(path.read_bytes()[:-30])
    loaded = store.load(tmp_path)
    assert loaded.results == [result("a")]
    assert "line 2 is cut short" in loaded.warnings[0]
    assert not gate.judge(loaded).green


def test_moving_aside_takes_only_the_run(tmp_path):
    for _ in range(2):
        store.save(run(tmp_path, [result("a")]))
        store.claim(tmp_path, pytorch_csv.write_all(store.load(tmp_path)))
        (tmp_path / "notes.csv").write_text("mine")
        aside = store.move_aside(tmp_path)
        assert store.load(aside).results == [result("a")]
    assert {path.name for path in tmp_path.iterdir()} == {"notes.csv", "previous"}
    assert len(list((tmp_path / "previous").iterdir())) == 2


cells = st.text(st.sampled_from("ab =+-@#,;\"'|\n1é"), min_size=1).map(str.strip).filter(bool)


@quick
@given(rows=st.lists(st.tuples(cells, cells, cells), max_size=6))
def test_any_text_survives_csv_and_is_never_a_formula(rows, tmp_path):
    table = [("one", "two", "three"), *rows]
    files.write_text(tmp_path / "t.csv", text := files.format_csv(table))
    assert [tuple(row.cells) for row in files.read_rows(tmp_path / "t.csv")] == table
    assert files.format_csv([["=1+1", "-1.5"]]) == "'=1+1,-1.5\n" and text


CLEAN = 'case_id,status,stage,reason\nx,fail_to_run,export,"no kernel, café"\ny,OOM,,\n'


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        b"sep=;\nCase ID;Status;Stage;Reason\n\nx ; FAIL_TO_RUN;Export;no kernel, caf\xc3\xa9\n;;;\ny;oom\n",
        f'Known failures\n# a "quote\n{CLEAN}\n\n# the end'.encode(),
    ],
)
def test_an_expected_file_reads_the_same_however_it_was_saved(data, tmp_path):
    (tmp_path / "e.csv").write_bytes(data)
    assert list(expectations.read(tmp_path / "e.csv")) == [
        Expectation(Status.FAIL_TO_RUN, "x", Stage.EXPORT, reason="no kernel, café"),
        Expectation(Status.OOM, "y"),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("case_id,status\n\nx,fail_acuracy\n", "line 3: unknown status 'fail_acuracy'. Did you mean 'fail_accuracy'"),
        ("case_id,status\nx,pass\nx,crash\n", "line 3: x has another entry on line 2"),
        ("case_id,status,graph_breaks\nx,pass,few\n", "whole number"),
        ("case_id,status,graph_brakes\nx,pass,1\n", "Did you mean 'graph_breaks'"),
        ("case_id,status\nx,pass,more\n", "more cells"),
        ("a,b\n1,2\n", "no header"),
        ("# torchparity expectations, format 2\ncase_id,status\n", "upgrade"),
        ("PK\0\0", "not a text file"),
    ],
)
def test_a_bad_expected_file_is_refused(text, words, tmp_path):
    (tmp_path / "e.csv").write_text(text)
    with pytest.raises(UsageError, match=words):
        expectations.read(tmp_path / "e.csv")


def test_an_update_rewrites_only_what_ran_and_keeps_reasons(tmp_path):
    path = tmp_path / "e.csv"
    rows = [Expectation(Status.CRASH, case(model).case_id, Stage.RUN, reason="by hand") for model in "abc"]
    Expectations(rows).write(path)
    expectations.update(path, [result("a", "crash", "run"), result("b", breaks=2)])
    assert list(expectations.read(path)) == [
        rows[0],
        Expectation(Status.PASS, rows[1].case_id, graph_breaks=2),
        rows[2],
    ]


def test_a_generated_reason_loses_folders_and_keeps_links(tmp_path):
    detail = "in /home/me/lib/ops.py; see https://example.org/docs/ops.html"
    expectations.update(tmp_path / "e.csv", [case().result(Status.CRASH, Stage.RUN, detail)])
    assert (
        expectations.read(tmp_path / "e.csv").find(case()).reason == "in ops.py; see https://example.org/docs/ops.html"
    )


def test_pytorchs_and_intels_files_are_imported(tmp_path):
    pytorch, intel = tmp_path / "pytorch.csv", tmp_path / "intel.csv"
    pytorch.write_text(
        original := "name,accuracy,graph_breaks,more\n\n\n\na,pass_due_to_skip,0,x\n\n\n\nb,infra_error,4,\n"
    )
    intel.write_text("name,float32,bfloat16,float16,amp_bf16,amp_fp16\n# why\na,pass,fail_accuracy,pass,pass,OOM\n")
    row = expectations.read(pytorch).find(case("b"))
    assert (row.status, row.graph_breaks, row.imported_from) == (Status.CRASH, 4, "pytorch")
    assert expectations.read(intel).find(case("a", dtype="bfloat16")).status == Status.FAIL_ACCURACY
    backup = expectations.update(pytorch, [result("b")])
    assert backup.read_text() == original
    assert expectations.read(pytorch).find(case("a")).imported_from == "pytorch"
    assert expectations.read(pytorch).find(case("b")).status == Status.PASS


def test_rows_of_pytorchs_csv_are_replaced_by_name(tmp_path):
    path = tmp_path / "x.csv"
    for one in (result("a", "crash"), result("b"), result("a")):
        pytorch_csv.add_rows(path, [one])
    assert [(row.cells[1], row.cells[3]) for row in files.read_rows(path)] == [
        ("name", "accuracy"),
        ("a", "pass"),
        ("b", "pass"),
    ]
    with pytest.raises(UsageError, match="columns of performance"):
        pytorch_csv.add_rows(path, [result(scenario="performance")])


def test_merge_is_red_for_shards_that_imported_other_code(tmp_path):
    results = [result(model).model_copy(update={"sources": {"net.py": model, "same.py": "x"}}) for model in "ab"]
    shards = [run(tmp_path, [each], shard=(index, 2)) for index, each in enumerate(results, 1)]
    assert merge.merge(shards, tmp_path).problems == ["net.py differs between the shards"]
