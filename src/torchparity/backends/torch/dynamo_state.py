"""Dynamo's settings and counters, which prove that a call really was compiled. They are private APIs of torch."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
import torch._inductor.config

from torchparity.common import private_api
from torchparity.hardware import devices
from torchparity.results.record import Cause, CauseKind

_RECOMPILE_LIMIT = 64
_GROUPS = ("stats", "frames", "graph_break", "unimplemented", "compiled_autograd", "inductor")
# A call in the Python code that inductor writes around its kernels, and not in a comment there
_ATEN_CALL = re.compile(r"^[^#\n]*?(?:\baten|extern_kernels|torch\.ops\.(?!inductor)\w+)\.(\w+)[\w.]*\(", re.MULTILINE)


def warm_up_inductor() -> None:
    """The first compilation in a process probes the processor and builds tables, which takes seconds."""
    if devices.has_accelerators():
        return
    # If this fails, so will each case, which then says why.
    with suppress(Exception), Session().settings(), torch._inductor.config.patch(compile_threads=1):
        torch.compile(lambda x: x.sin() + 1)(torch.ones(32))
        private_api.get("torch._inductor.fx_passes.joint_graph:lazy_init")(torch.device("cpu"))
    torch.compiler.reset()


def mark_dynamic(tensor: torch.Tensor, dim: int, *, at_once: bool = True) -> None:
    """A size that is tied to a Python integer becomes dynamic only once the compiler has seen that integer change."""
    if tensor.shape[dim] > 1:
        (torch._dynamo.mark_dynamic if at_once else torch._dynamo.maybe_mark_dynamic)(tensor, dim)


def _counts() -> dict[str, Counter[str]]:
    """Dynamo's counter leaves out a branch on a tensor's value, so those come from its list of reasons."""
    counters, reasons = (private_api.get(f"torch._dynamo.utils:{name}") for name in ("counters", "graph_break_reasons"))
    counts = {group: Counter(counters[group]) for group in _GROUPS}
    counts["graph_break"] += Counter(entry.reason for entry in reasons if entry.reason.startswith("generic_jump"))
    return counts


class Session:
    """One case's use of dynamo, which must not live off code that was compiled before.

    In a process of our own, all earlier code is dropped. In the caller's it is kept, and ours is kept apart from it.
    """

    def __init__(
        self, shares_process: bool = False, torch_config: Mapping[str, Any] | None = None, *, freezing: bool = False
    ) -> None:
        self._shares_process, self._torch_config, self._freezing = shares_process, torch_config or {}, freezing
        if not shares_process:
            torch.compiler.reset()
        self._start = _counts()
        self.aten_calls: set[str] = set()
        self._seen_sizes = None  # what dynamo has learnt about which sizes change

    def compile(
        self, module: Any, compiler: Any, arguments: dict[str, Any], *, eager_draws: bool = False
    ) -> Callable[..., Any]:
        """With ``eager_draws``, inductor calls torch's random operators in place of its own kernels."""
        if self._shares_process or eager_draws:
            # Dynamo would reuse the code of an equal compiler with equal options, or count it against the limit.
            arguments = arguments | {"isolate_recompiles": True}
            if compiler == "inductor":
                options = torch._inductor.list_mode_options(arguments.pop("mode", "default"))
                options = options | arguments.get("options", {})
                is_on = eager_draws or options.get("fallback_random", torch._inductor.config.fallback_random)
                arguments["options"] = options | {"fallback_random": is_on}
            else:
                compiler = functools.partial(torch._dynamo.lookup_backend(compiler))
        compiled: Callable[..., Any] = torch.compile(module, backend=compiler, **arguments)
        if not eager_draws:
            return compiled

        def call(*args: Any, **kwargs: Any) -> Any:
            with torch._inductor.config.patch(fallback_random=True):  # Another compiler may build on inductor.
                return compiled(*args, **kwargs)

        return call

    @contextmanager
    def settings(self) -> Iterator[None]:
        """For compiled calls: an error where dynamo would give up quietly."""
        limits: dict[str, Any] = {"recompile_limit": max(_RECOMPILE_LIMIT, torch._dynamo.config.recompile_limit)}
        freezing = self._freezing or torch._inductor.config.freezing
        with ExitStack() as stack:
            if self._shares_process:
                limits["accumulated_recompile_limit"] = 2**20
                learnt = private_api.get("torch._dynamo.pgo:")
                stack.enter_context(mock.patch.object(learnt, "_CODE_STATE", self._seen_sizes))
                stack.callback(lambda: setattr(self, "_seen_sizes", learnt._CODE_STATE))
            stack.enter_context(
                torch._dynamo.config.patch(suppress_errors=False, fail_on_recompile_limit_hit=True, **limits)
            )
            stack.enter_context(torch._inductor.config.patch(freezing=freezing))
            for name, value in self._torch_config.items():
                home, _, key = name.partition(".config.")
                stack.enter_context(private_api.get(f"{home}.config:patch")({key: value}))
            lowering = private_api.get("torch._inductor.graph:GraphLowering")
            stack.enter_context(mock.patch.object(lowering, "save_output_code", self._read_code))
            yield

    def _read_code(self, code: str) -> None:
        self.aten_calls.update(_ATEN_CALL.findall(code))

    def _new_counts(self) -> dict[str, Counter[str]]:
        return {group: counts - self._start[group] for group, counts in _counts().items()}

    def stats(self) -> dict[str, int]:
        """Under the names that PyTorch's runner gives them."""
        counters = self._new_counts()
        breaks = counters["graph_break"]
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

    def fallback(self) -> Cause | None:
        """Why the calls so far do not count as compiled, or None when they do."""
        counts, counters = self.stats(), self._new_counts()
        reasons = [*counters["unimplemented"], *counters["graph_break"]]
        # A function that is resumed inside a loop fails on its iterator, which is an effect of an earlier reason.
        reasons.sort(key=lambda reason: "implements '__next__'" in reason)
        cause = f": {reasons[0].strip().splitlines()[0]}" if reasons else ""
        if not counts["unique_graphs"]:
            return Cause(kind=CauseKind.NO_GRAPH, message=f"torch.compile captured no graph, so only eager ran{cause}")
        if counts["fallbacks_to_eager"]:
            message = f"torch.compile fell back to eager for {counts['fallbacks_to_eager']} whole function(s){cause}"
            return Cause(kind=CauseKind.EAGER_FALLBACK, message=message)
        return None
