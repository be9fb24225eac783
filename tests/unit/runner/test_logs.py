from torchparity.runner import logs


def test_a_log_keeps_its_start_and_end(tmp_path):
    log = logs.CaseLog(tmp_path / "log")
    for chunk in (b"start", *[b"x" * 2**16] * 40, b"end"):
        log.write(chunk)
    log.close("verdict")
    text = (tmp_path / "log").read_text()
    assert text.startswith("start") and text.endswith("endverdict\n") and "left out" in text
    assert len(text) < 2**20
