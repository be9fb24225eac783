"""An ONNX file that already exists, from any tool, matched to the PyTorch model."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchparity.backends.existing import FileBackend, match
from torchparity.backends.onnx_backend import OnnxBackend
from torchparity.backends.protocol import Prepared, Request
from torchparity.errors import UsageError
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch

_FLOATS = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(bfloat16)": "bfloat16",
    "tensor(double)": "float64",
}
_INTEGERS = {"tensor(int64)": "int64", "tensor(int32)": "int32"}


class OnnxFile(FileBackend, OnnxBackend):
    format_name = "ONNX"
    flag = "onnx"

    def input_names(self) -> Sequence[str]:
        return [value.name for value in _graph(self.path).input]

    def prepare(self, request: Request) -> Prepared:
        import torch

        from torchparity.backends.onnx_runtime import Session

        flat, casts_floats = request.flatten(), request._states_loss
        request._enter(Stage.SESSION)
        session = Session(self.path, self, request.device, request.threads)
        given = flat.inputs
        inputs = match("input", [value.name for value in session.inputs], flat.input_names)
        kinds = [_input_type(value, given[i], casts_floats) for value, i in zip(session.inputs, inputs, strict=True)]
        eager = flat.example_outputs
        tensors = [index for index, value in enumerate(eager) if isinstance(value, torch.Tensor)]
        output_names = [value.name for value in session.outputs]
        outputs = [tensors[i] for i in match("output", output_names, [flat.output_names[i] for i in tensors])]

        def run(*values: torch.Tensor) -> list[Any]:
            feeds = {v.name: values[i].to(kind) for v, i, kind in zip(session.inputs, inputs, kinds, strict=True)}
            results = list(eager)
            for index, value in zip(outputs, session.run(feeds, output_names), strict=True):
                cast = casts_floats and value.is_floating_point() and eager[index].is_floating_point()
                results[index] = value.to(eager[index].dtype) if cast else value
            return results

        unused = [name for index, name in enumerate(flat.input_names) if index not in inputs]
        files = [self.path, *_weight_files(self.path)]
        return Prepared(
            flat.restore(run),
            release_memory=session.release_memory,
            notes=[*session.notes, *([f"the file does not take: {', '.join(unused)}"] if unused else [])],
            files=files,
            weight_bytes=sum(file.stat().st_size for file in files),
            lacks=frozenset(flat.output_paths) - {flat.output_paths[index] for index in outputs},
        )


def _input_type(wanted: Any, tensor: "torch.Tensor", casts_floats: bool) -> "torch.dtype":
    import torch

    own = str(tensor.dtype).removeprefix("torch.")
    name = (_FLOATS if tensor.is_floating_point() else _INTEGERS if own in _INTEGERS.values() else {}).get(wanted.type)
    kind: torch.dtype = getattr(torch, name or own)
    if kind != tensor.dtype and tensor.is_floating_point() and not casts_floats:
        raise UsageError(
            f"the file takes {wanted.name} as {kind}, but the model as {tensor.dtype}; "
            "state the file's precision with --precision"
        )
    return kind


def _graph(path: Path) -> Any:
    import onnx

    try:
        return onnx.load(path, load_external_data=False).graph
    except Exception:  # It may be in the runtime's own format. If it is damaged, the runtime says how.
        return onnx.GraphProto()


def _weight_files(path: Path) -> list[Path]:
    entries = (entry for tensor in _graph(path).initializer for entry in tensor.external_data)
    return [path.parent / name for name in sorted({entry.value for entry in entries if entry.key == "location"})]
