"""The operator suite on a compiler."""

import pytest


def test_the_tier_has_three_dtypes_and_gradients_for_the_floats(cli):
    listed = cli(
        "bench",
        "--suite",
        "operators",
        "--tier",
        "compiler",
        "--model",
        "abs",
        "--backend",
        "inductor",
        "--list",
        code=0,
    )
    axes = sorted(tuple(line.split("/")[4:6]) for line in listed.stdout.splitlines())
    assert axes == [("inference", "int64"), ("training", "bfloat16"), ("training", "float32")]


@pytest.mark.needs("g++")
def test_a_result_says_what_was_passed_to_aten(cli):
    models = [f"--model={name}" for name in ("abs", "mm", "masked_select")]
    cli("bench", "--suite", "operators", *models, "--backend", "inductor", "--samples", "2", "--out", "out", code=0)
    results = {result["model"]: result for result in cli.results("out")}
    assert results["abs"]["compilation"]["aten_calls"] == []
    assert any("mm" in name for name in results["mm"]["compilation"]["aten_calls"])
    assert results["masked_select"]["compilation"]["stats"]["graph_breaks"] > 0
    assert max(result["data"]["samples"] for result in results.values()) == 2


CRASHES_ON_VECTORS = """
import os


class Backend:
    def __init__(self, error):
        self.error = error

    def prepare(self, request):
        if any(tensor.dim() == 1 for own in request.args[0] for tensor in own):
            os.abort()
        return lambda tensors: [y + self.error * (y.dim() == 2) for y in request.module(tensors)]


wrong, right = Backend(1), Backend(0)
"""


@pytest.mark.nightly
def test_a_sample_that_crashes_hides_no_other(cli):
    cli.write("mine.py", CRASHES_ON_VECTORS)
    backends = ["--backend", "mine.py:wrong", "--backend", "mine.py:right"]
    cli("bench", "--suite", "operators", "--model", "flatten", *backends, "--out", "out", code=1)
    right, wrong = sorted(cli.results("out"), key=lambda result: result["backend"])
    assert wrong["status"] == "fail_accuracy" and "samples do not run" in wrong["detail"]
    assert right["status"] == "crash" and "the rest are right" in right["detail"]
