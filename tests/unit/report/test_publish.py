"""Markdown, JUnit, annotations and the store, on records made here."""

import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from torchparity.cli.main import app
from torchparity.common.errors import UsageError
from torchparity.report import cases, overview, publish
from torchparity.report.formats import actions, junit, markdown
from torchparity.results import folders, gate, merge, store
from torchparity.results.expectations import Expectation, Expectations
from torchparity.results.plan import Environment, Plan
from torchparity.results.record import Case, Performance, Stage, Status
from torchparity.results.store import Run

HOSTILE = "=1+1 <img src=x onerror=alert(1)> a|b \\| `c` [d](http://e.f) www.g.h *i* &amp;\n::error::j %0A ##[error]k"
ENVIRONMENT = Environment(packages={"torch": "2.14.1"}, machine={"cpu": "some"})


def case(model, **axes):
    return Case(**{"experiment": "check", "model": model, "backend": "inductor"} | axes)


def failed(model, detail="boom", **more):
    return case(model).result(Status.FAIL_TO_RUN, Stage.EXPORT, detail, **more)


def passed(model):
    return case(model).result(Status.PASS, Stage.COMPARE)


def run_of(folder, results, missing=()):
    planned = [Case(**{name: getattr(r, name) for name in Case.model_fields}) for r in results]
    run = Run(folder, Plan(experiment="check", cases=[*planned, *missing]), ENVIRONMENT, results)
    store.save(run)
    return run


def document_of(run):
    return overview.describe(run, gate.judge(run))


