"""``torch.onnx.export(dynamo=True)``, run in ONNX Runtime."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchparity.backends.diagnosis import Optimization, Rerunner
from torchparity.backends.onnx.exporter import OnnxExporter

if TYPE_CHECKING:
    from torchparity.backends.flat import FlatModel


class DynamoOnnx(OnnxExporter):
    warm_up = [f"{__name__}:warm_up"]
    ignored_arguments = (
        "training", "operator_export_type", "do_constant_folding", "custom_opsets", "export_modules_as_functions",
        "autograd_inlining",
    )  # fmt: skip
    other_opsets = (23, 18)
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
        done = torch.onnx.export(
            flat, flat.inputs, path, input_names=flat.input_names, output_names=flat.output_names, **options
        )
        assert done and done.exported_program
        return {"size_limits": flat.size_limits(done.exported_program), "frozen_lines": ()}

    def capture(self, flat: "FlatModel") -> Callable[..., Any]:
        return flat.run_program(flat.exported().module())

    def find_rewrite(self, rerun: Rerunner) -> Optimization:
        from torchparity.backends.onnx import optimizations

        return optimizations.of_the_dynamo_exporter(rerun)


def warm_up() -> None:
    """Pay, before workers are forked, what each one's first export would pay: it imports 400 modules on its way."""
    import torch

    from torchparity.hardware import devices

    if not devices.has_accelerators():
        torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(2),), dynamo=True, verbose=False)
