"""``torch.compile``, with any compiler."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import PrivateAttr

from torchparity.backends.base import BaseBackend
from torchparity.backends.diagnosis import FaultStage, Optimization, Rerunner, Script, keywords
from torchparity.backends.protocol import Prepared, Request
from torchparity.backends.torch import optimizations
from torchparity.calls.quantity import Kind
from torchparity.common import private_api
from torchparity.common.errors import UsageError, describe
from torchparity.results.record import Compilation, Stage

if TYPE_CHECKING:
    import torch

# Compilers that stop after ever later stages, each with what its failure shows.
_PARTIAL_COMPILERS = (
    ("eager", FaultStage.DYNAMO, "it fails with backend='eager', which only captures the graph"),
    ("aot_eager", FaultStage.AOT_AUTOGRAD, "it fails with backend='aot_eager'"),
    (
        "aot_eager_decomp_partition",
        FaultStage.AOT_AUTOGRAD,
        "it fails once operators are decomposed and the graph is partitioned",
    ),
)
_PRIVATE_APIS = (
    "torch._dynamo.utils:counters", "torch._dynamo.utils:graph_break_reasons", "torch._dynamo:mark_dynamic",
    "torch._dynamo:lookup_backend", "torch._dynamo.config:fail_on_recompile_limit_hit",
    "torch._dynamo.pgo:_CODE_STATE", "torch._inductor.config:fallback_random", "torch._inductor.config:freezing",
    "torch._inductor.graph:GraphLowering.save_output_code", "torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER",
    "torch._dynamo:maybe_mark_dynamic",
)  # fmt: skip


class Compiled(BaseBackend):
    mode: str | None = None
    options: dict[str, Any] = {}
    fullgraph: bool = False
    torch_config: dict[str, Any] = {}  # by full name, such as torch._dynamo.config.specialize_float
    _function: Callable[..., Any] | None = PrivateAttr(None)  # a user's compiler, which has no registered name

    supports_training = is_compiler = compiles_when_called = True
    side_effects = (Kind.ARGUMENT, Kind.BUFFER, Kind.ALIAS)
    preload = ["torchparity.backends.torch.dynamo_state", "torch._inductor.compile_fx"]

    def _arguments(self, request: Request | None = None) -> dict[str, Any]:
        dynamic = bool(request and request._options.shapes == "dynamic")
        mode = (request and request._options.compile_mode) or self.mode
        options = self.options
        if mode and options and self.workaround:  # torch.compile takes a mode or options, not both.
            mode, options = None, private_api.get("torch._inductor:list_mode_options")(mode) | options
        given = {"mode": mode, "options": options, "fullgraph": self.fullgraph, "dynamic": dynamic}
        return {key: value for key, value in given.items() if value}

    def _has_own_draws(self, request: Request) -> bool:
        return request._draws and self.base not in ("eager", "aot_eager") and not self.options.get("fallback_random")

    def prepare(self, request: Request) -> Prepared:
        from torchparity.backends.torch import caveats, dynamo_state

        request._enter(Stage.COMPILE)
        session = dynamo_state.Session(request._shares_process, self.torch_config, freezing=request._options.freezing)
        example = request._inputs

        def compile_model(*, eager_draws: bool) -> Callable[..., Any]:
            compiler, arguments = self._function or self.base, self._arguments(request)
            compiled = session.compile(request.module, compiler, arguments, eager_draws=eager_draws)

            def call(*args: Any, **kwargs: Any) -> Any:
                if request.dynamic_axes:
                    tensors = replace(example, args=args, kwargs=kwargs).tensors()
                    for name, dims in request.dynamic_axes.items():
                        for dim in dims:
                            dynamo_state.mark_dynamic(tensors[name], dim, at_once=not request._has_varying_integers)
                return compiled(*args, **kwargs)

            return call

        def compilation() -> Compilation:
            aten_calls = sorted(session.aten_calls) if self.fuses else None
            return Compilation(seconds=0, stats=session.stats(), aten_calls=aten_calls)

        has_own_draws = self._has_own_draws(request)
        return Prepared(
            compile_model(eager_draws=has_own_draws),
            default_call=compile_model(eager_draws=False) if has_own_draws else None,
            settings=session.settings,
            compilation=compilation,
            fallback=session.fallback,
            notes=caveats.notes(request, self.base),
            frozen_lines=(),
        )

    def preflight(self, device: "torch.device") -> None:
        import torch

        for name in _PRIVATE_APIS:
            private_api.get(name)
        for name in self.torch_config:
            if not name.startswith("torch.") or ".config." not in name:
                raise UsageError(f"torch_config takes full names, such as torch._dynamo.config.{name}")
            private_api.get(name.replace(".config.", ".config:"))
        try:
            torch.compile(lambda: None, backend=self.base, **self._arguments())
        except RuntimeError as error:
            raise UsageError(f"back end {self.base}: {describe(error, 200)}") from None

    def find_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        evidence = ""
        for compiler, stage, proof in _PARTIAL_COMPILERS:
            outcome = rerun(compiler, self._stopping_at(compiler))
            if outcome.same_fault:
                return stage, f"{evidence}, and {proof}" if evidence else proof
            evidence = f"backend={compiler!r} {outcome.verdict}"
        return FaultStage.BACKEND, evidence

    def _stopping_at(self, compiler: str) -> "Compiled":
        return Compiled(base=compiler, fullgraph=self.fullgraph, torch_config=self.torch_config)

    def find_optimization(self, stage: FaultStage, operators: Sequence[str], rerun: Rerunner) -> Optimization | None:
        found = optimizations.before_inductor(rerun)
        if found or stage != FaultStage.AOT_AUTOGRAD or rerun("aot_eager", self._stopping_at("aot_eager")).same_fault:
            return found
        return optimizations.decomposition(self._stopping_at("aot_eager_decomp_partition"), rerun)

    def scripts(self, request: Request, failed_at: Stage, compiler: str = "") -> list[Script]:
        switches = {"fallback_random": request._draws, "freezing": request._options.freezing}
        marks = [
            f"torch._dynamo.mark_dynamic(inputs[{name!r}], [d for d in {list(dims)} if inputs[{name!r}].shape[d] > 1])"
            for name, dims in request.dynamic_axes.items()
        ]
        call = f"torch.compile(model, backend={compiler or repr(self.base)}{keywords(self._arguments(request))})"
        settings = [f"config.{switch} = True" for switch, is_on in switches.items() if is_on]
        settings += [f"{name} = {value!r}" for name, value in self.torch_config.items()]
        homes = dict.fromkeys(f"import {name.partition('.config.')[0]}.config" for name in self.torch_config)
        return [Script(f"return {call}", ["from torch._inductor import config", *homes], settings, marks)]


def require_compiler(backend: str, device_type: str) -> None:
    """Inductor compiles C++ for the CPU. For a GPU it uses Triton, which compiles its launchers from C."""
    if device_type == "cpu":
        language, variable, usual = "C++", "CXX", ["clang++" if os.uname().sysname == "Darwin" else "g++"]
    elif device_type == "xpu":
        language, variable, usual = "C++", "CXX", ["icpx", "g++", "clang++"]
    else:
        language, variable, usual = "C", "CC", ["gcc", "clang"]
    programs = [os.environ[variable]] if os.environ.get(variable) else usual
    if not any(map(shutil.which, programs)):
        raise UsageError(
            f"{backend} needs a {language} compiler on {device_type}, and {programs[0]!r} was not found. "
            f"Install one, name it in {variable}, or choose other back ends with --backend"
        )
