import pytest

from torchparity.common import private_api
from torchparity.common.errors import UsageError
from torchparity.hardware import devices


@pytest.mark.parametrize(
    ("name", "words"), [("cdua", "Did you mean 'cuda'"), ("cuda:99", "not available"), ("xpu:99", "not available")]
)
def test_an_absent_device_is_refused(name, words):
    with pytest.raises(UsageError, match=words):
        devices.check(name)


def test_gpus_are_found_without_starting_a_driver(tmp_path):
    (tmp_path / "nvidiactl").touch()
    assert devices.drivers_present(["cuda"], tmp_path) and not devices.drivers_present(["xpu"], tmp_path)


def test_a_private_api_that_has_moved_is_named():
    with pytest.raises(UsageError, match=r"needs torch\.jit\.gone, a private API that torch 2"):
        private_api.get("torch.jit:gone")
