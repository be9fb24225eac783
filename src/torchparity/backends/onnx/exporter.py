"""What the back ends that run in ONNX Runtime share, and what the two exporters share."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torchparity.backends.base import BaseBackend
from torchparity.backends.diagnosis import FaultStage, Optimization, Rerun, Rerunner, Script, as_if_tracing, keywords
from torchparity.backends.onnx import builds
from torchparity.backends.onnx.layout import outline
from torchparity.backends.onnx.options import SessionSettings
from torchparity.backends.protocol import Prepared, Request
from torchparity.backends.registry import EXPORTERS
from torchparity.backends.workaround import Change
from torchparity.common.errors import UsageError, unknown
from torchparity.results.record import Stage, Status

if TYPE_CHECKING:
    import torch

    from torchparity.backends.flat import FlatModel
    from torchparity.backends.onnx.runtime import Session

_IMPORTS = ("import os", 'os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")', "import onnxruntime")
_LEVELS = ("ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_LAYOUT")
# The arguments of torch.onnx.export that torchparity gives itself.
_OUR_ARGUMENTS = {"model", "args", "kwargs", "f", "dynamo", "input_names", "output_names"}
_OUR_ARGUMENTS |= {"opset_version", "dynamic_shapes", "dynamic_axes"}


class OnnxBackend(SessionSettings):
    """Runs an ONNX file on the chosen providers, wherever the file comes from."""

    preload = ["torchparity.backends.onnx.runtime"]

    def validate_for(self, device_type: str) -> None:
        super().validate_for(device_type)
        builds.refuse_overlap()

    def preflight(self, device: "torch.device") -> None:
        from torchparity.backends.onnx import runtime

        runtime.preflight(self, device)

    def least_memory(self, weights: int, *, is_half: bool) -> int:
        """On the CPU provider, half precision is emulated in a second session, which has the weights in float32."""
        return 3 * weights if is_half and not self.providers else weights

    def open(self, path: Path, request: Request) -> "Session":
        from torchparity.backends.onnx.half.session import HalfSession
        from torchparity.backends.onnx.runtime import Session

        request._enter(Stage.SESSION)
        if request._emulation and outline(path).half_types:
            return HalfSession(path, self, request.device, request.threads, request._emulation)
        return Session(path, self, request.device, request.threads)


class OnnxExporter(OnnxBackend):
    opset: int | None = None
    export_options: dict[str, Any] = {}  # keyword arguments of torch.onnx.export
    checker: bool = False  # also run ONNX's own checker on the graph

    writes_onnx = True
    other_opsets: ClassVar[Sequence[int]]  # at which many operators have another translation
    ignored_arguments: ClassVar[Sequence[str]]  # of torch.onnx.export, which this exporter accepts and never reads
    optimizer_switch: ClassVar[str]  # the argument that turns its optimizer off
    tracer: ClassVar[str]  # the function that does its first step

    def arguments(self, flat: "FlatModel") -> dict[str, Any]:
        """The keyword arguments of ``torch.onnx.export`` that choose this exporter and give the dynamic axes."""
        raise NotImplementedError

    def export(self, flat: "FlatModel", path: Path) -> dict[str, Any]:
        """Returns the fields of ``Prepared`` that say what the exporter took to be fixed."""
        raise NotImplementedError

    def capture(self, flat: "FlatModel") -> Callable[..., Any]:
        """The exporter's first step alone, as a function that torch runs."""
        raise NotImplementedError

    def _all_arguments(self, flat: "FlatModel") -> dict[str, Any]:
        return self.arguments(flat) | ({"opset_version": self.opset} if self.opset else {}) | self.export_options

    def prepare(self, request: Request) -> Prepared:
        import onnx
        from torchparity.backends.onnx import runtime

        flat, path = request.flatten(), request.folder / "model.onnx"
        assumed = self.export(flat, path)
        if self._workaround.repair:
            self._workaround.repair(path)
        if self.opset is not None:
            imports = onnx.load(path, load_external_data=False).opset_import
            if (actual := next(entry.version for entry in imports if not entry.domain)) != self.opset:
                raise RuntimeError(f"opset {self.opset} was asked for, but the exporter wrote opset {actual}")
        if self.checker:
            onnx.checker.check_model(path, full_check=True)
        session = self.open(path, request)
        call = runtime.serve(session, flat)
        of_session: dict[str, Any] = {"notes": session.notes, "is_on_software_driver": session.is_on_software_driver}
        return Prepared(call, release_memory=session.release_memory, **of_session, **assumed)

    def preflight(self, device: "torch.device") -> None:
        import torch

        super().preflight(device)
        accepted = inspect.signature(torch.onnx.export).parameters
        for key in self.export_options:
            if key not in accepted:
                raise unknown("export option", key, accepted)
            if key in _OUR_ARGUMENTS:
                raise UsageError(f"export option {key} follows from the back end's base and opset, and from the target")
            if key in self.ignored_arguments:
                raise UsageError(f"export option {key} does not apply to {self.base}, which would ignore it")

    def find_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        unoptimized = self.model_copy(update={"export_options": self.export_options | {self.optimizer_switch: False}})

        def at_level(backend: OnnxExporter, level: str, label: str) -> Rerun:
            options = backend.session_options | {"graph_optimization_level": level}
            return rerun(label, backend.model_copy(update={"session_options": options}))

        def is_runtimes(backend: OnnxExporter, label: str) -> tuple[bool, str]:
            """Whether the graph is right as ONNX defines it."""
            outcome = rerun(f"{label}, reference evaluator", _Evaluated(base=self.base, exporter=backend))
            if outcome.is_right:
                return (
                    True,
                    "ONNX's reference evaluator gets the graph right, and ONNX Runtime does not, even unoptimized",
                )
            if outcome.status == Status.FAIL_ACCURACY:
                return False, "ONNX's reference evaluator also gets a wrong result from the graph"
            if outcome.stage == Stage.EXPORT:
                return False, "ONNX's checker rejects the graph"
            return False, f"ONNX's reference evaluator cannot run the graph, so it may be a kernel ({outcome.detail})"

        exported, doubts = failed_at != Stage.EXPORT, list[str]()

        def cures(outcome: Rerun, what: str) -> bool:
            if not (outcome.same_fault or outcome.is_right):
                doubts.append(f"{what} {outcome.verdict}")
            return outcome.is_right

        if exported and cures(at_level(self, "ORT_DISABLE_ALL", "no runtime optimizations"), "the unoptimized runtime"):
            first = next((level for level in _LEVELS if at_level(self, level, level).same_fault), "ORT_ENABLE_ALL")
            return FaultStage.RUNTIME_OPTIMIZER, f"the fault appears at graph_optimization_level {first}, and not below"
        if cures(at_level(unoptimized, "ORT_DISABLE_ALL", "no optimizations"), "the unoptimized export"):
            if exported and (found := is_runtimes(self, "optimized"))[0]:
                return FaultStage.RUNTIME_KERNEL, found[1]
            switch = f"{self.optimizer_switch}=False"
            return FaultStage.EXPORTER_OPTIMIZER, f"the fault goes away when exporting with {switch}"
        captured = rerun("captured only", _Captured(base=self.base, exporter=self))
        if captured.same_fault:
            return FaultStage.CAPTURE, f"it fails with {self.tracer} alone, before there is any ONNX"
        before = "; ".join([*doubts, f"{self.tracer} alone {captured.verdict}"])
        if not exported:
            return FaultStage.TRANSLATION, f"{before}, and the export fails after it"
        runtimes, evidence = is_runtimes(unoptimized, "unoptimized")
        return (FaultStage.RUNTIME_KERNEL, evidence) if runtimes else (FaultStage.TRANSLATION, f"{before}; {evidence}")

    def find_optimization(self, stage: FaultStage, operators: Sequence[str], rerun: Rerunner) -> Optimization | None:
        from torchparity.backends.onnx import optimizations

        if stage == FaultStage.RUNTIME_OPTIMIZER:
            return optimizations.of_the_runtime(self.session_options, rerun)
        return self.find_rewrite(rerun) if stage == FaultStage.EXPORTER_OPTIMIZER else None

    def find_rewrite(self, rerun: Rerunner) -> Optimization:
        """The part of the exporter's optimizer that brings a fault in."""
        raise NotImplementedError

    def other_settings(self) -> list[Change]:
        call = 'torch.onnx.export(model, args, "model.onnx", {})'.format
        opsets = [opset for opset in self.other_opsets if opset != self.opset]
        changes = [Change(f"export at opset {n}", [call(f"opset_version={n}")], {"opset": n}) for n in opsets]
        other = next(name for name in EXPORTERS if name != self.base)
        choice = f"dynamo={other == 'dynamo-onnx'}"
        return [*changes, Change(f"use the other exporter, with {choice}", [call(choice)], base=other, is_broad=True)]

    def scripts(self, request: Request, failed_at: Stage) -> list[Script]:
        import onnx
        from torchparity.backends.onnx import runtime

        flat, path = request.flatten(), request.folder / "model.onnx"
        names, session = f"names = {flat.input_names}", runtime.session_source(self, flat, request.device)
        options = keywords(self._all_arguments(flat))
        lines = [names, 'graph = folder / "model.onnx"']
        lines += [f"torch.onnx.export(model, example, str(graph), input_names=names{options})"]
        lines += ["workaround.repair(graph)"] if self._workaround.repair else []
        lines += ['__import__("onnx").checker.check_model(graph, full_check=True)'] if self.checker else []
        script = Script("\n".join([*lines, session]), _IMPORTS)
        if failed_at == Stage.EXPORT:
            return [script]
        self.export(flat, path)
        model = onnx.load(path)
        operators = dict.fromkeys(node.op_type for node in model.graph.node if node.op_type != "Constant")
        script = replace(script, onnx_operators=list(operators))
        with suppress(Exception):  # The graph may be too large for one file.
            script = replace(script, graph=model.SerializeToString())
        stored = 'graph = Path(__file__).with_suffix(".onnx")  # as it was exported from Part, in the model\'s process'
        note = "the reproducer loads the exported file: a new process exports it differently"
        from_file = replace(script, convert="\n".join([names, stored, session]), note=note)
        return [script, from_file] if script.graph else [script]


class _Captured(BaseBackend):
    exporter: OnnxExporter

    def prepare(self, request: Request) -> Callable[..., Any]:
        flat = request.flatten()
        with as_if_tracing("torchscript-onnx"):  # torch.export sets its own switches, but not that of torch.onnx.
            return flat.restore(self.exporter.capture(flat))


class _Evaluated(BaseBackend):
    """An exporter, with ONNX's checker and reference evaluator in place of ONNX Runtime."""

    exporter: OnnxExporter

    def prepare(self, request: Request) -> Callable[..., Any]:
        import onnx
        from torchparity.backends.onnx import runtime

        flat, path = request.flatten(), request.folder / "model.onnx"
        self.exporter.export(flat, path)
        onnx.checker.check_model(path, full_check=True)
        request._enter(Stage.SESSION)
        return runtime.serve(runtime.Evaluator(path), flat)
