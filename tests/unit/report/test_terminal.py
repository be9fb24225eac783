from torchparity.report import terminal
from torchparity.results.record import Activity, Case, Stage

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
