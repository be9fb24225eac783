"""Generation with a cache, for one architecture of each kind. The nightly tier has the whole suite."""

import pytest

from torchparity.backends.registry import EXPORTERS
from torchparity.results.record import Case

CASES = [
    Case(experiment="bench", suite="generation", model=model, backend=backend, variant={"generate": True})
    for model in ("llama", "mistral", "mixtral", "bloom", "jamba", "whisper")
    for backend in EXPORTERS
]


@pytest.mark.parametrize(
    "name",
    [pytest.param(case.model, marks=pytest.mark.case(case), id=f"{case.model}-{case.backend}") for case in CASES],
)
def test_generation(parity, name):
    parity.bench()
