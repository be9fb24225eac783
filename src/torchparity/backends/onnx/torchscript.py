"""``torch.onnx.export(dynamo=False)``, run in ONNX Runtime."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchparity.backends.diagnosis import Optimization, Rerunner
from torchparity.backends.onnx.exporter import OnnxExporter
from torchparity.common import private_api

if TYPE_CHECKING:
    from torchparity.backends.flat import FlatModel

_TRACE = "torch.jit._trace:trace"  # It was torch.jit.trace until torch 2.16.


def _lines_of(caught: list[warnings.WarningMessage]) -> set[tuple[str, int]]:
    """The tracer warns wherever a tensor became a Python value."""
    import torch

    return {(each.filename, each.lineno) for each in caught if each.category is torch.jit.TracerWarning}


def lines_frozen_in(flat: "FlatModel") -> set[tuple[str, int]]:
    """By this exporter, as far as it can trace the model. A model often takes another path when it is exported."""
    import torch

    from torchparity.calls import state

    def stop(*_: Any) -> None:
        raise InterruptedError("the trace is all that is needed")

    with warnings.catch_warnings(record=True) as caught, state.restored(flat), flat.register_forward_hook(stop):
        warnings.simplefilter("always", torch.jit.TracerWarning)
        with suppress(Exception), torch.no_grad():
            torch.onnx.export(flat, tuple(each.clone() for each in flat.inputs), os.devnull, dynamo=False)
    return _lines_of(caught)


class TorchScriptOnnx(OnnxExporter):
    ignored_arguments = (
        "external_data", "custom_translation_table", "report", "optimize", "verify", "profile",
        "dump_exported_program", "artifacts_dir",
    )  # fmt: skip
    other_opsets = (17, 13)
    optimizer_switch = "do_constant_folding"
    tracer = "the TorchScript tracer"

    def least_memory(self, weights: int, *, is_half: bool) -> int:
        """Where the weights fit in one protobuf, the exporter holds that, its serialisation, and a copy for Python."""
        return max(super().least_memory(weights, is_half=is_half), 3 * weights if weights < 2**31 else 0)

    def arguments(self, flat: "FlatModel") -> dict[str, Any]:
        return {"dynamo": False} | ({"dynamic_axes": flat.dynamic_axes} if flat.dynamic_axes else {})

    def export(self, flat: "FlatModel", path: Path) -> dict[str, Any]:
        import torch

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", torch.jit.TracerWarning)
            # The exporter's own tracer cannot enter a scripted module; a trace of our own keeps its branches and loops.
            traced: Any = self.capture(flat) if flat.is_scripted else flat
            torch.onnx.export(
                traced,
                flat.inputs,
                str(path),  # Given a name, it moves the weights of a model over 2 GB to files beside it.
                input_names=flat.input_names,
                output_names=flat.output_names,
                **self._all_arguments(flat),
            )
        for warning in {(each.filename, each.lineno): each for each in caught}.values():
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        return {"frozen_lines": _lines_of(caught)}

    def capture(self, flat: "FlatModel") -> Callable[..., Any]:
        traced: Callable[..., Any] = private_api.get(_TRACE)(flat, flat.inputs, check_trace=False)
        return traced

    def find_rewrite(self, rerun: Rerunner) -> Optimization:
        from torchparity.backends.onnx import optimizations

        return Optimization("constant folding", optimizations.unoptimized(self.optimizer_switch))
