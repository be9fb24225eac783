"""Dynamo's settings and counters, which prove that a call really was compiled. They are private APIs of torch."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._inductor.config

from torchparity.results.record import Cause, CauseKind

_RECOMPILE_LIMIT = 64


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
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


def fallback() -> Cause | None:
    """Why the calls since ``reset`` do not count as compiled, or None when they do."""
    counts = stats()
    reasons = [*_counters()["unimplemented"], *_counters()["graph_break"]]
    cause = f": {reasons[0].strip().splitlines()[0]}" if reasons else ""
    if not counts["unique_graphs"]:
        return Cause(kind=CauseKind.NO_GRAPH, message=f"torch.compile captured no graph, so only eager ran{cause}")
    if counts["fallbacks_to_eager"]:
        message = f"torch.compile fell back to eager for {counts['fallbacks_to_eager']} whole function(s){cause}"
        return Cause(kind=CauseKind.EAGER_FALLBACK, message=message)
    return None
