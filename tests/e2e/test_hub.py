import socket

import pytest


@pytest.mark.parametrize(("listens", "reason"), [(True, "did not answer within 6 s"), (False, "refused")])
def test_a_hub_that_cannot_be_reached_is_a_usage_error(cli, listens, reason):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        cli.env.pop("HF_HUB_OFFLINE", None)
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.getsockname()[1]}", "HF_HOME": "cache", "no_proxy": "*"}
        message = cli("check", "hf:owner/name", env=env, code=2).stderr
    assert reason in message and "hf download owner/name" in message
    assert not (cli.folder / "reports/check/plan.json").exists()
