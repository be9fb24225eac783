import pytest

from torchparity.common.errors import UsageError
from torchparity.runner import ranks


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("ACCELERATE_USE_FSDP", "true", "without FSDP"), ("WORLD_SIZE", "2", "is not set"), ("PMI_SIZE", "2", "mpirun")],
)
def test_a_launch_that_cannot_work_is_refused(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=message):
        ranks.processes()
