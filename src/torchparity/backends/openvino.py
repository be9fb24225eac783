"""OpenVINO's own runtime, on a model that is converted from the exported program and saved as OpenVINO IR."""

import functools
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchparity.backends.diagnosis import FaultStage, Optimization, Rerunner, Script
from torchparity.backends.protocol import OtherForm, Prepared, Request
from torchparity.backends.torch.export import ExportedBackend
from torchparity.backends.workaround import Change
from torchparity.common.errors import UsageError, describe, unknown
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch

    from torchparity.backends.flat import FlatModel

_TELEMETRY = "openvino_telemetry"
_COMBINED = ("AUTO", "HETERO")
_MODE, _PRECISION = _HINTS = "EXECUTION_MODE_HINT", "INFERENCE_PRECISION_HINT"
_COMPRESSED = "with its weights compressed to float16, as save_model does by default"
_DO_NOT_COMPRESS = "Save it with compress_to_fp16=False, and set compress_to_fp16 = false in the back end's config."


class OpenVino(ExportedBackend):
    device: str = "CPU"  # OpenVINO's name for it, such as GPU.1, AUTO or HETERO:GPU,CPU
    compress_to_fp16: bool = True  # as the user calls save_model, where it is the default
    properties: dict[str, str | int | bool] = {}  # for Core.compile_model

    preload = [*ExportedBackend.preload, f"{__name__}:runtime"]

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
        available = core.available_devices
        for name in self._real_devices(available):
            if name not in available and f"{name}.0" not in available:
                raise unknown("OpenVINO device", name, [*available, *_COMBINED])
        opset = runtime().opset13
        given = opset.parameter([2], runtime().Type.f32)
        try:
            self._compile(runtime().Model([opset.relu(given)], [given]), 1)
        except RuntimeError as error:
            raise UsageError(f"back end {self.base}: {describe(error, 300)}") from None

    def _real_devices(self, available: Sequence[str]) -> list[str]:
        """AUTO and HETERO choose among those that follow a colon, or else among all. A minus leaves one out."""
        kind, _, listed = self.device.partition(":")
        if kind not in _COMBINED:
            return [self.device]
        names = [name.strip() for name in listed.split(",") if name.strip()]
        wanted = [name for name in names if not name.startswith("-")] or available
        return [name for name in wanted if f"-{name}" not in names]

    def _arguments(self, threads: int) -> tuple[str, dict[str, Any]]:
        """The device and the properties, for ``compile_model``."""
        kind, real = self.device.partition(":")[0], self._real_devices(runtime().Core().available_devices)
        if kind not in _COMBINED:
            return self.device, _exact(self.device, threads) | self.properties
        of_each = {"DEVICE_PROPERTIES": {name: _exact(name, threads) | self._shared_hints for name in real}}
        return f"{kind}:{','.join(real)}", of_each | self.properties

    @property
    def _shared_hints(self) -> dict[str, Any]:
        return {key: value for key, value in self.properties.items() if key in _HINTS}

    def _compile(self, model: Any, threads: int) -> Any:
        return runtime().Core().compile_model(model, *self._arguments(threads))

    def load(self, flat: "FlatModel", program: "torch.export.ExportedProgram", request: Request) -> Prepared:
        ov, path = runtime(), request.folder / "model.xml"
        # OpenVINO's own decompositions, which its converter expects, are applied by the converter.
        converted = ov.convert_model(program)
        taken = list(range(len(flat.input_names)))
        if len(converted.inputs) < len(taken):  # The converter drops an input that the model only writes to.
            names = program.graph_signature.user_inputs
            taken = [next(i for i, name in enumerate(names) if name in port.names) for port in converted.inputs]
        ov.save_model(converted, path, compress_to_fp16=False)
        request._enter(Stage.SESSION)
        prepared = self._open(path, flat, taken, request.threads)
        prepared.notes = [self._note_on_precision(request.threads)]
        if self.compress_to_fp16 and _has_float32_constants(converted):
            ov.save_model(converted, compressed := path.with_stem("compressed"))
            reopen = functools.partial(self._open, compressed, flat, taken, request.threads)
            prepared.other_form = OtherForm(_COMPRESSED, reopen, "float16", _DO_NOT_COMPRESS)
        return prepared

    def _open(self, path: Path, flat: "FlatModel", taken: Sequence[int], threads: int) -> Prepared:
        session = self._compile(path, threads).create_infer_request()

        def run(*tensors: "torch.Tensor") -> list["torch.Tensor"]:
            session.infer([_to_openvino(tensors[index]) for index in taken], share_inputs=True, share_outputs=True)
            return [_to_torch(tensor) for tensor in session.output_tensors]

        return Prepared(flat.restore(run), reload=session.reset_state)

    def _note_on_precision(self, threads: int) -> str:
        core = runtime().Core()
        first = self._real_devices(core.available_devices)[0]
        usual = core.get_property(first, _PRECISION).get_type_name()
        checked = (_exact(first, threads) | self.properties)[_PRECISION]
        if usual == checked:
            return f"OpenVINO computed in {checked}, which it also picks by itself on this {first}"
        return f"OpenVINO was told to compute in {checked}; left to itself on this {first}, it computes in {usual}"

    def later_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        if failed_at == Stage.EXPORT:
            return FaultStage.TRANSLATION, "OpenVINO cannot convert the program"
        if (
            self.compress_to_fp16
            and rerun("not compressed", self.model_copy(update={"compress_to_fp16": False})).is_right
        ):
            return FaultStage.HALF_PRECISION, "the fault goes away when saving with compress_to_fp16=False"
        return FaultStage.BACKEND, "it fails in OpenVINO's conversion or in its runtime, which cannot be run apart"

    def find_optimization(self, stage: FaultStage, operators: Sequence[str], rerun: Rerunner) -> Optimization | None:
        if stage != FaultStage.HALF_PRECISION:
            return None
        usage = ['openvino.save_model(converted, "model.xml", compress_to_fp16=False)']
        change = Change("save the model without compressing its weights", usage, {"compress_to_fp16": False})
        return Optimization("compress_to_fp16", change)

    def scripts(self, request: Request, failed_at: Stage) -> list[Script]:
        device, properties = self._arguments(request.threads)
        source = f"""
            sys.modules["{_TELEMETRY}"] = None  # Importing OpenVINO would otherwise send usage statistics.
            import openvino

            {self.export_source(request)}
            converted = openvino.convert_model(program)
            compiled = openvino.Core().compile_model(converted, {device!r}, {properties})
            names = program.graph_signature.user_inputs
            dropped = set(names) - {{name for port in compiled.inputs for name in port.names}}

            def run(*inputs):
                whole = len(compiled.inputs) == len(inputs)
                arrays = [x.numpy() for name, x in zip(names, inputs) if whole or name not in dropped]
                return [torch.tensor(y) for y in compiled(arrays).to_tuple()]

            return run
        """
        line = "converted = openvino.convert_model(program)"
        saving = 'openvino.save_model(openvino.convert_model(program), converted := folder / "model.xml")'
        sources = [source, source.replace(line, saving)] if self.compress_to_fp16 else [source]
        return [Script.of(each, imports=["import sys"]) for each in sources]


def _exact(device: str, threads: int) -> dict[str, Any]:
    """Left to itself, OpenVINO computes in bfloat16 or float16 wherever the processor can."""
    on_cpu = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False} if device == "CPU" else {}
    return {_MODE: "ACCURACY", _PRECISION: "f32"} | on_cpu


def _has_float32_constants(model: Any) -> bool:
    constants = (node for node in model.get_ops() if node.get_type_name() == "Constant")
    return any(node.get_element_type() == runtime().Type.f32 for node in constants)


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
