"""``torch.onnx.export(dynamo=True)``, run in ONNX Runtime."""

import copy
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchparity.backends.base import Prepared, Request
from torchparity.backends.flat import FlatModel
from torchparity.backends.onnx_runtime import serve_export
from torchparity.backends.spec import BackendSpec
from torchparity.errors import UsageError
from torchparity.measure import devices
from torchparity.results.record import Stage


@dataclass(frozen=True)
class DynamoOnnx:
    spec: BackendSpec

    def prepare(self, request: Request) -> Prepared:
        flat, path = request.flatten(), request.folder / "model.onnx"
        request._enter(Stage.EXPORT)
        self.export(flat, path)
        return serve_export(path, flat, self.spec, request)

    def export(self, flat: FlatModel, path: Path) -> None:
        if isinstance(flat.model, torch.jit.ScriptModule):
            raise UsageError("torch.export takes no scripted module; give the module itself, or use torchscript-onnx")
        shapes = tuple(map(flat.dynamic_axes.get, flat.input_names))
        options = {"opset_version": self.spec.opset, "verbose": False} | self.spec.export_options
        with torch.no_grad():
            torch.onnx.export(
                flat,
                flat.inputs,
                path,
                dynamo=True,
                input_names=flat.input_names,
                output_names=flat.output_names,
                dynamic_shapes=(shapes,) if flat.dynamic_axes else None,
                **options,  # type: ignore[arg-type]
            )


@functools.cache
def warm_up() -> None:
    """Pay, before workers are forked, what each one's first export would pay."""
    _reuse_registry()
    if not devices.has_cards():  # An export imports 400 modules on its way.
        torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(2),), dynamo=True, verbose=False)


def _reuse_registry() -> None:
    """Build the exporter's table of operators once, where it would be rebuilt for every export.

    That is most of the time that a small model's export takes. This uses a private API of torch; where
    that has moved, exports are only slower.
    """
    try:
        from onnxscript.function_libs.torch_lib.registration import default_registry
        from torch.onnx._constants import ONNX_DEFAULT_OPSET
        from torch.onnx._internal.exporter._registration import ONNXRegistry
    except ImportError:
        return
    build = ONNXRegistry.from_torchlib

    @functools.cache
    def built(opset_version: int, _translations: tuple[Any, ...]) -> ONNXRegistry:
        return build(opset_version=opset_version)

    def reuse(opset_version: int = ONNX_DEFAULT_OPSET) -> ONNXRegistry:
        # A model's own file may register or replace translations; the table then has to be built anew.
        translations = tuple(id(function) for _, entry in default_registry.items() for function in entry.overloads)
        registry = copy.copy(built(opset_version, translations))
        registry.functions = {operator: list(options) for operator, options in registry.functions.items()}
        return registry

    ONNXRegistry.from_torchlib = staticmethod(reuse)  # type: ignore[method-assign]
    import onnxscript.function_libs.torch_lib.ops  # noqa: F401 (fills default_registry)

    reuse()
