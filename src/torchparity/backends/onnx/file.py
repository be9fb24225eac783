"""An ONNX file that already exists, from any tool, matched to the PyTorch model."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchparity.backends.existing import FileBackend, FreeDim, FreeDims, input_type, match_inputs, serve
from torchparity.backends.onnx import layout, torchscript
from torchparity.backends.onnx.exporter import OnnxBackend
from torchparity.backends.onnx.layout import outline
from torchparity.backends.protocol import Prepared, Request
from torchparity.common.errors import UsageError
from torchparity.hardware.processor import can_saturate_int8, is_x86
from torchparity.models.case_options import CaseOptions
from torchparity.models.transformers import hub
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch

    from torchparity.backends.onnx.runtime import Session
    from torchparity.models.decoding import Generation
    from torchparity.models.loaded import LoadedModel

_WIDENED = (
    "ONNX Runtime saved this file with float16 nodes turned into float32, so those cannot overflow in it. "
    "If you also ship the file that it was made from, check that one too"
)


@dataclass
class PreparedFiles(Prepared):
    sessions: Mapping[Path, "Session"] = field(default_factory=dict)  # for `explain` to look into


class OnnxFile(FileBackend, OnnxBackend):
    flag = "onnx"

    def cannot_explain(self) -> str:
        return ""

    def least_memory(self, weights: int, *, is_half: bool) -> int:
        if not self.path.is_file():
            return 0
        graph = outline(self.path)
        stored = sum(file.stat().st_size for file in (self.path, *graph.weight_files) if file.is_file())
        return OnnxBackend.least_memory(self, stored, is_half=bool(graph.half_types) and not graph.is_quantised)

    def input_shapes(self) -> Mapping[str, Sequence[int | None]] | None:
        return {name: shape or () for name, shape in outline(self.path).inputs.items()} if self.path.is_file() else None

    def output_names(self) -> Sequence[str]:
        return outline(self.path).outputs if self.path.is_file() else ()

    def free_dims(self, loaded: "LoadedModel") -> FreeDims:
        from torchparity.backends.flat import identifiers

        in_file = outline(self.path).free_dims if self.path.is_file() else {}
        paths = list(loaded.example.tensors())
        try:
            places = match_inputs(list(in_file), identifiers(paths))
        except UsageError:
            return {}
        return {
            paths[place]: {dim: FreeDim(symbol) for dim, symbol in dims.items()}
            for place, dims in zip(places, in_file.values(), strict=True)
        }

    def download(self, file: str) -> None:
        path, folder = hub.download(file), file.rpartition("/")[0]
        partners = [hub.download_if_there(f"{folder}/{name}") for name in layout.partners(path)]
        for each in filter(None, [path, *partners]):
            for weights in outline(each).weight_files:
                hub.download(f"{folder}/{weights.relative_to(each.parent)}")

    @property
    def may_be_for_a_gpu(self) -> bool:
        return not self.providers

    def stored_precision(self, options: CaseOptions) -> str | None:
        files = [self.path]
        if options.generate:
            with suppress(UsageError):  # A user's own module may feed itself, with no such layout.
                files = layout.find(self.path).files
        types = {kind for file in files if file.is_file() for kind in outline(file).half_types}
        return min(types, default=None)  # bfloat16 is the coarser

    def check_case(self, options: CaseOptions, *, is_library_model: bool) -> None:
        if options.generate and (is_library_model or self.path.is_dir()):
            layout.find(self.path)
        elif self.path.is_dir():
            raise UsageError(f"{self.path} is a folder; name one ONNX file, or add --generate for a generative model")
        elif is_library_model and (cache := outline(self.path).cache):
            raise UsageError(f"{self.path} takes a key-value cache ({cache[0]}, ...); add --generate to check it")

    def prepare(self, request: Request) -> Prepared:
        flat, session = request.flatten(), self.open(self.path, request)
        given = flat.inputs
        places = match_inputs([value.name for value in session.inputs], flat.input_names)
        inputs = {
            value.name: (place, _input_type(value, given[place], request._states_loss))
            for value, place in zip(session.inputs, places, strict=True)
        }

        def outputs_of(*tensors: "torch.Tensor") -> dict[str, Any]:
            feeds = {name: tensors[place].to(kind) for name, (place, kind) in inputs.items()}
            return dict(zip(session.output_names, session.run(feeds), strict=True))

        unused = [name for place, name in enumerate(flat.input_names) if place not in places]
        prepared = _with_files(serve(request, flat, outputs_of, unused), {self.path: session})
        if outline(self.path).is_traced:
            prepared.traced_lines = functools.cache(lambda: torchscript.lines_frozen_in(flat))
        return prepared

    def prepare_generation(self, request: Request, generation: "Generation") -> Prepared:
        from torchparity.backends.onnx.decoder import FileDecoder

        found = layout.find(self.path)
        sessions = {path: self.open(path, request) for path in found.files}
        dtype = generation.model.dtype if request._states_loss else None
        request._enter(Stage.RUN)
        decoder = FileDecoder(found, sessions, generation, dtype)
        return _with_files(Prepared(decoder, notes=decoder.notes), sessions)


def _with_files(prepared: Prepared, sessions: Mapping[Path, "Session"]) -> PreparedFiles:
    def release_memory() -> None:
        for session in sessions.values():
            session.release_memory()

    outlines = [outline(path) for path in sessions]
    session_notes = [note for session in sessions.values() for note in session.notes]
    session_notes += [_WIDENED] if any(each.was_widened for each in outlines) else []
    return PreparedFiles(
        prepared.call,
        release_memory=release_memory,
        notes=[*session_notes, *prepared.notes, *_processor_notes(outlines)],
        files=list(dict.fromkeys([*sessions, *(file for each in outlines for file in each.weight_files)])),
        is_quantised=any(each.is_quantised for each in outlines),
        is_on_software_driver=any(session.is_on_software_driver for session in sessions.values()),
        why_not_timed=lambda: max(session.only_emulated for session in sessions.values()),
        unchecked=prepared.unchecked,
        lacks=prepared.lacks,
        pairing=prepared.pairing,
        sessions=sessions,
    )


def _input_type(wanted: Any, tensor: "torch.Tensor", casts_floats: bool) -> "torch.dtype":
    from torchparity.backends.onnx.runtime import dtype_of

    return input_type(wanted.name, dtype_of(wanted) or tensor.dtype, tensor, casts_floats)


def _processor_notes(files: Sequence[layout.Outline]) -> list[str]:
    if not is_x86() or not any(file.has_integer_products for file in files):
        return []
    remedy = "reduce_range=True or uint8 weights avoid that"
    if not can_saturate_int8():
        return [f"this processor has VNNI; on x86 without it, int8 products can saturate and lose more ({remedy})"]
    return [f"this processor has no VNNI, so int8 products can saturate here, and not on a newer one ({remedy})"]
