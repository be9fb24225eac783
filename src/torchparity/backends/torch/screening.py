"""Inductor made quicker for a search through many small programs. What it finds must be confirmed without these."""

import functools
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from torchparity.backends.protocol import Prepared, Request
from torchparity.backends.torch.compiled import Compiled
from torchparity.backends.torch.reached import Reached
from torchparity.common import private_api

# The flags for floating point stay. The usual linker takes longer than compiling a small kernel.
_FLAGS = ["-Og", "-g0", "-w", *(["-fuse-ld=gold"] if shutil.which("ld.gold") else [])]


class _Kernels:
    """Builds the C++ kernels of a graph as one file. Inductor builds one for each, and most of that is overhead."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Sequence[str], str]] = []
        self._build: Any = None

    def add(self, types: Sequence[str], source: str) -> Callable[..., None]:
        """A function that runs this kernel. The first call of any builds all that were added until then."""
        if not all(each.endswith(("*", "int64_t")) for each in types):
            alone: Callable[..., None] = _cache().load_pybinding(types, source)
            return alone
        if self._build is None or self._build.cache_info().misses:
            self._waiting = []
            self._build = functools.cache(functools.partial(_built, self._waiting))
        build, number = self._build, len(self._waiting)
        self._waiting.append((types, source))

        def call(*arguments: Any) -> None:
            words = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
            build()(number, torch.tensor(words, dtype=torch.int64, device="cpu"))

        return call


def _cache() -> Any:
    return private_api.get("torch._inductor.codecache:CppPythonBindingsCodeCache")


def _built(kernels: Sequence[tuple[Sequence[str], str]]) -> Any:
    """A function of a kernel's number, and of its arguments in a tensor."""
    includes, bodies, cases = [], [], []
    for number, (types, source) in enumerate(kernels):
        lines = source.replace('extern "C"', "").splitlines()
        includes += [line for line in lines if line.startswith("#include")]
        bodies += [f"namespace kernel_{number} {{", *(line for line in lines if line not in includes), "}"]
        arguments = ", ".join(f"({kind}) words[{place}]" for place, kind in enumerate(types))
        cases.append(f"if (number == {number}) kernel_{number}::kernel({arguments});")
    entry = ['extern "C" void kernel(int64_t number, const int64_t* words) {', *cases, "}"]
    text = "\n".join([*dict.fromkeys(includes), *bodies, *entry])
    try:
        return _cache().load_pybinding(["int64_t", "const int64_t*"], text, extra_flags=tuple(_FLAGS))
    except private_api.get("torch._inductor.exc:CppCompileError") as error:
        first = re.search("error: .*", error.output)  # Its own message opens with the whole command.
        raise RuntimeError(f"C++ {first[0] if first else error.output}") from None


def _not_built(*arguments: Any) -> None:
    raise RuntimeError("the code was generated without an error, and is not built")


class Screening(Compiled):
    """It generates the code that inductor does, and says what each line of the model has reached on the way."""

    fuses = True

    def _builder(self) -> Callable[..., Callable[..., None]]:
        return _Kernels().add

    def prepare(self, request: Request) -> Prepared:
        prepared, build, reached = super().prepare(request), self._builder(), Reached()

        @contextmanager
        def settings() -> Iterator[None]:
            with ExitStack() as stack:
                stack.enter_context(prepared.settings())
                # No program comes twice, and a graph from a cache would reach nothing.
                stack.enter_context(torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1))
                stack.enter_context(private_api.get("torch._functorch.config:").patch(enable_autograd_cache=False))
                builder = private_api.get("torch._inductor.async_compile:AsyncCompile")
                stack.enter_context(mock.patch.object(builder, "cpp_pybinding", staticmethod(build)))
                stack.enter_context(reached.watching())
                yield

        return replace(prepared, settings=settings, reached=reached.by_line)


class Unbuilt(Screening):
    """It generates the code, and raises an error of its own at the first kernel."""

    def _builder(self) -> Callable[..., Callable[..., None]]:
        return lambda types, source: _not_built


class GraphPasses(Screening):
    """It stops after inductor's rewrites of the graph, and runs that graph with eager's kernels."""

    def model_post_init(self, context: Any) -> None:
        self._function = _compile_without_code


def _compile_without_code(graph: torch.fx.GraphModule, inputs: list[Any], **arguments: Any) -> Any:
    compile_fx = private_api.get("torch._inductor.compile_fx:compile_fx")
    return compile_fx(graph, inputs, inner_compile=_rewritten, config_patches=arguments.get("options"))


def _rewritten(graph: torch.fx.GraphModule, inputs: list[Any], *, is_inference: bool = False, **_: Any) -> Any:
    home = private_api.get("torch._inductor.compile_fx:")
    home.view_to_reshape(graph)
    with torch.no_grad():
        fake_mode = home.fake_tensor_prop(graph, inputs)
    with home.V.set_fake_mode(fake_mode):
        home._recursive_post_grad_passes(graph, is_inference=is_inference)
    graph.recompile()
    return private_api.get("torch._functorch.aot_autograd:make_boxed_func")(graph.forward)
