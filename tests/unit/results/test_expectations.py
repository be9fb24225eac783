import codecs

import pytest

from torchparity.common.errors import UsageError
from torchparity.results import expectations_file
from torchparity.results.expectations import Expectation
from torchparity.results.plan import Environment
from torchparity.results.record import Case, Compilation, Stage, Status


def case(model="m", **axes):
    return Case(experiment="bench", suite="s", model=model, backend="b", **axes)


def result(model="m", status="pass", stage="compare", breaks=None, **axes):
    stats = None if breaks is None else Compilation(seconds=1, stats={"graph_breaks": breaks})
    return case(model, **axes).result(Status(status), Stage(stage), "why", compilation=stats)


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
    assert list(expectations_file.read(tmp_path / "e.csv")) == [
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
        ('case_id,status,reason\n\nx,crash,"slow\ny,crash,why\n', "line 3: a cell begins with a quote that is not"),
        ('case_id,status,reason\nx,crash,"slow\ny,crash,5 inch"\n', "line 2: a cell begins with a quote that is not"),
        ("# torchparity expectations, format 4\ncase_id,status\n", "upgrade"),
        ("PK\0\0", "not a text file"),
    ],
)
def test_a_bad_expected_file_is_refused(text, words, tmp_path):
    (tmp_path / "e.csv").write_text(text)
    with pytest.raises(UsageError, match=words):
        expectations_file.read(tmp_path / "e.csv")


def test_an_update_rewrites_only_what_ran_and_keeps_reasons(tmp_path):
    path = tmp_path / "e.csv"
    rows = [Expectation(Status.CRASH, case(model).case_id, Stage.RUN, reason="by hand") for model in "abc"]
    expectations_file.write(path, rows)
    expectations_file.update(path, [result("a", "crash", "run"), result("b", breaks=2)])
    assert list(expectations_file.read(path)) == [
        rows[0],
        Expectation(Status.PASS, rows[1].case_id, graph_breaks=2),
        rows[2],
    ]


def test_a_generated_reason_loses_folders_and_keeps_links(tmp_path):
    detail = "in /home/me/lib/ops.py; see https://example.org/docs/ops.html"
    expectations_file.update(tmp_path / "e.csv", [case().result(Status.CRASH, Stage.RUN, detail)])
    assert (
        expectations_file.read(tmp_path / "e.csv").find(case()).reason
        == "in ops.py; see https://example.org/docs/ops.html"
    )


def test_pytorchs_and_intels_files_are_imported(tmp_path):
    pytorch, intel = tmp_path / "pytorch.csv", tmp_path / "intel.csv"
    pytorch.write_text(
        original := "name,accuracy,graph_breaks,more\n\n\n\na,pass_due_to_skip,0,x\n\n\n\nb,infra_error,4,\n"
    )
    intel.write_text("name,float32,bfloat16,float16,amp_bf16,amp_fp16\n# why\na,pass,fail_accuracy,pass,pass,OOM\n")
    row = expectations_file.read(pytorch).find(case("b"))
    assert (row.status, row.graph_breaks, row.imported_from) == (Status.CRASH, None, "pytorch")
    assert expectations_file.read(intel).find(case("a", dtype="bfloat16")).status == Status.FAIL_ACCURACY
    backup = expectations_file.update(pytorch, [result("b")])
    assert backup.read_text() == original
    assert expectations_file.read(pytorch).find(case("a")).imported_from == "pytorch"
    assert expectations_file.read(pytorch).find(case("b")).status == Status.PASS


def test_an_update_keeps_the_users_columns_and_comments(tmp_path):
    path, name = tmp_path / "e.csv", case("a").case_id
    path.write_text(f"# ours\ncase_id;status;owner;ticket\n# flaky?\n{name};crash;vision team;T-1\n# the end\n")
    expectations_file.update(path, [result("a"), result("b")])
    lines = path.read_text().splitlines()
    assert [line for line in lines if line[0] == "#"][1:] == ["# ours", "# flaky?", "# the end"]
    assert f"{name};pass;vision team;T-1" in lines


@pytest.mark.parametrize(
    ("torch", "platform", "status"),
    [("2.14.1", "Linux x86_64", "crash"), ("2.17.0a0+git1", "Linux x86_64", "OOM"), ("2.16.0", "Linux arm64", "pass")],
)
def test_a_row_may_hold_for_some_versions_or_processors(tmp_path, torch, platform, status):
    rows = ["pass,,", "crash,torch<2.15,", "OOM,torch>=2.15,x86_64"]
    text = "case_id,status,versions,processor\n" + "".join(f"{case().case_id},{row}\n" for row in rows)
    (tmp_path / "e.csv").write_text(text)
    here = Environment(packages={"torch": torch}, machine={"platform": platform})
    assert expectations_file.read(tmp_path / "e.csv").find(case(), here).status == status
