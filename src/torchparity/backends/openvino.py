"""OpenVINO's own runtime, on a model that is converted from the exported program and saved as OpenVINO IR."""

import functools
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from torchparity.backends.base import Rerunner
from torchparity.backends.diagnosis import FaultStage, Script
from torchparity.backends.protocol import Prepared, Request
from torchparity.backends.torch.export import ExportedBackend
from torchparity.common.errors import UsageError, describe, unknown
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch

    from torchparity.backends.flat import FlatModel

_TELEMETRY = "openvino_telemetry"


class OpenVino(ExportedBackend):
    device: str = "CPU"  # OpenVINO's name for it
    properties: dict[str, str | int | bool] = {}  # for Core.compile_model

    preload = [*ExportedBackend.preload, f"{__name__}:runtime"]

    def _properties(self, threads: int) -> dict[str, Any]:
        # Left to itself, OpenVINO computes in bfloat16 or float16 wherever the processor can.
        exact = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}
        on_cpu = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False} if self.device == "CPU" else {}
        return exact | on_cpu | self.properties

    def validate_for(self, device_type: str) -> None:
        if importlib.util.find_spec("openvino") is None:
            raise UsageError(
                f"{self.base} needs the package openvino, which is not installed; it comes with the extra "
                "`openvino`, as in pip install '.[openvino]' in torchparity's checkout"
            )
        if device_type != "cpu":  # Eager runs there, whichever device OpenVINO uses.
            raise UsageError(f"{self.base} runs on cpu, not on {device_type}")

    def preflight(self, device: "torch.device") -> None:
        core = runtime().Core()
        if self.device not in (available := core.available_devices) and f"{self.device}.0" not in available:
            raise unknown("OpenVINO device", self.device, available)
        try:
            core.set_property(self.device, self._properties(1))
        except RuntimeError as error:
            raise UsageError(f"back end {self.base}: {describe(error, 300)}") from None

    def load(self, flat: "FlatModel", program: "torch.export.ExportedProgram", request: Request) -> Prepared:
        import torch

        ov, path = runtime(), request.folder / "model.xml"
        # OpenVINO's own decompositions, which its converter expects, are applied by the converter.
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

        usual = ov.Core().get_property(self.device, "INFERENCE_PRECISION_HINT").get_type_name()
        checked = self._properties(request.threads)["INFERENCE_PRECISION_HINT"]
        note = f"OpenVINO was told to compute in {checked}; left to itself on this device, it computes in {usual}"
        is_other = usual in ("bf16", "f16") and usual != checked
        return Prepared(flat.restore(run), reload=session.reset_state, notes=[note] if is_other else [])

    def later_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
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
