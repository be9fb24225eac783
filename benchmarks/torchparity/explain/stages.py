"""Which stage of a back end brings the fault in: the part is run again with the later stages left out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch

from torchparity.backends import registry
from torchparity.backends.base import Request
from torchparity.backends.compiled import Compiled
from torchparity.backends.spec import DYNAMO_ONNX, EXPORTERS, INDUCTOR, BackendSpec
from torchparity.explain.journal import Outcome
from torchparity.explain.parts import Part
from torchparity.explain.record import Culprit
from torchparity.explain.trials import Trials
from torchparity.results.record import Stage, Status

_LEVELS = ("ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_LAYOUT")
_COMPILER_RUNGS = (
    ("eager", Culprit.DYNAMO, "it fails with backend='eager', which only captures the graph"),
    ("aot_eager", Culprit.AOT_AUTOGRAD, "it is right with backend='eager', and fails with 'aot_eager'"),
    (
        "aot_eager_decomp_partition",
        Culprit.AOT_AUTOGRAD,
        "it is right with backend='aot_eager', and fails once operators are decomposed and the graph is partitioned",
    ),
)
_INDUCTOR_SWITCHES: tuple[dict[str, Any], ...] = ({"pattern_matcher": False}, {"max_fusion_size": 1})


def find(part: Part, fault: Outcome, spec: BackendSpec, trials: Trials) -> tuple[Culprit, str]:
    """The stage, and the evidence for it in a sentence."""
    if spec.base in EXPORTERS:
        return _in_onnx(part, fault, spec, trials)
    if isinstance(trials.backend, Compiled):
        return _in_compiler(part, fault, trials.backend, trials)
    return Culprit.BACKEND, "a back end of your own is one stage"


def _in_compiler(part: Part, fault: Outcome, backend: Compiled, trials: Trials) -> tuple[Culprit, str]:
    bare = backend.spec.model_copy(update={"mode": None, "options": {}})
    evidence = "no earlier stage fails in this way"
    for compiler, culprit, evidence in _COMPILER_RUNGS:
        outcome = trials.of(part, compiler, replace(backend, spec=bare, compiler=compiler))
        if outcome.is_like(fault):
            return culprit, evidence
        evidence = f"it is right with backend={compiler!r}" if outcome.is_right else evidence
    if backend.compiler != INDUCTOR:
        return Culprit.BACKEND, evidence
    for switch in () if backend.spec.mode else _INDUCTOR_SWITCHES:  # torch.compile takes a mode or options.
        spec = backend.spec.model_copy(update={"options": backend.spec.options | switch})
        if trials.of(part, f"with {switch}", replace(backend, spec=spec)).is_right:
            return Culprit.INDUCTOR, f"{evidence}; options={switch} makes the fault go away"
    return Culprit.INDUCTOR, evidence


def _in_onnx(part: Part, fault: Outcome, spec: BackendSpec, trials: Trials) -> tuple[Culprit, str]:
    switch = "optimize" if spec.base == DYNAMO_ONNX else "do_constant_folding"
    unoptimized = spec.model_copy(update={"export_options": spec.export_options | {switch: False}})

    def at_level(spec: BackendSpec, level: str, variant: str) -> Outcome:
        options = spec.session_options | {"graph_optimization_level": level}
        return trials.of(part, variant, registry.create(spec.model_copy(update={"session_options": options})))

    def is_runtimes(spec: BackendSpec, variant: str) -> tuple[bool, str]:
        """Whether the graph is right as ONNX defines it."""
        outcome = trials.of(part, f"{variant}, reference evaluator", _Evaluated(spec))
        if outcome.is_right:
            return True, "ONNX's reference evaluator gets the graph right, and ONNX Runtime does not, even unoptimized"
        if outcome.status == Status.FAIL_ACCURACY:
            return False, "ONNX's reference evaluator also gets a wrong result from the graph"
        if outcome.stage == Stage.EXPORT:
            return False, "ONNX's checker rejects the graph"
        return False, f"ONNX's reference evaluator cannot run the graph, so it may be a kernel ({outcome.detail})"

    exported = fault.stage != Stage.EXPORT
    if exported and not at_level(spec, "ORT_DISABLE_ALL", "no runtime optimizations").is_like(fault):
        first = next((level for level in _LEVELS if at_level(spec, level, level).is_like(fault)), "ORT_ENABLE_ALL")
        return Culprit.RUNTIME_OPTIMIZER, f"the fault appears at graph_optimization_level {first}, and not below"
    if not at_level(unoptimized, "ORT_DISABLE_ALL", "no optimizations").is_like(fault):
        if exported and (found := is_runtimes(spec, "optimized"))[0]:
            return Culprit.RUNTIME_KERNEL, found[1]
        return Culprit.EXPORTER_OPTIMIZER, f"the fault goes away when exporting with {switch}=False"
    tracer = "torch.export" if spec.base == DYNAMO_ONNX else "torch.jit.trace"
    captured = trials.of(part, "captured only", _Captured(spec.base == DYNAMO_ONNX))
    if captured.is_like(fault):
        return Culprit.CAPTURE, f"it fails with {tracer} alone, before there is any ONNX"
    before = f"{tracer} alone {'is right' if captured.is_right else 'does not fail in this way'}"
    if not exported:
        return Culprit.TRANSLATION, f"{before}, and the export fails after it"
    runtimes, evidence = is_runtimes(unoptimized, "unoptimized")
    return (Culprit.RUNTIME_KERNEL, evidence) if runtimes else (Culprit.TRANSLATION, f"{before}; {evidence}")


@contextmanager
def pretending(*, onnx: bool, compiling: bool = False) -> Iterator[None]:
    """Have a model take the branches that it keeps for export or compilation."""
    answers = [(torch.onnx, "is_in_onnx_export")] if onnx else []
    answers += [(torch.compiler, "is_compiling")] if compiling else []
    answers += [(torch.compiler, "is_exporting")] if compiling and onnx else []
    with ExitStack() as patches:
        for home, name in answers:
            patches.enter_context(mock.patch.object(home, name, lambda: True))
        yield


@dataclass(frozen=True)
class _Captured:
    """An exporter's first step, with the captured graph run by torch."""

    dynamo: bool

    def prepare(self, request: Request) -> Callable[..., Any]:
        flat = request.flatten()
        with torch.no_grad(), pretending(onnx=True):
            if not self.dynamo:
                return flat.restore(torch.jit.trace(flat, flat.inputs, check_trace=False))
            dims = [dict.fromkeys(flat.dynamic_axes.get(n, ()), torch.export.Dim.DYNAMIC) for n in flat.input_names]
            shapes = (tuple(each or None for each in dims),) if request.dynamic_axes else None
            return flat.restore(torch.export.export(flat, flat.inputs, dynamic_shapes=shapes).module())


