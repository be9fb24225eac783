"""``torch.onnx.export(dynamo=False)``, run in ONNX Runtime."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from torchparity.backends.base import Prepared, Request
from torchparity.backends.flat import FlatModel
from torchparity.backends.onnx_runtime import serve_export
from torchparity.backends.spec import BackendSpec
from torchparity.results.record import Stage


@dataclass(frozen=True)
class TorchScriptOnnx:
    spec: BackendSpec

    def prepare(self, request: Request) -> Prepared:
        flat, path = request.flatten(), request.folder / "model.onnx"
        request._enter(Stage.EXPORT)
        self.export(flat, path)
        return serve_export(path, flat, self.spec, request)

    def export(self, flat: FlatModel, path: Path) -> None:
        options = {"opset_version": self.spec.opset} | self.spec.export_options
        with torch.no_grad(), _plain_attention():
            # The exporter's own tracer cannot enter a scripted module; this one keeps its branches and loops.
            scripted = isinstance(flat.model, torch.jit.ScriptModule)
            torch.onnx.export(
                torch.jit.trace(flat, flat.inputs, check_trace=False) if scripted else flat,
                flat.inputs,
                str(path),  # Given a name, it moves the weights of a model over 2 GB to files beside it.
                dynamo=False,
                input_names=flat.input_names,
                output_names=flat.output_names,
                dynamic_axes=flat.dynamic_axes or None,
                **options,  # type: ignore[arg-type]
            )


@contextmanager
def _plain_attention() -> Iterator[None]:
    """Without gradients, torch's transformer layers take a fused path that this exporter cannot translate."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
