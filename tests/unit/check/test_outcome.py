import pytest

from torchparity.check.outcome import Outcome
from torchparity.results.record import Cause, Stage, Status


def error(message):
    return Outcome(Status.FAIL_TO_RUN, Stage.EXPORT, cause=Cause(kind="error", error_type="KeyError", message=message))


@pytest.mark.parametrize(
    ("outcome", "symptom"),
    [
        (Outcome(Status.FAIL_ACCURACY, Stage.COMPARE), "wrong"),
        (Outcome(Status.TIMEOUT, Stage.COMPILE), "hang"),
        (Outcome(Status.CRASH, Stage.RUN, cause=Cause(kind="crash")), "crash"),
        (Outcome(Status.CRASH, Stage.EAGER, cause=Cause(kind="crash")), None),
        (Outcome(Status.CRASH, Stage.RUN, cause=Cause(kind="machine")), None),
        (Outcome(Status.FAIL_TO_RUN, Stage.COMPILE, cause=Cause(kind="no_graph")), None),
        (Outcome(Status.OOM, Stage.RUN), None),
    ],
)
def test_only_what_the_back_end_did_is_a_fault(outcome, symptom):
    assert outcome.symptom == symptom
    assert outcome.is_like(outcome) == (symptom is not None)
    assert not outcome.is_right


def test_errors_are_alike_whatever_the_sizes_in_their_messages():
    assert error("12 values are gone").is_like(error("3 values are gone"))
    assert not error("12 values are gone").is_like(error("no such operator"))
