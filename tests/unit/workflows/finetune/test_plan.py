import sys

import pytest

from torchparity.common.errors import UsageError
from torchparity.workflows.finetune import plan
from torchparity.workflows.finetune.options import FinetuneOptions
from torchparity.workflows.finetune.tasks import IMAGES, LANGUAGE, TEXT, Setup


def experiment(**chosen):
    return plan.experiment(FinetuneOptions(**chosen))


def test_the_default_plan_has_every_task_in_two_precisions():
    cases = experiment().cases
    assert {(case.variant["task"], case.variant["dataset"]) for case in cases} == {
        (TEXT, "python-docs"), (LANGUAGE, "python-docs"), (IMAGES, "digits"),
    }  # fmt: skip
    assert [case.dtype for case in cases] == ["float32", "amp_fp16"] * 3


def test_a_model_gets_the_standard_data_and_named_data_its_task():
    assert experiment(task=[TEXT], model="owner/bert").cases[0].variant["dataset"] == "mrpc"
    assert {case.variant["task"] for case in experiment(dataset="beans").cases} == {IMAGES}


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"task": ["language_modelling"]}, "Did you mean 'language_modeling'"),
        ({"model": "owner/bert"}, "need --task"),
        ({"task": [TEXT], "dataset": "beans"}, "beans is data for cv_classification"),
        ({"task": [TEXT], "dataset": "absent.csv"}, "unknown file or folder 'absent.csv'"),
        ({"dtype": ["bfloat16"]}, "`torchparity amp` trains in pure bfloat16"),
        ({"learning_rate": float("nan")}, "above 0"),
        ({"label_column": "y"}, "need --dataset"),
        ({"dataset": "mrpc", "encoding": "czech"}, "unknown encoding 'czech'"),
        ({"backend": ["dynamo-onnx"]}, "inference only"),
    ],
)
def test_a_bad_selection_is_refused(chosen, message):
    with pytest.raises(UsageError, match=message):
        experiment(**chosen)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(UsageError, match=r"needs accelerate.*\.\[train\]"):
        plan.require_extra()


def test_the_encoding_reaches_the_worker_and_the_command_to_repeat():
    planned = experiment(dataset="mrpc", encoding="cp1250")
    assert Setup.of(planned.cases[0]).encoding == "cp1250"
    assert "--encoding cp1250" in " ".join(planned.repeat(planned.cases[0]))
