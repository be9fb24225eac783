import pytest

from torchparity.report import advice, terminal
from torchparity.results.record import Activity, Case, Cause, Stage, Status

CASE = Case(experiment="check", model="detr", backend="inductor")


def test_a_log_gets_an_occasional_line_for_a_long_case(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now[0])
    progress = terminal.Progress()
    for now[0] in range(65):
        progress.activity([Activity(CASE, Stage.EXPORT, "", now[0]), Activity(CASE, Stage.LOAD, "", 1)])
    expected = [f"still running: detr, inductor: exporting, {seconds} s so far" for seconds in (20, 40, 60)]
    assert capsys.readouterr().err.splitlines() == expected


def test_every_stage_has_words():
    assert set(terminal._DOING) == set(Stage)


@pytest.mark.parametrize(
    ("status", "detail", "cause", "words"),
    [
        (Status.TIMEOUT, "", None, "--timeout"),
        (Status.MODEL_FAIL_TO_LOAD, "", Cause(kind="error", error_type="ModuleNotFoundError"), "Install"),
        (Status.FAIL_TO_RUN, "", Cause(kind="eager_fallback"), "graph_breaks"),
        (Status.FAIL_TO_RUN, "", Cause(kind="error", lacking="no translation"), "opset"),
        (Status.FAIL_ACCURACY, "", None, "explain"),
        (Status.INCONCLUSIVE, "could not have failed: by more than the stated tolerance of 0.9", None, "Lower the"),
        (Status.INCONCLUSIVE, "could not have failed: the only input, since the search is off", None, "search on"),
    ],
)
def test_a_failure_says_what_to_do(status, detail, cause, words):
    assert words in advice.for_result(
        CASE.result(status, Stage.RUN, detail, cause=cause, explain="torchparity explain")
    )


def test_a_pass_needs_no_advice():
    assert not advice.for_result(CASE.result(Status.PASS, Stage.COMPARE))
