"""OpenVINO's own runtime, on a model that is converted from the exported program and saved as OpenVINO IR."""

import functools
import re
import sys
from typing import TYPE_CHECKING, Any

from torchparity.backends.base import Rerunner
from torchparity.backends.diagnosis import FaultStage, Script
from torchparity.backends.protocol import Prepared, Request
from torchparity.backends.torch.export import Captured, ExportedBackend
from torchparity.common.errors import UsageError, describe, unknown
from torchparity.results.record import Cause, Stage

if TYPE_CHECKING:
    import torch

_TELEMETRY = "openvino_telemetry"


class OpenVino(ExportedBackend):
    device: str = "CPU"  # OpenVINO's name for it
    properties: dict[str, str | int | bool] = {}  # for Core.compile_model

    device_types = ("cpu",)  # Eager runs there, whichever device OpenVINO uses.
    extra = "openvino"
    seconds = 5.0
    preload = [*ExportedBackend.preload, f"{__name__}:runtime"]

    def _properties(self, threads: int) -> dict[str, Any]:
        # Left to itself, OpenVINO computes in bfloat16 or float16 wherever the processor can.
        exact = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}
        on_cpu = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False} if self.device == "CPU" else {}
        return exact | on_cpu | self.properties

    def preflight(self, device: "torch.device") -> None:
        core = runtime().Core()
        if self.device not in (available := core.available_devices) and f"{self.device}.0" not in available:
            raise unknown("OpenVINO device", self.device, available)
        try:
            core.set_property(self.device, self._properties(1))
        except RuntimeError as error:
            raise UsageError(f"back end {self.base}: {describe(error, 300)}") from None

    def prepare(self, request: Request) -> Prepared:
        import torch

        ov, flat, path = runtime(), request.flatten(), request.folder / "model.xml"
        # OpenVINO's own decompositions, which its converter expects, are applied by the converter.
        program = flat.exported(strict=self.strict)
        converted = ov.convert_model(program)
        taken = list(range(len(flat.input_names)))
        if len(converted.inputs) < len(taken):  # The converter drops an input that the model only writes to.
            names = program.graph_signature.user_inputs
            taken = [next(i for i, name in enumerate(names) if name in port.names) for port in converted.inputs]
        ov.save_model(converted, path, compress_to_fp16=False)
        request._enter(Stage.SESSION)
        compiled = ov.Core().compile_model(path, self.device, self._properties(request.threads))
        session = compiled.create_infer_request()

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            session.infer([_to_openvino(tensors[index]) for index in taken], share_inputs=True, share_outputs=True)
            return [_to_torch(tensor) for tensor in session.output_tensors]

        files, limits = sorted(request.folder.iterdir()), flat.size_limits(program)
        return Prepared(flat.restore(run), reset=session.reset_state, files=files, size_limits=limits)

    def unsupported(self, cause: Cause) -> str | None:
        match = re.search(r"No conversion rule found for operations?: ([\w.:]+(?:, [\w.:]+)*)", cause.message)
        return match and f"OpenVINO has no conversion of {match[1]}"

    def later_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        if rerun("decomposed", Captured(base=self.base, strict=self.strict, decomposed=True)).same_fault:
            return FaultStage.AOT_AUTOGRAD, "it fails once the program is functionalized and decomposed"
        if failed_at == Stage.EXPORT:
            return FaultStage.TRANSLATION, "OpenVINO cannot convert the program"
        return FaultStage.BACKEND, "it fails in OpenVINO's conversion or in its runtime, which cannot be run apart"

    def scripts(self, request: Request, failed_at: Stage) -> list[Script]:
        source = f"""
            sys.modules["{_TELEMETRY}"] = None  # Importing OpenVINO would otherwise send usage statistics.
            import openvino

            {self.export_source(request)}
            properties = {self._properties(request.threads)}
            compiled = openvino.Core().compile_model(openvino.convert_model(program), {self.device!r}, properties)
            names = program.graph_signature.user_inputs
            dropped = set(names) - {{name for port in compiled.inputs for name in port.names}}

            def run(*inputs):
                whole = len(compiled.inputs) == len(inputs)
                arrays = [x.numpy() for name, x in zip(names, inputs) if whole or name not in dropped]
                return [torch.tensor(y) for y in compiled(arrays).to_tuple()]

            return run
        """
        return [Script.of(source, imports=["import sys"])]


@functools.cache
def runtime() -> Any:
    """The package ``openvino``. It sends usage statistics, even on import, unless it cannot import their package."""
    before = sys.modules.pop(_TELEMETRY, None)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        import openvino
        import openvino.frontend.pytorch.fx_decoder
    finally:
        del sys.modules[_TELEMETRY]
        sys.modules.update({_TELEMETRY: before} if before else {})
    return openvino


def _to_openvino(tensor: "torch.Tensor") -> Any:
    import torch

    tensor = tensor.detach().contiguous()
    if tensor.dtype == torch.bfloat16:  # NumPy lacks it.
        return runtime().Tensor(tensor.view(torch.int16).numpy(), list(tensor.shape), runtime().Type.bf16)
    return tensor.numpy()


def _to_torch(tensor: Any) -> "torch.Tensor":
    import torch

    values = torch.tensor(tensor.data)
    return values.view(torch.bfloat16) if tensor.element_type == runtime().Type.bf16 else values
