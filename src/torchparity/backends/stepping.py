"""A back end's decoder for ``--generate``, from what it makes of each of the model's graphs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torchparity.backends.base import BaseBackend
from torchparity.backends.protocol import Prepared, Request
from torchparity.models.decoding import Generation
from torchparity.results.record import Stage


def prepare(backend: BaseBackend, request: Request, generation: Generation) -> Callable[..., Any]:
    if backend.is_existing_file:
        return backend.prepare(replace(request, _generation=generation))
    parts = {}
    for graph in generation.graphs():
        (folder := request.folder / graph.name.replace(" ", "_")).mkdir(exist_ok=True)
        own = {"module": graph.module, "kwargs": graph.example, "dynamic_axes": graph.dynamic_axes, "folder": folder}
        request._enter(Stage.EXPORT)
        call = backend.prepare(replace(request, **own, _example_output=graph.output))  # type: ignore[arg-type]
        parts[graph.name] = call if isinstance(call, Prepared) else Prepared(call)

    @contextmanager
    def settings() -> Iterator[None]:
        with ExitStack() as stack:
            for part in parts.values():
                stack.enter_context(part.settings())
            yield

    def release_memory() -> None:
        for part in parts.values():
            part.release_memory()

    first = next(iter(parts.values()))  # A compiler's counters are of the whole process.
    return Prepared(
        generation.decoder({name: part.call for name, part in parts.items()}),
        settings=settings,
        stats=first.stats,
        fallback=first.fallback,
        release_memory=release_memory,
        files=[file for part in parts.values() for file in part.files],
        notes=[note for part in parts.values() for note in part.notes],
    )
