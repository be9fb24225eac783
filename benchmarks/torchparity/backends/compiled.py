"""``torch.compile``, with inductor or any other back end, and proof that it really compiled."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from torchparity.backends.base import Prepared, Request
from torchparity.backends.spec import INDUCTOR, BackendSpec
from torchparity.errors import UsageError
from torchparity.models.inputs import Inputs
from torchparity.results.record import Stage

_RECOMPILE_LIMIT = 64


@dataclass(frozen=True)
class Compiled:
    spec: BackendSpec
    compiler: str | Callable[..., Any]
    freezing: bool = False
    all_dynamic: bool = False
    supports_training: ClassVar[bool] = True

    def prepare(self, request: Request) -> Prepared:
        request._enter(Stage.COMPILE)
        reset()
        compiled = torch.compile(
            request.module,
            backend=self.compiler,
            mode=self.spec.mode,
            options=self.spec.options or None,
            fullgraph=self.spec.fullgraph,
            dynamic=True if self.all_dynamic else None,
        )
        names = Inputs.of(request.module, request.args, request.kwargs).arg_names

        def call(*args: Any, **kwargs: Any) -> Any:
            if request.dynamic_axes:
                tensors = Inputs(args, kwargs, names).tensors()
                for name, dims in request.dynamic_axes.items():
                    for dim in dims:
                        _mark_dynamic(tensors[name], dim)
            return compiled(*args, **kwargs)

        return Prepared(
            call,
            settings=lambda: strict(freezing=self.freezing),
            compiles_when_called=True,
            keeps_effects=True,
            smallest_size=2,  # Sizes 0 and 1 always get a graph of their own.
            stats=stats,
            fallback=fallback,
        )


def warm_up() -> None:
    import torch._inductor.compile_fx  # noqa: F401


def check_toolchain(compiler: str, device: torch.device) -> None:
    """Inductor builds its CPU kernels with the system's C++ compiler."""
    program = os.environ.get("CXX") or ("clang++" if os.uname().sysname == "Darwin" else "g++")
    if compiler == INDUCTOR and device.type == "cpu" and not shutil.which(program):
        raise UsageError(
            f"inductor needs a C++ compiler on the CPU, and {program!r} was not found. "
            "Install one, name it in CXX, or choose other back ends with --backend"
        )


def _mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    if tensor.shape[dim] > 1:
        torch._dynamo.mark_dynamic(tensor, dim)


def _counters() -> Any:
    from torch._dynamo.utils import counters

    return counters


def _graph_breaks() -> Counter[str]:
    """By reason. Dynamo's counter leaves out a branch on a tensor's value, so those come from its list of reasons."""
    from torch._dynamo.utils import graph_break_reasons

    branches = [entry.reason for entry in graph_break_reasons if entry.reason.startswith("generic_jump")]
    return Counter(_counters()["graph_break"]) + Counter(branches)


def reset() -> None:
    """Forget compiled code and counts, so that one case cannot live off another's."""
    torch.compiler.reset()
    _counters().clear()


@contextmanager
def strict(*, freezing: bool = False) -> Iterator[None]:
    """Settings for compiled calls: eager's random numbers, and an error where dynamo would give up quietly."""
    import torch._inductor.config

    limit = max(_RECOMPILE_LIMIT, torch._dynamo.config.recompile_limit)
    with (
        torch._dynamo.config.patch(suppress_errors=False, fail_on_recompile_limit_hit=True, recompile_limit=limit),
        torch._inductor.config.patch(fallback_random=True, freezing=freezing or torch._inductor.config.freezing),
    ):
        yield


def stats() -> dict[str, int]:
    """Dynamo's counts since ``reset``, under the names that PyTorch's runner gives them."""
    counters, breaks = _counters(), _graph_breaks()
    return {
        "calls_captured": counters["stats"]["calls_captured"],
        "unique_graphs": counters["stats"]["unique_graphs"],
        "fallbacks_to_eager": counters["frames"]["total"] - counters["frames"]["ok"],
        "graph_breaks": breaks.total(),
        "unique_graph_breaks": len(breaks),
        "autograd_captures": counters["compiled_autograd"]["captures"],
        "autograd_compiles": counters["compiled_autograd"]["compiles"],
        "cudagraph_skips": counters["inductor"]["cudagraph_skips"],
        "cache_hits": counters["inductor"]["fxgraph_cache_hit"],
    }


def fallback() -> str | None:
    """Why the calls since ``reset`` do not count as compiled, or None when they do."""
    counts = stats()
    reasons = [*_counters()["unimplemented"], *_counters()["graph_break"]]
    cause = f": {reasons[0].strip().splitlines()[0]}" if reasons else ""
    if not counts["unique_graphs"]:
        return f"torch.compile captured no graph, so only eager ran{cause}"
    if counts["fallbacks_to_eager"]:
        return f"torch.compile fell back to eager for {counts['fallbacks_to_eager']} whole function(s){cause}"
    return None
