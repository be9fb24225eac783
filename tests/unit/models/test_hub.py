"""Files that are named as hf:OWNER/NAME/PATH, from a hub on this machine."""

import functools
import hashlib
import http.server
import threading

import pytest
import torch
from huggingface_hub import constants

import decoders
import onnx
from torchparity import assert_parity
from torchparity.backends import registry
from torchparity.backends.onnx import layout
from torchparity.common.errors import UsageError
from torchparity.models.transformers import hub


class Hub(http.server.SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
        self.send_header("X-Error-Code", "EntryNotFound")  # It is read only beside an error's status.
        super().end_headers()


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The folder hf:owner/name/onnx."""
    (folder := tmp_path / "hub/owner/name/resolve/main/onnx").mkdir(parents=True)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Hub, directory=tmp_path / "hub"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "cache")}
    for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(constants, name, value)
    hub._unreachable.cache_clear()
    yield folder
    server.shutdown()
    server.server_close()
    hub._unreachable.cache_clear()


def test_a_file_comes_with_its_weights_and_then_needs_no_network(published, monkeypatch):
    model, x, path = torch.nn.Linear(32, 16), torch.randn(2, 32), published / "model.onnx"
    torch.onnx.export(model, x, path, dynamo=False)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx_data")
    assert_parity(model, x, onnx="hf:owner/name/onnx/model.onnx")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub._unreachable.cache_clear()
    with pytest.raises(AssertionError, match="fail_accuracy"):
        assert_parity(torch.nn.Linear(32, 16), x, onnx="hf:owner/name/onnx/model.onnx")
    with pytest.raises(ValueError, match=r"cannot download hf:owner/name/other\.onnx: HF_HUB_OFFLINE is set"):
        assert_parity(model, x, onnx="hf:owner/name/other.onnx")


@pytest.mark.nightly
def test_a_decoder_comes_with_its_partners(published):
    decoders.export_encoder_decoder(decoders.t5(), published)
    backend = registry.create("onnx-file", file="hf:owner/name/onnx/decoder_with_past_model.onnx")
    backend.validate_for("cpu")
    assert {file.name for file in layout.find(backend.path).files} == {file.name for file in published.iterdir()}


def test_a_name_that_is_no_file_is_refused(published):
    for name, words in (("hf:owner/name", "names no file"), ("hf:owner/name/none.onnx", "has no file none.onnx")):
        with pytest.raises(UsageError, match=words):
            registry.create("onnx-file", file=name).validate_for("cpu")
    assert hub.download_if_there("hf:owner/name/none.onnx") is None
