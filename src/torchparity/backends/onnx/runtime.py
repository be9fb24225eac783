"""Running an ONNX file in ONNX Runtime, on torch tensors."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort
import torch

import onnx
from torchparity.backends.flat import FlatModel
from torchparity.backends.onnx import providers
from torchparity.backends.onnx.options import SessionSettings
from torchparity.common.errors import UsageError, describe, unknown

_ENUMS = {"graph_optimization_level": ort.GraphOptimizationLevel, "execution_mode": ort.ExecutionMode}
_BFLOAT16 = "tensor(bfloat16)"
_ONE_NODE = '<ir_version: 8, opset_import: ["" : 17]> graph (float[2] x) => (float[2] y) { y = Relu(x) }'


def session_options(backend: SessionSettings, threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning threads would take the cores from eager, whose turn comes next, and so double the speed-up.
    chosen: dict[str, Any] = {f"session.{pool}_op.allow_spinning": "0" for pool in ("intra", "inter")}
    chosen |= backend.session_options
    attributes = [name for name, value in vars(ort.SessionOptions).items() if isinstance(value, property)]
    for key, value in chosen.items():
        if "." in key:
            options.add_session_config_entry(key, _config_value(value))
            continue
        if key not in attributes:
            raise unknown("session option", key, attributes)
        if key in _ENUMS:
            if value not in (members := _ENUMS[key].__members__):
                raise unknown(key, str(value), members)
            value = members[value]
        try:
            setattr(options, key, value)
        except TypeError:
            raise UsageError(f"session option {key} cannot be {value!r}") from None
    return options


def preflight(backend: SessionSettings, device: torch.device) -> None:
    """A provider may be listed and yet fail to start, as when a library that it needs is missing."""
    wanted, options = providers.chosen(backend, device), session_options(backend, 1)
    if all(name == providers.CPU for name, _ in wanted):
        return
    try:
        graph = onnx.parser.parse_model(_ONE_NODE).SerializeToString()
        started = ort.InferenceSession(graph, options, wanted, enable_fallback=False).get_providers()
    except Exception as error:
        raise UsageError(f"ONNX Runtime cannot start {wanted[0][0]}: {describe(error, 300)}") from None
    if missing := [name for name, _ in wanted if name not in started]:
        raise UsageError(f"ONNX Runtime lists {missing[0]} but cannot start it. A library that it needs may be missing")


def _config_value(value: str | int | bool) -> str:
    return str(int(value) if isinstance(value, bool) else value)


class Session:
    only_emulated = ""  # why the provider does not run the file, if so
    last_feeds: Mapping[str, torch.Tensor] | None = None

    def __init__(self, path: Path, backend: SessionSettings, device: torch.device, threads: int) -> None:
        wanted, options = providers.chosen(backend, device), session_options(backend, threads)
        first = wanted[0][0]
        self.is_on_cpu_provider = first == providers.CPU
        self.is_on_software_driver = providers.is_on_software_driver(first)
        if not self.is_on_cpu_provider:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        self._session = ort.InferenceSession(path, options, wanted, enable_fallback=False)
        if missing := [name for name, _ in wanted if name not in self._session.get_providers()]:
            raise RuntimeError(f"ONNX Runtime could not start {missing[0]}")
        self.notes = [] if self.is_on_cpu_provider else providers.left_to_others(self._session, first)
        self.inputs, self.outputs = self._session.get_inputs(), self._session.get_outputs()
        self.output_names = [value.name for value in self.outputs]
        self._device = device if device.type == "cuda" and providers.reads_gpu_memory(first) else torch.device("cpu")
        # NumPy has no bfloat16, and going through it would copy to and from a GPU.
        self._binds = self._device.type == "cuda" or any(v.type == _BFLOAT16 for v in (*self.inputs, *self.outputs))

    def run(self, feeds: Mapping[str, torch.Tensor], options: ort.RunOptions | None = None) -> list[Any]:
        """``feeds`` may hold more than the graph takes: exporters drop inputs that go unused."""
        self.last_feeds, outputs = feeds, self.output_names
        tensors = {value.name: as_real(feeds[value.name]).to(self._device).contiguous() for value in self.inputs}
        if not self._binds:
            arrays = self._session.run(outputs, {name: tensor.numpy() for name, tensor in tensors.items()}, options)
            return [torch.from_numpy(array) if isinstance(array, np.ndarray) else array for array in arrays]
        binding = self._session.io_binding()
        place = (self._device.type, self._device.index or 0)
        for name, tensor in tensors.items():
            binding.bind_input(name, *place, _element_type(tensor.dtype), tuple(tensor.shape), tensor.data_ptr())
        for name in outputs:
            binding.bind_output(name, *place)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._session.run_with_iobinding(binding, options)
        kinds = {value.name: value.type for value in self.outputs}
        return [
            torch.from_numpy(value.numpy()) if kinds[name] == "tensor(bool)" else torch.from_dlpack(value)
            for name, value in zip(outputs, binding.get_outputs(), strict=True)
        ]

    def release_memory(self) -> None:
        """Hand back the arena, so that the next run has to take what it needs again."""
        if self.last_feeds is not None:
            options = ort.RunOptions()
            place = "cpu:0" if self._device.type == "cpu" else f"gpu:{self._device.index or 0}"
            if self._session.get_session_options().enable_cpu_mem_arena:
                options.add_run_config_entry("memory.enable_memory_arena_shrinkage", place)
            self.run(self.last_feeds, options)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """ONNX graphs from torch hold a complex number as two reals."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()


