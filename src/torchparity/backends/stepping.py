"""A back end's decoder for ``--generate``, from what it makes of each of the model's graphs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchparity.backends.protocol import Prepared, Request
from torchparity.results.record import Stage

if TYPE_CHECKING:
    from torchparity.models.decoding import Generation


def prepare(prepare_graph: Callable[[Request], Any], request: Request, generation: "Generation") -> Prepared:
    """Generation never has gradients. With them, attention with a learned bias, as in T5, takes another path."""
    import torch

    parts = {}
    for graph in generation.graphs():
        (folder := request.folder / graph.name.replace(" ", "_")).mkdir(exist_ok=True)
        own = {"module": graph.module, "kwargs": graph.example, "dynamic_axes": graph.dynamic_axes, "folder": folder}
        request._enter(Stage.EXPORT)
        with torch.no_grad():
            call = prepare_graph(replace(request, **own, _example_output=graph.output))  # type: ignore[arg-type]
        parts[graph.name] = call if isinstance(call, Prepared) else Prepared(call)
    return _joined(parts, generation)


def _joined(parts: Mapping[str, Prepared], generation: "Generation") -> Prepared:
    def in_other_form() -> Prepared:
        others = {name: part.other_form.prepare() if part.other_form else part for name, part in parts.items()}
        return _joined(others, generation)

    form = next((part.other_form for part in parts.values() if part.other_form), None)

    def release_memory() -> None:
        for part in parts.values():
            part.release_memory()

    return replace(
        next(iter(parts.values())),  # A compiler's settings and counters are of the whole process.
        call=generation.decoder({name: part.call for name, part in parts.items()}),
        release_memory=release_memory,
        notes=[note for part in parts.values() for note in part.notes],
        frozen_lines=None if any(part.frozen_lines != () for part in parts.values()) else (),
        size_limits={},
        default_call=None,
        other_form=form and replace(form, prepare=in_other_form),
    )
