import pytest
import torch

from torchparity import Axis, Target, Tolerance
from torchparity.common.errors import UsageError
from torchparity.models import loaded
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (torch.nn.ReLU(), "a target returns"),
        ((torch.relu, ()), "must be a torch.nn.Module"),
        ((torch.nn.ReLU(), {"input": 1}), "give keyword arguments third"),
        (Target(torch.nn.ReLU(), (torch.ones(2),), dynamic_axes=[Axis("n", {"inptu": 0})]), "Did you mean 'input'"),
        (Target(torch.nn.ReLU(), (torch.ones(2),), dynamic_axes=[Axis("n", {0: 1})]), "no dimension 1"),
    ],
)
def test_a_malformed_target_is_named(value, words):
    with pytest.raises(UsageError, match=words):
        loaded.prepare(Built(loaded.as_target(value)), CaseOptions())


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tolerance(0.1, " "),
        lambda: Tolerance(2, "why"),
        lambda: Axis("n", {}),
        lambda: Axis("n", {0: 0}, min=4, max=2),
        lambda: Target(torch.nn.ReLU(), tolerance=0.01),
        lambda: Target(torch.nn.ReLU(), dynamic_axes={"input": {0: "batch"}}),
        lambda: Target(torch.nn.ReLU(), more_inputs={"input": torch.ones(2)}),
    ],
)
def test_public_values_check_themselves(make):
    with pytest.raises(ValueError, match=r"tolerance|axis|Axis|more_inputs"):
        make()