@dataclass(frozen=True)
class _Evaluated:
    """An exporter, with ONNX's checker and reference evaluator in place of ONNX Runtime."""

    spec: BackendSpec

    def prepare(self, request: Request) -> Callable[..., Any]:
        import onnx
        from onnx.reference import ReferenceEvaluator

        flat, path = request.flatten(), request.folder / "model.onnx"
        registry.create(self.spec).export(flat, path)  # type: ignore[attr-defined]
        onnx.checker.check_model(path, full_check=True)
        request._enter(Stage.SESSION)
        evaluator = ReferenceEvaluator(onnx.load(path))
        bfloat16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)

        def to_array(tensor: torch.Tensor) -> Any:
            tensor = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().cpu()
            return tensor.float().numpy().astype(bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()

        def to_tensor(array: Any, eager: Any) -> torch.Tensor:
            tensor = (
                torch.tensor(array.astype("float32")).bfloat16() if array.dtype == bfloat16 else torch.tensor(array)
            )
            return torch.view_as_complex(tensor) if isinstance(eager, torch.Tensor) and eager.is_complex() else tensor

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            feeds = dict(zip(flat.input_names, map(to_array, tensors), strict=True))
            return list(map(to_tensor, evaluator.run(None, feeds), flat.example_outputs))

        return flat.restore(run)
