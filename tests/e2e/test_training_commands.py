"""``amp`` and ``finetune`` as users run them, on two processes."""

import shlex
import socket

import pytest


def test_amp_runs_a_subset_on_two_ranks(cli):
    axes = ["--opt-level", "o1", "--opt-level", "O2", "--loss-scale", "128", "--keep-batchnorm-fp32", "false"]
    finished = cli("amp", *axes, "--optimizer", "sgd", "--batch-size", 2, "--nproc", 2, "--out", "out", code=0)
    skipped, compared = cli.results("out")
    assert (skipped["status"], compared["status"]) == ("skipped", "pass")
    assert compared["data"]["curves"]["multi-tensor"] == compared["data"]["curves"]["per-tensor"]
    assert "on each of 2 processes" in finished.stdout and "skipped 1: O1 casts operations" in finished.stdout
    assert cli(*shlex.split(compared["repeat"])[1:], "--list", code=0).stdout == compared["case_id"] + "\n"


@pytest.mark.nightly
def test_finetune_runs_under_accelerate_launch(cli):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # The launcher's own precision and compiler must not leak into the eager float32 arm.
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    launcher += ["--mixed_precision=bf16", "--dynamo_backend=eager", "-m", "torchparity"]
    small = ["--steps", 15, "--seeds", 2, "--eval-examples", 70, "--backend", "eager", "--dtype", "float32"]
    finished = cli("finetune", "--dataset", "digits", *small, "--out", "out", program=launcher, code=0)
    (result,) = cli.results("out")
    assert (result["status"], result["variant"]["nproc"]) == ("pass", 2)
    assert finished.stdout.count("PASSED: 1 case (1 pass)") == 1
    listed = cli(*shlex.split(result["repeat"])[1:], "--list", code=0).stdout
    assert listed == result["case_id"].replace("/nproc=2", "") + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["finetune", "--task", "summarization"], "unknown task 'summarization'"),
        (["amp", "--opt-level", "O4"], "unknown opt level 'O4'"),
        (["amp", "--dataset", "absent"], "absent is not a folder"),
        (["amp", "--baseline", "reports/amp"], "would replace its own baseline"),
    ],
)
def test_bad_usage_is_refused_with_nothing_written(cli, arguments, message):
    assert message in cli(*arguments, code=2).stderr
    assert not list(cli.folder.iterdir())
