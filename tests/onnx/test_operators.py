"""The pull-request tier of the operator table. The nightly tier is `torchparity bench --tier nightly`."""

import pytest

from torchparity.backends.spec import EXPORTERS
from torchparity.cli.selection import Flags, Selection
from torchparity.experiments.parity.plan import suite_models


def planned_cases():
    selection = Selection(Flags(backend=EXPORTERS))
    selection.add_suite_models(suite_models(["operators"]), "pull-request")
    return selection.cases


@pytest.mark.parametrize(
    "name", [pytest.param(f"{case.model}-{case.backend}", marks=pytest.mark.case(case)) for case in planned_cases()]
)
def test_operator(parity, name):
    parity.bench()
