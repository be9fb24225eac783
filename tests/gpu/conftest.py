import pytest
import torch

from torchparity import Target
from torchparity.backends import registry
from torchparity.backends.base import BaseBackend
from torchparity.backends.candidate.backend import Candidate
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.hardware import health
from torchparity.models.case_options import CaseOptions


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture(autouse=True)
def _a_gpu_and_a_seed():
    if not torch.cuda.is_available():
        pytest.exit("these tests need a CUDA GPU, and torch sees none", returncode=2)
    torch.manual_seed(0)
    yield
    assert not health.why_lost()


@pytest.fixture
def check(tmp_path):
    """The outcome on the GPU, in this process. The back end is a name or a candidate."""

    def run(model, *args, backend, **options):
        if not isinstance(model, Target):
            model = Target(model if isinstance(model, torch.nn.Module) else Function(model), args)
        if not isinstance(backend, BaseBackend):
            backend = registry.create(backend) if isinstance(backend, str) else Candidate.of(backend)
        return run_check(model, backend, CaseOptions(**{"device": "cuda"} | options), Workspace(tmp_path))

    return run
