import pytest
import torch

from torchparity import Target
from torchparity.backends import registry, user
from torchparity.backends.base import BaseBackend
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.runner.channel import Channel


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
def check(tmp_path):
    """The outcome for `model`, in this process. The back end is a name, a function to answer with, or itself."""

    def run(model, *args, backend=None, constants_count=False, **options):
        if not isinstance(model, Target):
            model = Target(model if isinstance(model, torch.nn.Module) else Function(model), args)
        if isinstance(backend, str):
            backend = registry.create(backend)
        elif not isinstance(backend, BaseBackend):
            backend = user.adopt(backend if hasattr(backend, "prepare") else Imitation(backend))
        built = Built(model, constants_count=constants_count)
        return run_check(built, backend, CaseOptions(**options), Workspace(tmp_path / "export"))

    return run


class Collector(Channel):
    """A worker's end of its channel, with nobody to wait for."""

    def __init__(self):
        super().__init__(None)
        self.results = []

    def deliver(self, result):
        self.results.append(type(result).model_validate_json(result.model_dump_json()))


@pytest.fixture
def collector():
    return Collector
