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


def test_progress_counts_the_inputs(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now[0])
    progress = terminal.Progress()
    now[0] = 30
    progress.activity([Activity(CASE, Stage.REFERENCE, "", 30, (2, 4)), Activity(CASE, Stage.RUN, "", 30, (9, 4))])
    assert capsys.readouterr().err.splitlines() == [
        "still running: detr, inductor: computing the reference, input 2 of at least 4, 30 s so far",
        "still running: detr, inductor: running, input 9, 30 s so far",
    ]


def test_every_stage_has_words():
    assert set(terminal._DOING) == set(Stage)
