"""A container's limits, read from control groups as the kernel lays them out."""

import sys

import pytest

from torchparity.common.errors import UsageError
from torchparity.runner import machine

MIB = 2**20
VERSION_1 = {
    "own": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
    "cpu,cpuacct/docker/abc/cpu.cfs_quota_us": "50000\n",
    "cpu,cpuacct/docker/abc/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/memory.usage_in_bytes": "1\n",
    "memory/docker/abc/memory.limit_in_bytes": f"{100 * MIB}\n",
    "memory/docker/abc/memory.usage_in_bytes": f"{70 * MIB}\n",
    "memory/docker/abc/memory.stat": f"inactive_file 0\ntotal_inactive_file {10 * MIB}\n",
}
# The limits are on an ancestor, as with a Kubernetes pod or a Slurm job.
VERSION_2 = {
    "own": "0::/pod/step\n",
    "pod/step/cpu.max": "max 100000\n",
    "pod/step/memory.max": "max\n",
    "pod/step/memory.current": f"{MIB}\n",
    "pod/cpu.max": "100000 100000\n",
    "pod/memory.max": f"{100 * MIB}\n",
    "pod/memory.current": f"{70 * MIB}\n",
    "pod/memory.stat": f"anon {60 * MIB}\ninactive_file {4 * MIB}\nactive_file {6 * MIB}\n",
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
def test_a_containers_limits_count_and_its_file_cache_is_free(lay_out, files):
    lay_out(files)
    assert machine.cores() == 1
    assert machine.free_memory() == 40 * MIB


def test_a_group_without_limits_changes_nothing(lay_out):
    unlimited = machine.cores()
    lay_out({name: text for name, text in VERSION_2.items() if name == "own" or "step" in name})
    assert machine.cores() == unlimited
    assert machine.free_memory() > 100 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_cgroups", lambda controller: [tmp_path])
    limits = {
        "cpu.max": "50000 100000",
        "memory.max": "9000",
        "memory.current": "5000",
        "memory.stat": "inactive_file 100",
    }
    for name, text in limits.items():
        (tmp_path / name).write_text(text + "\n")
    assert (machine.cores(), machine.free_memory()) == (1, 4100)


def test_other_systems_are_told_what_to_use(capsys):
    with pytest.raises(UsageError, match="Use WSL"):
        machine.refuse_unsupported("win32")
    machine.refuse_unsupported("darwin")
    assert "use a Linux container" in capsys.readouterr().err
