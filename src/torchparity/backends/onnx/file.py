"""An ONNX file that already exists, from any tool, matched to the PyTorch model."""

import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchparity.backends.existing import FileBackend, match
from torchparity.backends.onnx import layout
from torchparity.backends.onnx.exporter import OnnxBackend
from torchparity.backends.onnx.layout import outline
from torchparity.backends.protocol import Prepared, Request
from torchparity.common.errors import UsageError
from torchparity.hardware.processor import cpu_features
from torchparity.models.case_options import CaseOptions
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch

    from torchparity.backends.onnx.runtime import Session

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
    takes_folder = True
    cannot_explain = ""

    def input_names(self) -> Sequence[str]:
        return list(outline(self.path).inputs) if self.path.is_file() else ()

    def input_shapes(self) -> Mapping[str, Sequence[int | None]] | None:
        return {name: shape or () for name, shape in outline(self.path).inputs.items()} if self.path.is_file() else None

    def check_case(self, options: CaseOptions, *, is_library_model: bool) -> None:
        if options.generate and (is_library_model or self.path.is_dir()):
            layout.find(self.path)
        elif self.path.is_dir():
            raise UsageError(f"{self.path} is a folder; name one ONNX file, or add --generate for a generative model")
        elif is_library_model and (cache := outline(self.path).cache):
            raise UsageError(f"{self.path} takes a key-value cache ({cache[0]}, ...); add --generate to check it")

    def _prepared(
        self, call: Any, sessions: Mapping[Path, "Session"], notes: Sequence[str] = (), **more: Any
    ) -> Prepared:
        outlines = [outline(path) for path in sessions]
        files = list(dict.fromkeys([*sessions, *(file for each in outlines for file in each.weight_files)]))

        def release_memory() -> None:
            for session in sessions.values():
                session.release_memory()

        return Prepared(
            call,
            release_memory=release_memory,
            notes=[*(note for each in sessions.values() for note in each.notes), *notes, *_processor_notes(outlines)],
            files=files,
            weight_bytes=sum(file.stat().st_size for file in files),
            is_quantised=any(each.is_quantised for each in outlines),
            sessions=sessions,
            **more,
        )

    def prepare(self, request: Request) -> Prepared:
        import torch

        from torchparity.backends.onnx.decoder import FileDecoder
        from torchparity.backends.onnx.runtime import Session

        def open_(path: Path) -> Session:
            return Session(path, self, request.device, request.threads)

        request._enter(Stage.SESSION)
        if generation := request._generation:
            dtype = generation.model.dtype if request._states_loss else None
            decoder = FileDecoder(layout.find(self.path), open_, generation, dtype)
            return self._prepared(decoder, decoder.sessions)
        flat, casts_floats, session = request.flatten(), request._states_loss, open_(self.path)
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
        notes = [f"the file does not take: {', '.join(unused)}"] if unused else []
        lacks = frozenset(flat.output_paths) - {flat.output_paths[index] for index in outputs}
        return self._prepared(flat.restore(run), {self.path: session}, notes, lacks=lacks)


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


def _processor_notes(files: Sequence[layout.Outline]) -> list[str]:
    """Without VNNI, x86 adds pairs of int8 products in 16 bits."""
    if platform.machine() not in ("x86_64", "AMD64") or not any(file.has_integer_products for file in files):
        return []
    remedy = "reduce_range=True or uint8 weights avoid that"
    if any("vnni" in feature for feature in cpu_features()):
        return [f"this processor has VNNI; on x86 without it, int8 products can saturate and lose more ({remedy})"]
    return [f"this processor has no VNNI, so int8 products can saturate here, and not on a newer one ({remedy})"]
