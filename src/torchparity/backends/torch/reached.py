"""What each line of a model reaches in inductor: its patterns, its lowerings and its kinds of loop."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from torchparity.common import private_api

_PATTERNS = ("LoweringPatternEntry", "GraphPatternEntry", "ReplacementPatternEntry")
_LOOPS = {"CppKernel": "scalar", "CppVecKernel": "vectorised", "CppTile2DKernel": "tiled"}
_LINE_OF_CODE = re.compile(r"^    (\S.*)$", re.MULTILINE)


class Reached:
    """Each entry has a sort and a name, as in ``lowering: amin of uint8``. It watches, and changes nothing."""

    def __init__(self) -> None:
        self.by_line: dict[str, set[str]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        watched: list[tuple[str, str, Callable[..., Any]]] = [
            *((f"pattern_matcher:{name}", "apply", self._pattern) for name in _PATTERNS),
            ("graph:GraphLowering", "run_node", self._lowering),
            ("codegen.cpp:CppKernelProxy", "codegen_nodes", self._loop),
        ]
        with ExitStack() as stack:
            for home, name, watcher in watched:
                owner = private_api.get(f"torch._inductor.{home}")
                stack.enter_context(mock.patch.object(owner, name, _through(watcher, getattr(owner, name))))
            yield

    def _add(self, nodes: Iterable[torch.fx.Node], entry: str) -> None:
        for node in nodes:
            lines = _LINE_OF_CODE.findall(node.meta.get("stack_trace") or "")
            self.by_line.setdefault("\n".join(lines), set()).add(entry)

    def _pattern(self, entry: Any, apply: Callable[..., Any], match: Any, graph: Any, node: Any) -> Any:
        users = list(node.users)
        result = apply(entry, match, graph, node)
        if list(node.users) != users:  # A handler may look at its match and leave it as it is.
            name = getattr(entry, "pattern_name", None) or getattr(getattr(entry, "handler", None), "__name__", "other")
            self._add([node], f"pattern: {name.strip('_')}")
        return result

    def _lowering(self, lowering: Any, run_node: Callable[..., Any], node: Any) -> Any:
        if hasattr(node.target, "overloadpacket"):
            values = (each.meta.get("val") for each in (*node.all_input_nodes, node))
            dtypes = [value.dtype for value in values if isinstance(value, torch.Tensor)]
            self._add([node], f"lowering: {node.target.overloadpacket.__name__}{_of(dtypes)}")
        return run_node(lowering, node)

    def _loop(self, proxy: Any, codegen_nodes: Callable[..., Any], nodes: list[Any]) -> Any:
        result = codegen_nodes(proxy, nodes)
        main, *_, tail = (_LOOPS.get(type(kernel).__name__, "other") for kernel in proxy.kernels * 2)
        tiled = [loop for loop in proxy.loop_nest.loops or () if loop.steps != 1]
        kind = main + (f" with a {tail} tail" if any(loop.size != loop.tiled_size for loop in tiled) else "")
        for buffer in (each.node for each in nodes):
            work = buffer.get_reduction_type() or "pointwise"
            if buffer.get_reduction_type() and tiled:
                work += " along the vector" if any(loop.is_reduction for loop in tiled) else " across vectors"
            self._add(buffer.get_origins(), f"loop: {work}{_of([buffer.get_dtype()])}, {kind}")
        return result


def _through(watcher: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda owner, *arguments: watcher(owner, method, *arguments)


def _of(dtypes: list[torch.dtype]) -> str:
    return f" of {dtypes[0]}".replace("torch.", "") if dtypes else ""
