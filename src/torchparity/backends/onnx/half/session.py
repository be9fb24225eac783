"""A session that can also run its graph with every value rounded to its declared type."""

import bisect
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
import torch

import onnx
from torchparity.backends.diagnosis import unsupported
from torchparity.backends.onnx import providers, reading, runtime
from torchparity.backends.onnx.half.rewriting import PEAKS, Rewritten, switch
from torchparity.backends.onnx.layout import outline
from torchparity.backends.onnx.options import SessionSettings
from torchparity.calls.emulation import HARM, Activation, Emulation, Mode
from torchparity.common.errors import describe

_SMALLEST_COLUMN = 1e-3  # A column that is smaller beside the largest is measured at this share of it.
Feeds = Mapping[str, np.ndarray]


class Graph:
    """One rewritten form of the file."""

    def __init__(self, path: Path, options: ort.SessionOptions, *, switches: bool) -> None:
        rewritten = Rewritten(reading.load(path, with_external_data=False), switches=switches)
        self.path, self.sites, self.types, self._has_switches = path, rewritten.sites, rewritten.types, switches
        files = outline(path).weight_files
        self._weights = [np.memmap(file, mode="r") for file in files]
        if files:
            names, sizes = [str(file.relative_to(path.parent)) for file in files], list(map(len, self._weights))
            options.add_external_initializers_from_files_in_memory(names, self._weights, sizes)
        self._session = ort.InferenceSession(rewritten.model.SerializeToString(), options, [providers.CPU])

    def run(self, feeds: Feeds, outputs: Sequence[str], rounded: Container[int] = ()) -> tuple[list[Any], np.ndarray]:
        """The outputs, and each site's peak. With switches, only the sites with these numbers are rounded."""
        switches = {
            switch(number): np.array(number in rounded) for number in range(len(self.sites) * self._has_switches)
        }
        *results, peaks = self._session.run([*outputs, PEAKS], {**feeds, **switches})
        return results, peaks


class _Declared(NamedTuple):
    """An input or output, as a session describes it."""

    name: str
    type: str