def dtype_of(value: Any) -> torch.dtype | None:
    """Of an input of a session. None where torch has no such type."""
    name = value.type.removeprefix("tensor(").removesuffix(")")
    return getattr(torch, name, None)


def _element_type(dtype: torch.dtype) -> int:
    if dtype == torch.bfloat16:
        return int(onnx.TensorProto.BFLOAT16)
    return onnx.helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)


class Evaluator:
    """ONNX's reference evaluator, in the place of a ``Session``."""

    def __init__(self, path: Path) -> None:
        from onnx.reference import ReferenceEvaluator

        self._evaluator: Any = ReferenceEvaluator(onnx.load(path))

    def run(
        self,
        feeds: Mapping[str, torch.Tensor],
    ) -> list[Any]:
        bfloat16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
        arrays = {}
        for name, tensor in feeds.items():
            values = as_real(tensor).cpu()
            arrays[name] = values.float().numpy().astype(bfloat16) if values.dtype == torch.bfloat16 else values.numpy()
        return [
            torch.tensor(array.astype("float32")).bfloat16() if array.dtype == bfloat16 else torch.tensor(array)
            for array in self._evaluator.run(None, arrays)
        ]


def serve(session: Session | Evaluator, flat: FlatModel) -> Callable[..., Any]:
    """The graph that an exporter wrote for ``flat``, as a function that is called like the model."""
    is_complex = [isinstance(value, torch.Tensor) and value.is_complex() for value in flat.example_outputs]

    def run(*tensors: torch.Tensor) -> list[Any]:
        outputs = session.run(dict(zip(flat.input_names, tensors, strict=True)))
        return [
            _as_complex(value) if index < len(is_complex) and is_complex[index] else value
            for index, value in enumerate(outputs)
        ]

    return flat.restore(run)


def _as_complex(pairs: torch.Tensor) -> torch.Tensor:
    # NumPy gives an empty array strides of zero, which no complex view can have.
    return torch.view_as_complex(pairs if pairs.numel() else pairs.new_empty(pairs.shape))


def session_source(backend: SessionSettings, flat: FlatModel, device: torch.device) -> str:
    """The lines of a reproducer that run the file ``graph``."""
    lines = ["options = onnxruntime.SessionOptions()"]
    for key, value in backend.session_options.items():
        if "." in key:
            lines.append(f"options.add_session_config_entry({key!r}, {_config_value(value)!r})")
        else:
            lines.append(
                f"options.{key} = {f'onnxruntime.{_ENUMS[key].__name__}.{value}' if key in _ENUMS else repr(value)}"
            )
    wanted = providers.chosen(backend, device)
    lines += providers.registration_source([name for name, _ in wanted])
    lines.append(f"session = onnxruntime.InferenceSession(graph, options, {wanted})")
    lines += ["used = {value.name for value in session.get_inputs()}", "", "def run(*inputs):"]
    if any(tensor.dtype == torch.bfloat16 or tensor.is_complex() for tensor in (*flat.inputs, *flat.example_outputs)):
        lines += [
            "    inputs = [(torch.view_as_real(x) if x.is_complex() else x).cpu().contiguous() for x in inputs]",
            "    feeds = {name: onnxruntime.OrtValue.from_dlpack(x) for name, x in zip(names, inputs) if name in used}",
            "    return [torch.from_dlpack(value) for value in session.run_with_ort_values(None, feeds)]",
        ]
    else:
        lines += [
            "    feeds = {name: x.cpu().numpy() for name, x in zip(names, inputs) if name in used}",
            "    return [torch.from_numpy(array) for array in session.run(None, feeds)]",
        ]
    return "\n".join([*lines, "", "return run"])
