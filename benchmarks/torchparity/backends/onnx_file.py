"""An ONNX file that already exists, from any tool, matched to the PyTorch model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch

from torchparity.backends.base import Prepared, Request
from torchparity.backends.onnx_runtime import Session
from torchparity.backends.spec import BackendSpec
from torchparity.errors import UsageError
from torchparity.results.record import Stage

_FLOATS = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(bfloat16)": torch.bfloat16,
    "tensor(double)": torch.float64,
}
_INTEGERS = {"tensor(int64)": torch.int64, "tensor(int32)": torch.int32}


@dataclass(frozen=True)
class OnnxFile:
    spec: BackendSpec
    casts_floats: bool = False  # The user has stated a precision or a tolerance.

    def prepare(self, request: Request) -> Prepared:
        assert self.spec.file
        flat, path = request.flatten(), Path(self.spec.file)
        request._enter(Stage.SESSION)
        session = Session(path, self.spec, request.device, request.threads)
        given = flat.inputs
        inputs = match("input", [value.name for value in session.inputs], flat.input_names)
        kinds = [self._input_type(value, given[index]) for value, index in zip(session.inputs, inputs, strict=True)]
        eager = flat.example_outputs
        tensors = [index for index, value in enumerate(eager) if isinstance(value, torch.Tensor)]
        output_names = [value.name for value in session.outputs]
        outputs = [tensors[i] for i in match("output", output_names, [flat.output_names[i] for i in tensors])]

        def run(*values: torch.Tensor) -> list[Any]:
            feeds = {v.name: values[i].to(kind) for v, i, kind in zip(session.inputs, inputs, kinds, strict=True)}
            results = list(eager)
            for index, value in zip(outputs, session.run(feeds, output_names), strict=True):
                cast = self.casts_floats and value.is_floating_point() and eager[index].is_floating_point()
                results[index] = value.to(eager[index].dtype) if cast else value
            return results

        unused = [name for index, name in enumerate(flat.input_names) if index not in inputs]
        files = [path, *_weight_files(path)]
        return Prepared(
            flat.restore(run),
            release_memory=session.release_memory,
            notes=[*session.notes, *([f"the file does not take: {', '.join(unused)}"] if unused else [])],
            files=files,
            weight_bytes=sum(file.stat().st_size for file in files),
            lacks=frozenset(flat.output_paths) - {flat.output_paths[index] for index in outputs},
        )

    def _input_type(self, wanted: Any, tensor: torch.Tensor) -> torch.dtype:
        if tensor.dtype in _INTEGERS.values():
            return _INTEGERS.get(wanted.type, tensor.dtype)
        kind = _FLOATS.get(wanted.type, tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        if kind != tensor.dtype and not self.casts_floats:
            raise UsageError(
                f"the file takes {wanted.name} as {kind}, but the model as {tensor.dtype}; "
                "state the file's precision with --precision"
            )
        return kind


def _weight_files(path: Path) -> list[Path]:
    try:
        tensors = onnx.load(path, load_external_data=False).graph.initializer
    except Exception:  # The runtime has taken it, so it is in the runtime's own format, which is one file.
        return []
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [path.parent / name for name in sorted(names)]


def match(what: str, in_file: Sequence[str], in_model: Sequence[str]) -> list[int]:
    """For each of the file's values, its place among the model's: by name, or else by order.

    Example:
        >>> match("input", ["mask", "ids"], ["ids", "mask", "unused"])
        [1, 0]
        >>> match("input", ["input.1", "mask"], ["ids", "mask"])
        [0, 1]
    """
    free = [index for index, name in enumerate(in_model) if name not in in_file]
    strangers = [name for name in in_file if name not in in_model]
    if strangers and len(strangers) != len(free):
        raise UsageError(
            f"cannot match the file's {what}s ({', '.join(in_file)}) to the model's ({', '.join(in_model)}) by name "
            f"or by order; write a target function whose {what}s have the file's names or order"
        )
    places = dict(zip(strangers, free, strict=False))
    return [places[name] if name in places else in_model.index(name) for name in in_file]