class HalfSession(runtime.Session):
    def __init__(
        self, path: Path, backend: SessionSettings, device: torch.device, threads: int, emulation: Emulation
    ) -> None:
        self._path, self._backend, self._threads, self._emulation = path, backend, threads, emulation
        self._graphs: dict[bool, Graph] = {}
        try:
            super().__init__(path, backend, device, threads)
        except ort.capi.onnxruntime_pybind11_state.NotImplemented as error:
            if not (backend.may_be_for_a_gpu and self.is_on_cpu_provider):
                raise
            self._open_without_kernels(error)
        emulation.types |= outline(path).half_types
        emulation.is_hidden |= self.is_on_cpu_provider

    def _open_without_kernels(self, error: Exception) -> None:
        """A file for a GPU may need half-precision kernels that the CPU provider lacks, as most in bfloat16 do."""
        self._graph(switches=True)
        graph = reading.load(self._path, with_external_data=False).graph
        self.inputs = [_declared(value) for value in graph.input if value.name in outline(self._path).inputs]
        self.outputs, self.output_names = list(map(_declared, graph.output)), outline(self._path).outputs
        self.only_emulated = (
            f"the CPU provider cannot open this file ({unsupported(str(error)) or describe(error, 120)}), so it ran "
            "only in emulation. To check a provider that can, name it with --provider"
        )
        self.notes = [self.only_emulated]

    def _graph(self, *, switches: bool) -> Graph:
        if switches not in self._graphs:
            options = runtime.session_options(self._backend, self._threads)
            levels = ort.GraphOptimizationLevel
            if options.graph_optimization_level != levels.ORT_DISABLE_ALL:
                options.graph_optimization_level = levels.ORT_ENABLE_BASIC  # Its rewrites cross no cast.
            options.optimized_model_filepath, options.log_severity_level = "", 3
            self._graphs[switches] = Graph(self._path, options, switches=switches)
        return self._graphs[switches]

    def run(self, feeds: Mapping[str, torch.Tensor], options: ort.RunOptions | None = None) -> list[Any]:
        emulation = self._emulation
        if emulation.mode == Mode.OFF and not self.only_emulated:
            return super().run(feeds, options)
        arrays = {value.name: _widened(runtime.as_real(feeds[value.name])) for value in self.inputs}
        graph = self._graph(switches=emulation.mode != Mode.ROUNDED)
        rounded = range(len(graph.sites) if emulation.mode == Mode.LOCATING else 0)
        results, peaks = graph.run(arrays, self.output_names, rounded)
        if emulation.mode == Mode.UNROUNDED and emulation.listener:
            emulation.listener(graph, arrays, results, peaks)
        if emulation.mode == Mode.ROUNDED:
            self._note_largest(graph.sites, peaks)
        if emulation.mode == Mode.LOCATING:
            self._note_loss(graph, arrays, results)
        return [
            torch.from_numpy(array).to(runtime.dtype_of(value)) if isinstance(array, np.ndarray) else array
            for value, array in zip(self.outputs, results, strict=True)
        ]

    def _note_largest(self, sites: Sequence[Activation], peaks: np.ndarray) -> None:
        emulation = self._emulation
        emulation.largest = _largest(sites, peaks, emulation.largest, of_sums=False)
        emulation.largest_sum = _largest(sites, peaks, emulation.largest_sum, of_sums=True)

    def _note_loss(self, graph: Graph, feeds: Feeds, rounded: Sequence[Any]) -> None:
        """Of several runs, as in generation, the first that is harmed is kept. Later ones only inherit the harm."""
        emulation = self._emulation
        if emulation.loss >= HARM:
            return
        exact, _ = graph.run(feeds, self.output_names)
        loss = loss_of(exact, rounded)
        by_column = loss < HARM  # Scores or labels may be lost beside boxes that are right.
        enough = loss_of(exact, rounded, by_column=True) / 2 if by_column else min(loss / 2, HARM)

        def is_harmed(last_site: int) -> bool:
            results, _ = graph.run(feeds, self.output_names, range(last_site + 1))
            return loss_of(exact, results, by_column=by_column) >= enough

        def locate() -> Activation:
            first = bisect.bisect_left(range(len(graph.sites) - 1), True, key=is_harmed)
            return replace(graph.sites[first], value=float(graph.run(feeds, self.output_names, range(first))[1][first]))

        if loss > emulation.loss:
            emulation.loss, emulation.locate = loss, locate


def _largest(
    sites: Sequence[Activation], peaks: np.ndarray, so_far: Activation | None, *, of_sums: bool
) -> Activation | None:
    is_counted = np.array([site.dtype == "float16" and site.is_sum == of_sums for site in sites], bool)
    counted = np.where(np.isfinite(peaks) & is_counted, peaks, 0)
    if counted.max(initial=0) <= (so_far.value if so_far else 0):
        return so_far
    return replace(sites[int(counted.argmax())], value=float(counted.max()))


def _declared(value: Any) -> _Declared:
    kind = onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)
    return _Declared(value.name, f"tensor({kind.lower()})")


def _widened(tensor: torch.Tensor) -> np.ndarray:
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return (tensor.float() if is_half else tensor).cpu().contiguous().numpy()


def loss_of(exact: Sequence[Any], rounded: Sequence[Any], *, by_column: bool = False) -> float:
    """The largest error of any output, as a share of its largest value. An index may flip at a tie."""
    pairs = [(a, b) for a, b in zip(exact, rounded, strict=True) if isinstance(a, np.ndarray) and a.size]
    worst = 0.0
    floats = [pair for pair in pairs if pair[0].dtype.kind == "f"]
    for one, other in floats if floats and not by_column else pairs:
        finite = np.isfinite(one)
        if one.shape != other.shape or not np.isfinite(other[finite]).all():
            return math.inf
        wide = np.where(finite, one, 0).astype(np.float64)
        errors, scale = np.abs(wide - np.where(finite, other, 0)), np.abs(wide).max() or 1
        if by_column and one.ndim > 1:
            scale = np.maximum(np.abs(wide).reshape(-1, one.shape[-1]).max(0), _SMALLEST_COLUMN * scale)
        worst = max(worst, (errors / scale).max())
    return float(worst)
