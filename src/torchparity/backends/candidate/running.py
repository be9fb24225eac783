"""A candidate as a prepared back end."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from torchparity.backends.candidate import building
from torchparity.backends.candidate.building import Implementation
from torchparity.backends.candidate.partners import Partners
from torchparity.backends.candidate.surroundings import Surroundings
from torchparity.backends.protocol import Prepared, Request
from torchparity.calls import state
from torchparity.models import conditioning
from torchparity.results import provenance
from torchparity.results.record import Stage

_MOST_NAMED = 4


@dataclass(kw_only=True)
class PreparedCandidate(Prepared):
    made: Implementation


def prepare(value: Callable[[], Any], request: Request) -> PreparedCandidate:
    """``value`` imports the candidate, which may already run its code."""
    reference, surroundings = request._reference, Surroundings(request.device)
    assert reference
    with surroundings.applied(), provenance.users_code():
        made = building.build(value(), reference)
    partners = None
    # Where the model keeps nothing between calls, whatever the candidate keeps must stay, to show what it does.
    has_state = reference.state or (request.training and reference.changed)

    @contextmanager
    def settings() -> Iterator[None]:
        with surroundings.applied(), _in_mode(made.layers, request.training), ExitStack() as stack:
            if has_state:
                stack.enter_context(state.restored(made.layers))
            if partners:
                stack.enter_context(partners.joined())
            yield

    def train(*args: Any, **kwargs: Any) -> Any:
        assert partners
        partners.before_call()
        output = made.function(*args, **kwargs)
        partners.after_call(output)
        return output

    generation = reference.loaded.generation
    prepared = PreparedCandidate(
        call=generation.decoder_of(made.function) if generation else made.function,
        made=made,
        settings=settings,
        guards=surroundings.guards,
        frozen_lines=(),
        notes=_about_new_weights(request.module),
        later_notes=lambda: list(surroundings.notes),
        why_not_timed=surroundings.why_not_timed,
        variants=surroundings.tuning.later_turns,
        choose_variant=surroundings.tuning.choose,
        unchecked=surroundings.tuning.unchecked,
        # In inference a buffer shows in the outputs of later calls, and a rewrite may lay it out as it likes.
        unpaired=[name for name, _ in request.module.named_buffers()],
    )
    if request.training:
        request._enter(Stage.RUN)
        with settings():
            found = Partners(made, reference)
        partners = found
        prepared.call, prepared.unpaired, prepared.extra_parameters = train, found.unpaired, found.extra
        prepared.unfrozen = found.unfrozen
    return prepared


def _about_new_weights(model: nn.Module) -> list[str]:
    """Such as a norm that was never trained, or the second matrix of a new LoRA."""
    names = [name for name, tensor in conditioning.constants(model).items() if tensor.flatten()[0].item() in (0, 1)]
    if not names:
        return []
    listed = ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
    return [f"the model has only zeros or only ones in {listed}, so a candidate that ignores these may pass"]


@contextmanager
def _in_mode(layers: nn.Module, training: bool) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in layers.modules() if getattr(layer, "training", training) != training]
    try:
        for layer, _ in modes:
            layer.training = training
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode
