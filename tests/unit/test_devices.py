import pytest

from torchparity import devices
from torchparity.errors import UsageError


@pytest.mark.parametrize(
    ("name", "words"), [("cdua", "Did you mean 'cuda'"), ("cuda:99", "not available"), ("xpu:99", "not available")]
)
def test_an_absent_device_is_refused(name, words):
    with pytest.raises(UsageError, match=words):
        devices.check(name)
