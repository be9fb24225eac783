"""``torch.onnx.export(dynamo=True)``, run in ONNX Runtime."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchparity.backends.onnx_backend import OnnxExporter

if TYPE_CHECKING:
    from torchparity.backends.flat import FlatModel

_ALWAYS_THERE = ("aten::", "prims::", "_operator::", "math::")


class DynamoOnnx(OnnxExporter):
    preload = [*OnnxExporter.preload, f"{__name__}:warm_up"]
    tracing_checks = ("torch.onnx.is_in_onnx_export", "torch.compiler.is_compiling", "torch.compiler.is_exporting")
    ignored_arguments = (
        "training", "operator_export_type", "do_constant_folding", "custom_opsets", "export_modules_as_functions",
        "autograd_inlining",
    )  # fmt: skip
    follows_decisions = True
    optimizer_switch = "optimize"
    tracer = "torch.export"

    def arguments(self, flat: "FlatModel") -> dict[str, Any]:
        shapes = {"dynamic_shapes": tuple(map(flat.dynamic_axes.get, flat.input_names))} if flat.dynamic_axes else {}
        return {"dynamo": True, "verbose": False} | shapes

    def export(self, flat: "FlatModel", path: Path) -> dict[str, Any]:
        import torch

        flat.refuse_scripted()
        options = self._all_arguments(flat)
        if flat.dynamic_axes:  # The flat model has one parameter, `*tensors`.
            options["dynamic_shapes"] = (options["dynamic_shapes"],)
        with torch.no_grad():
            done = torch.onnx.export(
                flat, flat.inputs, path, input_names=flat.input_names, output_names=flat.output_names, **options
            )
        return {"size_limits": flat.size_limits(done.exported_program)} if done and done.exported_program else {}

    def capture(self, flat: "FlatModel") -> Callable[..., Any]:
        return flat.run_program(flat.exported().module())


@functools.cache
def warm_up() -> None:
    """Pay, before workers are forked, what each one's first export would pay."""
    import torch

    from torchparity import devices

    _reuse_registry()
    if not devices.has_accelerators():  # An export imports 400 modules on its way.
        torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(2),), dynamo=True, verbose=False)


def _reuse_registry() -> None:
    """Build the exporter's table of operators once, where it would be rebuilt for every export.

    That is most of the time that a small model's export takes. This uses a private API of torch; where
    that has moved, exports are only slower.
    """
    import torch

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
        # The table has to be built anew once a model's own file has registered translations, or has imported a library
        # such as torchvision: a translation enters the table only if its operator exists.
        translations = tuple(id(function) for _, entry in default_registry.items() for function in entry.overloads)
        others = (name.partition("::") for name, _ in default_registry.items() if not name.startswith(_ALWAYS_THERE))
        operators = tuple(hasattr(getattr(torch.ops, space), name.partition(".")[0]) for space, _, name in others)
        registry = copy.copy(built(opset_version, translations + operators))
        registry.functions = {operator: list(options) for operator, options in registry.functions.items()}
        return registry

    ONNXRegistry.from_torchlib = staticmethod(reuse)  # type: ignore[method-assign]
    import onnxscript.function_libs.torch_lib.ops  # noqa: F401 (fills default_registry)

    reuse()
