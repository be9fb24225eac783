import pytest
import torch

from torchparity import Target
from torchparity.backends import registry, trial
from torchparity.backends.spec import BackendSpec
from torchparity.models import subject
from torchparity.results.failure import CaseFailed, Steps
from torchparity.verdict import reference


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Imitation:
    """A back end that answers with another function."""

    supports_training = True

    def __init__(self, function):
        self.function = function

    def prepare(self, request):
        return self.function or request.module


@pytest.fixture(autouse=True)
def _one_thread_and_a_seed():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def judge(tmp_path):
    """The verdict on `model`, in this process. The back end is a name, a spec, a function to answer with, or itself."""
    folder = tmp_path / "export"

    def run(model, *args, backend=None, needs_response=True, **options):
        if not isinstance(model, Target):
            model = Target(model if isinstance(model, torch.nn.Module) else Function(model), args)
        if isinstance(backend, str | BackendSpec):
            spec = BackendSpec(base=backend) if isinstance(backend, str) else backend
            backend = registry.create(spec, lossy="precision" in options)
        elif not hasattr(backend, "prepare"):
            backend = Imitation(backend)
        try:
            built = reference.build(subject.prepare(model, **options), Steps())
        except CaseFailed as failure:
            return trial.Trial(failure.status, failure.stage, failure.detail)
        return trial.attempt(backend, built, Steps(), threads=1, folder=folder, needs_response=needs_response)

    return run
