"""``torch.compile``, with inductor or any other compiler."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import PrivateAttr

from torchparity.backends.base import BaseBackend, Rerunner
from torchparity.backends.diagnosis import FaultStage, Script, keywords
from torchparity.backends.protocol import Prepared, Request
from torchparity.errors import UsageError, describe
from torchparity.results.record import Stage
from torchparity.verdict.quantity import Kind

if TYPE_CHECKING:
    import torch

# Compilers that stop after ever later stages, each with what its failure shows.
_PARTIAL_COMPILERS = (
    ("eager", FaultStage.DYNAMO, "it fails with backend='eager', which only captures the graph"),
    ("aot_eager", FaultStage.AOT_AUTOGRAD, "it is right with backend='eager', and fails with 'aot_eager'"),
    (
        "aot_eager_decomp_partition",
        FaultStage.AOT_AUTOGRAD,
        "it is right with backend='aot_eager', and fails once operators are decomposed and the graph is partitioned",
    ),
)
INDUCTOR_SWITCHES: tuple[dict[str, Any], ...] = ({"pattern_matcher": False}, {"max_fusion_size": 1})


class Compiled(BaseBackend):
    mode: str | None = None
    options: dict[str, Any] = {}
    fullgraph: bool = False
    _function: Callable[..., Any] | None = PrivateAttr(None)  # a user's compiler, which has no registered name

    supports_training = supports_freezing = compiles_when_called = uses_torch_threads = True
    side_effects = (Kind.ARGUMENT, Kind.BUFFER)
    smallest_size = 2  # Sizes 0 and 1 always get a graph of their own.
    seconds = 30.0
    preload = ["torchparity.backends.dynamo_state", "torch._inductor.compile_fx"]
    tracing_checks = ("torch.compiler.is_compiling",)

    def _arguments(self, request: Request | None = None) -> dict[str, Any]:
        dynamic = bool(request and request._options.shapes == "dynamic")
        given = {"mode": self.mode, "options": self.options, "fullgraph": self.fullgraph, "dynamic": dynamic}
        return {key: value for key, value in given.items() if value}

    def prepare(self, request: Request) -> Prepared:
        import torch

        from torchparity.backends import dynamo_state

        request._enter(Stage.COMPILE)
        dynamo_state.reset()
        compiled = torch.compile(request.module, backend=self._function or self.base, **self._arguments(request))
        example = request._inputs

        def call(*args: Any, **kwargs: Any) -> Any:
            if request.dynamic_axes:
                tensors = replace(example, args=args, kwargs=kwargs).tensors()
                for name, dims in request.dynamic_axes.items():
                    for dim in dims:
                        dynamo_state.mark_dynamic(tensors[name], dim)
            return compiled(*args, **kwargs)

        return Prepared(
            call,
            settings=lambda: dynamo_state.strict(freezing=request._options.freezing),
            stats=dynamo_state.stats,
            fallback=dynamo_state.fallback,
        )

    def preflight(self, device: "torch.device") -> None:
        import torch

        try:
            torch.compile(lambda: None, backend=self.base, **self._arguments())
        except RuntimeError as error:
            raise UsageError(f"back end {self.base}: {describe(error, 200)}") from None

    def find_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        evidence = "no earlier stage fails in this way"
        for compiler, stage, proof in _PARTIAL_COMPILERS:
            outcome = rerun(compiler, Compiled(base=compiler, fullgraph=self.fullgraph))
            if outcome.same_fault:
                return stage, proof
            evidence = f"it is right with backend={compiler!r}" if outcome.is_right else evidence
        return FaultStage.BACKEND, evidence

    def scripts(self, request: Request, failed_at: Stage, compiler: str = "") -> list[Script]:
        switches = ["fallback_random", *(["freezing"] if request._options.freezing else [])]
        marks = [
            f"torch._dynamo.mark_dynamic(inputs[{name!r}], [d for d in {list(dims)} if inputs[{name!r}].shape[d] > 1])"
            for name, dims in request.dynamic_axes.items()
        ]
        call = f"torch.compile(model, backend={compiler or repr(self.base)}{keywords(self._arguments(request))})"
        settings = [f"config.{switch} = True" for switch in switches]
        return [Script(f"return {call}", ["from torch._inductor import config"], settings, marks)]


class Inductor(Compiled):
    def preflight(self, device: "torch.device") -> None:
        if device.type == "cpu":
            require_cpp_compiler(self.base)
        super().preflight(device)

    def find_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        stage, evidence = super().find_stage(failed_at, rerun)
        if stage != FaultStage.BACKEND:
            return stage, evidence
        # torch.compile takes a mode or options, not both.
        return FaultStage.INDUCTOR, evidence + ("" if self.mode else curing_switch(self, self.options, rerun))


def curing_switch(backend: BaseBackend, options: dict[str, Any], rerun: Rerunner) -> str:
    """A clause that names the optimization of inductor without which a fault goes away, if there is one."""
    for switch in INDUCTOR_SWITCHES:
        if rerun(f"with {switch}", backend.model_copy(update={"options": options | switch})).is_right:
            return f"; options={switch} makes the fault go away"
    return ""


def require_cpp_compiler(backend: str) -> None:
    program = os.environ.get("CXX") or ("clang++" if os.uname().sysname == "Darwin" else "g++")
    if not shutil.which(program):
        raise UsageError(
            f"{backend} needs a C++ compiler, and {program!r} was not found. "
            "Install one, name it in CXX, or choose other back ends with --backend"
        )
