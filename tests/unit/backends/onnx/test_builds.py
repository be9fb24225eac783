import pytest

from torchparity.backends.onnx import builds
from torchparity.common.errors import UsageError


def test_two_builds_of_onnx_runtime_are_refused_with_their_repair(tmp_path, monkeypatch):
    builds.refuse_overlap()
    (record := tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: onnxruntime-gpu\nVersion: 1.32.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=r"uninstall -y onnxruntime onnxruntime-gpu && .* onnxruntime-gpu==1\.32\.0"):
        builds.refuse_overlap()
