"""The common operators, each fused with a neighbour. The nightly tier adds the others, two dtypes, and gradients."""

import pytest

from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner

CASES = Planner(CheckOptions(suite=["operators"], tier="pull-request", backend=["inductor"], samples=8)).cases


@pytest.mark.parametrize("name", [pytest.param(case.model, marks=pytest.mark.case(case)) for case in CASES])
def test_operator(parity, name):
    parity.bench()