class Rendered(HTMLParser):
    """Markdown as a browser would get it: its tags, and the text of each table cell."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.cells, self._inside = set(), [], False
        self.feed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "td":
            self._inside = True
            self.cells.append("")

    def handle_endtag(self, tag):
        self._inside &= tag != "td"

    def handle_data(self, data):
        if self._inside:
            self.cells[-1] += data


@pytest.fixture(autouse=True)
def outside_actions(monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(alphabet="ab1_*`|\\<>&;[]()!#~$:=-. ", min_size=1, max_size=24).map(str.strip))
def test_any_text_shows_as_itself_in_a_markdown_table(text):
    shown = Rendered(f"| a | b |\n| --- | --- |\n| {markdown.escape(text)} | end |\n")
    assert shown.cells == [text, "end"]
    assert shown.tags == {"table", "thead", "tbody", "tr", "th", "td"}


def test_hostile_text_stays_text_in_markdown(tmp_path):
    text = markdown.render(document_of(run_of(tmp_path, [failed(HOSTILE, HOSTILE, repeat=HOSTILE)])))
    shown, line = Rendered(text), HOSTILE.replace("\n", " ")
    assert shown.cells[1:3] == [f"fail_to_run at export: {line}", line]
    assert shown.cells.count(line) == 2  # the repeat command, and the model in the grid
    assert not shown.tags & {"img", "a", "em"}
    assert not re.search(r"^\s*(::|=)|http:|www\.", text, re.MULTILINE)


def test_hostile_text_stays_text_in_annotations(tmp_path):
    (line,) = actions.annotations(document_of(run_of(tmp_path, [failed(HOSTILE, HOSTILE)])))
    properties, message = re.fullmatch(r"::error (title=[^:,\n\r]*)::([^\n\r]*)", line).groups()
    assert "%3A%3Aerror%3A%3Aj" in properties
    assert "##[" not in line
    decoded = message.replace("%0A", "\n").replace("%25", "%").replace("\u200b", "")
    assert decoded.endswith(f"fail_to_run at export: {HOSTILE}")


def test_hostile_text_stays_text_in_junit(tmp_path):
    run = run_of(tmp_path, [failed(HOSTILE, HOSTILE + "]]>\x00\x1b")])
    (element,) = ElementTree.fromstringlist(junit.render(run, gate.judge(run))).iter("testcase")
    assert element.get("name") == run.results[0].case_id
    assert element.find("failure").get("message") == f"fail_to_run at export: {HOSTILE}]]>\ufffd\ufffd"


def test_junit_fails_for_what_the_gate_fails_for(tmp_path):
    skipped = case("skipped").result(Status.SKIPPED, Stage.PLAN, "no training")
    results = [passed("fine"), failed("known"), failed("new", repeat="torchparity check new"), passed("cured"), skipped]
    run = run_of(tmp_path, results, missing=[case("lost")])
    known = Expectations(
        Expectation(Status.FAIL_TO_RUN, case(m).case_id, reason="upstream") for m in ("known", "cured")
    )
    root = ElementTree.fromstringlist(junit.render(run, gate.judge(run, known)))
    outcomes = {e.get("name").split("/")[1]: [child.tag for child in e] for e in root.iter("testcase")}
    assert outcomes == {
        "fine": [],
        "known": ["skipped"],
        "new": ["failure"],
        "cured": ["failure"],
        "skipped": ["skipped"],
        "lost": ["error"],
    }
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == [
        "6",
        "2",
        "1",
        None,
    ]  # as Jenkins requires
    assert root[0].get("skipped") == "2"
    assert "repeat: torchparity check new" in root.find(".//failure").text


def test_the_geometric_mean_counts_only_cases_that_pass(tmp_path):
    def timed(model, speedup, status=Status.PASS):
        figures = Performance(threads=1, speedup=speedup)
        return case(model, scenario="performance").result(status, Stage.TIMING, performance=figures)

    run = run_of(tmp_path, [timed("a", 2), timed("b", 8), timed("wrong", 100, Status.FAIL_ACCURACY)])
    assert "| inductor | 2 of 3 | 4.00x | 2.00x | 8.00x |" in markdown.render(document_of(run))


def test_the_summary_shrinks_to_its_limit_and_says_what_it_left_out(tmp_path):
    document = document_of(run_of(tmp_path, [failed(f"{'<' * 900}{n}", "|" * 5000) for n in range(300)]))
    assert "250 more in the HTML report" in markdown.render(document)
    for limit in (markdown.SUMMARY_LIMIT, 100_000, 30_000, 200):
        text = markdown.render(document, limit)
        assert len(text.encode()) <= limit
        assert "FAILED" in text
    assert markdown.render(document, 10) == ""


def test_under_actions_the_summary_and_ten_annotations_come_by_themselves(tmp_path, monkeypatch, capsys):
    run = run_of(tmp_path / "run", [failed(f"{'<' * 400}{n}", "|" * 400) for n in range(60)])
    publish.publish(run, gate.judge(run))
    assert capsys.readouterr().out == ""
    summary = tmp_path / "summary"
    summary.write_text("earlier")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    publish.publish(run, gate.judge(run))
    lines = capsys.readouterr().out.splitlines()
    assert [line[:8] for line in lines] == ["::error "] * 10
    assert lines[-1].endswith("::51 more are in the report")
    for _ in range(11):
        actions.announce(document_of(run))
    assert summary.read_text().startswith("earlier\n## ")
    assert summary.read_text().count("torchparity check: FAILED") == 12
    assert summary.stat().st_size <= markdown.SUMMARY_LIMIT


def test_a_summary_that_cannot_be_written_is_said_and_costs_no_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "absent/summary"))
    run = run_of(tmp_path, [passed("a")])
    assert publish.publish(run, gate.judge(run)).exists()
    assert "cannot write the step summary" in capsys.readouterr().err


def test_only_the_end_of_a_log_inside_the_folder_is_embedded(tmp_path):
    folder = tmp_path / "run"
    (folder / "logs").mkdir(parents=True)
    (tmp_path / "outside").write_text("private")
    (folder / "logs/link.log").symlink_to(tmp_path / "outside")
    (folder / "logs/long.log").write_bytes(b"x" * 100_000 + b"\xff the end")
    names = ["../outside", str(tmp_path / "outside"), "logs/link.log", "logs/absent.log", "logs/long.log"]
    *refused, long = document_of(run_of(folder, [failed(name, log=name) for name in names])).details
    assert [detail.get("logText") for detail in refused] == [None] * 4
    assert long["logText"].endswith("the end")
    assert len(long["logText"]) < cases.LOG_BYTES + 100


def test_reports_move_aside_with_their_run(tmp_path):
    run = run_of(tmp_path, [passed("a")])
    publish.publish(run, gate.judge(run))
    aside = folders.move_aside(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["previous"]
    assert {"report.html", "summary.md", "junit.xml"} < {path.name for path in aside.iterdir()}


def test_a_truncated_last_line_costs_that_record_alone(tmp_path):
    run_of(tmp_path, [passed("first"), passed("second"), passed("third")])
    damaged = (tmp_path / "results.jsonl").read_bytes()[:-40]
    (tmp_path / "results.jsonl").write_bytes(damaged)
    done = CliRunner().invoke(app, ["report", str(tmp_path)])
    assert done.exit_code == 1
    for text in (done.output, (tmp_path / "summary.md").read_text(), (tmp_path / "report.html").read_text()):
        assert "line 3 is cut short" in text
        assert "1 of 3 cases (2 pass)" in text
    assert done.output.splitlines()[-1] == f"report: {tmp_path / 'report.html'}"
    assert (tmp_path / "results.jsonl").read_bytes() == damaged


@pytest.mark.parametrize("command", ["report", "compare"])
def test_an_empty_folder_and_a_newer_schema_are_refused(tmp_path, command):
    def error():
        done = CliRunner().invoke(app, [command, *[str(tmp_path)] * (1 + (command == "compare"))])
        assert isinstance(done.exception, UsageError)
        return str(done.exception)

    assert f"{tmp_path} holds no" in error()
    (tmp_path / "results.jsonl").write_text(json.dumps({"schema": 99, "shape": "new"}) + "\n")
    assert "line 1 has schema 99" in error()
    assert [path.name for path in tmp_path.iterdir()] == ["results.jsonl"]


def test_any_layout_of_a_plan_reads_alike(tmp_path):
    awkward = case('"cases":[ ],"settings":', variant={"cases": "x"})
    plan = Plan(experiment="check", cases=[awkward, case("b")], settings={"cases": [1], "settings": 2})
    for name in "abc":
        store.save(Run(tmp_path / name, plan, ENVIRONMENT, []))
    (tmp_path / "c/plan.json").write_text(json.dumps(plan.model_dump(), indent=2, sort_keys=True))
    a, b, c = (store.load(tmp_path / name).plan for name in "abc")
    assert a == b == c == plan
    (tmp_path / "a/plan.json").write_text(plan.model_dump_json().replace('"model":"b",', ""))
    with pytest.raises(UsageError, match="damaged: cases 1 model"):
        store.load(tmp_path / "a")


def test_gathering_a_doubled_log_leaves_both_shards_as_they_were(tmp_path):
    log = folders.log_name("a")
    shards = [run_of(tmp_path / name, [passed("a").model_copy(update={"log": log})]) for name in ("one", "two")]
    for shard in shards:
        (shard.folder / "logs").mkdir()
        (shard.folder / log).write_text(shard.folder.name)
    merge.gather(shards, tmp_path)
    assert [(tmp_path / name / log).read_text() for name in ("one", "two", ".")] == ["one", "two", "two"]
