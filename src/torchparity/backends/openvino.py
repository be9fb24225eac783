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
_EXACT = {_MODE: "ACCURACY", _PRECISION: "f32"}  # Left to itself, OpenVINO uses half precision wherever it can.
_HALF = {"f16": "float16", "bf16": "bfloat16"}
_NOT_ELSEWHERE = (
    "OpenVINO picks float32 on this device. On ARM, on GPUs and on newer x86 processors it picks half precision, "
    "which only a check there can judge"
)
_COMPRESSED = "with its weights compressed to float16, as save_model does by default"
_DO_NOT_COMPRESS = "Save it with compress_to_fp16=False, and set compress_to_fp16 = false in the back end's config."
_KEEP_FLOAT32 = f'Give compile_model {_PRECISION} = "f32", and set that under properties in the back end\'s config.'
_UNCOMPRESSED = Change(
    "save the model without compressing its weights",
    ['openvino.save_model(converted, "model.xml", compress_to_fp16=False)'],
    {"compress_to_fp16": False},
)
_IN_FLOAT32 = Change(
    "compile the model for float32",
    [f'openvino.compile_model("model.xml", device, {{"{_PRECISION}": "f32"}})'],
    {"properties": {_PRECISION: "f32"}},
)
_BOTH = Change(
    f"{_UNCOMPRESSED.summary}, and compile it for float32",
    [*_UNCOMPRESSED.usage, *_IN_FLOAT32.usage],
    {**_UNCOMPRESSED.settings, **_IN_FLOAT32.settings},
)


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
        try:
            core.compile_model(_one_node(), *self._arguments(1))
            types = self._types()
        except RuntimeError as error:
            raise UsageError(f"back end {self.base}: {describe(error, 300)}") from None
        wanted = str(self.properties.get(_PRECISION)).lower().replace("fp", "f")
        if wanted in _HALF and wanted not in types:  # OpenVINO ignores such a hint.
            raise UsageError(
                f"back end {self.base}: this {self.device} cannot compute in {wanted}, and would use {types[0]}. "
                f"Check on a device that can, or leave out {_PRECISION}"
            )

    def _types(self) -> list[str]:
        """The type in which each device computes when it gets only the user's own hints."""
        core = runtime().Core()
        real = self._real_devices(core.available_devices)
        compiled = [core.compile_model(_one_node(), name, self._shared_hints) for name in real]
        return [each.get_property(_PRECISION).get_type_name() for each in compiled]

    def _picked(self) -> str | None:
        """The half-precision type that OpenVINO picks by itself, if it does. Of two, the coarser."""
        if _PRECISION in self.properties:
            return None
        return min((_HALF[name] for name in self._types() if name in _HALF), default=None)

    def _real_devices(self, available: Sequence[str]) -> list[str]:
        """AUTO and HETERO choose among those that follow a colon, or else among all. A minus leaves one out."""
        kind, _, listed = self.device.partition(":")
        if kind not in _COMBINED:
            return [self.device]
        names = [name.strip() for name in listed.split(",") if name.strip()]
        wanted = [name for name in names if not name.startswith("-")] or available
        return [name for name in wanted if f"-{name}" not in names]

    def _arguments(self, threads: int, *, is_exact: bool = True) -> tuple[str, dict[str, Any]]:
        """The device and the properties, for ``compile_model``."""
        hints = _EXACT if is_exact else {}
        kind, real = self.device.partition(":")[0], self._real_devices(runtime().Core().available_devices)
        if kind not in _COMBINED:
            return self.device, {**hints, **_threading(self.device, threads), **self.properties}
        of_each = {name: {**hints, **_threading(name, threads), **self._shared_hints} for name in real}
        return f"{kind}:{','.join(real)}", {"DEVICE_PROPERTIES": of_each, **self.properties}

    @property
    def _shared_hints(self) -> dict[str, Any]:
        return {key: value for key, value in self.properties.items() if key in _HINTS}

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
        prepared, picked = _open(path, flat, taken, self._arguments(request.threads)), self._picked()
        if not (picked or self._shared_hints):
            prepared.notes = [_NOT_ELSEWHERE]
        losses = {f"when computed in {picked}, which OpenVINO picks on this device": _KEEP_FLOAT32} if picked else {}
        if self.compress_to_fp16 and _has_float32_constants(converted):
            path = path.with_stem("compressed")
            ov.save_model(converted, path)
            losses[_COMPRESSED] = _DO_NOT_COMPRESS
        if losses:
            reopen = functools.partial(_open, path, flat, taken, self._arguments(request.threads, is_exact=not picked))
            # Kernels in float16 may add up in that type too, as ARM's do, which costs about as much as bfloat16.
            precision = "bfloat16" if picked else "float16"
            advice = " If that is not enough: ".join(losses.values())
            prepared.other_form = OtherForm(", and ".join(losses), reopen, precision, advice)
        return prepared

    def _cure(self, rerun: Rerunner) -> Optimization | None:
        """The least that must stay in float32, where the fault comes from OpenVINO's defaults."""
        changes = {"compress_to_fp16": _UNCOMPRESSED} if self.compress_to_fp16 else {}
        if self._picked():
            changes[_PRECISION] = _IN_FLOAT32
        if len(changes) == 2:
            changes[" and ".join(changes)] = _BOTH
        return next((Optimization(name, each) for name, each in changes.items() if rerun(name, each).is_right), None)

    def later_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        if failed_at == Stage.EXPORT:
            return FaultStage.TRANSLATION, "OpenVINO cannot convert the program"
        cure = self._cure(rerun)
        if cure and cure.change:
            return FaultStage.HALF_PRECISION, f"the fault goes away if you {cure.change.summary}"
        return FaultStage.BACKEND, "it fails in OpenVINO's conversion or in its runtime, which cannot be run apart"

    def find_optimization(self, stage: FaultStage, operators: Sequence[str], rerun: Rerunner) -> Optimization | None:
        return self._cure(rerun) if stage == FaultStage.HALF_PRECISION else None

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
        if self._picked():
            _, plain = self._arguments(request.threads, is_exact=False)
            sources.append(sources[-1].replace(str(properties), str(plain)))
        return [Script.of(each, imports=["import sys"]) for each in sources]


def _open(path: Path, flat: "FlatModel", taken: Sequence[int], arguments: tuple[str, dict[str, Any]]) -> Prepared:
    session = runtime().Core().compile_model(path, *arguments).create_infer_request()

    def run(*tensors: "torch.Tensor") -> list["torch.Tensor"]:
        session.infer([_to_openvino(tensors[index]) for index in taken], share_inputs=True, share_outputs=True)
        return [_to_torch(tensor) for tensor in session.output_tensors]

    return Prepared(flat.restore(run), reload=session.reset_state)


def _threading(device: str, threads: int) -> dict[str, Any]:
    return {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False} if device == "CPU" else {}


def _one_node() -> Any:
    given = runtime().opset13.parameter([2], runtime().Type.f32)
    return runtime().Model([runtime().opset13.relu(given)], [given])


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
