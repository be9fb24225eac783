import pytest

from torchparity.report import advice
from torchparity.results.record import Accuracy, Case, Cause, Metric, Quality, Stage, Status

CASE = Case(experiment="check", model="detr", backend="inductor")


@pytest.mark.parametrize(
    ("status", "cause", "words"),
    [
        (Status.TIMEOUT, None, "--timeout"),
        (Status.MODEL_FAIL_TO_LOAD, Cause(kind="error", error_type="ModuleNotFoundError"), "Install"),
        (Status.FAIL_TO_RUN, Cause(kind="eager_fallback"), "graph_breaks"),
        (Status.FAIL_TO_RUN, Cause(kind="error", lacking="no translation"), "opset"),
        (Status.FAIL_ACCURACY, None, "explain"),
        (Status.INCONCLUSIVE, Cause(kind="not_checked", advice="Lower the tolerance."), "Lower the"),
    ],
)
def test_a_failure_says_what_to_do(status, cause, words):
    assert words in advice.for_result(CASE.result(status, Stage.RUN, cause=cause, explain="torchparity explain"))


def test_the_words_of_a_detail_decide_nothing():
    plain, worded = (CASE.result(Status.FAIL_TO_RUN, Stage.EXPORT, detail) for detail in ("", "unsupported: no acosh"))
    assert advice.for_result(worded) == advice.for_result(plain)


def test_a_pass_needs_no_advice():
    assert not advice.for_result(CASE.result(Status.PASS, Stage.COMPARE))


@pytest.mark.parametrize(("is_met", "words"), [(False, "--float-onnx"), (True, "rewrite that step")])
def test_a_missed_requirement_is_not_mended_by_a_rewrite(is_met, words):
    metric = Metric(name="snr", output="out", value=20, interval=(19, 21), requirements={"snr>=X": is_met})
    accuracy = Accuracy(reference="eager", inputs=[], outputs=1, quality=Quality(examples=64, metrics=[metric]))
    result = CASE.result(Status.FAIL_ACCURACY, Stage.COMPARE, accuracy=accuracy, explain="torchparity explain")
    assert words in advice.for_result(result)
