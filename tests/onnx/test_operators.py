"""The pull-request tier of the operator table. The nightly tier is `torchparity bench --tier nightly`."""

import pytest

from torchparity.backends.registry import EXPORTERS
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner


def planned_cases():
    return Planner(CheckOptions(suite=["operators"], tier="pull-request", backend=list(EXPORTERS))).cases


@pytest.mark.parametrize(
    "name", [pytest.param(f"{case.model}-{case.backend}", marks=pytest.mark.case(case)) for case in planned_cases()]
)
def test_operator(parity, name):
    parity.bench()
