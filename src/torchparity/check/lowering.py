"""Loading a model that ships in a lower precision: as a half-precision file, by ``--dtype`` or by ``--precision``."""

from dataclasses import replace

import torch

from torchparity.backends.base import BaseBackend
from torchparity.calls import chunks, state
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.loaded import CASTS, LoadedModel, prepare

_LOSS_LIMIT = 0.05  # of an output's scale


def prepare_for(backend: BaseBackend, built: Built, options: CaseOptions) -> LoadedModel:
    module = built.target.module
    is_lowered = options.dtype != "float32" and backend.ships_a_copy and not (built.samples or options.training)
    is_lowered = is_lowered and not any(weight.dtype in CASTS.values() for weight in state.weights(module))
    uncast = _before_the_cast(module) if is_lowered and options.dtype in CASTS else {}
    loaded = prepare(built, options)
    if is_lowered:
        loaded = replace(loaded, loss_limit=_LOSS_LIMIT, uncast=uncast)
    if backend.precision:
        return lowered(loaded, backend.precision)
    stored = backend.stored_precision(options)
    return lowered(loaded, stored) if stored and loaded.precision != CASTS[stored] else loaded


def lowered(loaded: LoadedModel, precision: str) -> LoadedModel:
    """For a back end that may compute every value in this type."""
    stated = CASTS.get(precision)
    if stated is None:
        return replace(loaded, states_loss=True)
    is_lower = torch.finfo(stated).eps > torch.finfo(loaded.precision).eps
    return replace(
        loaded,
        precision=stated if is_lower else loaded.precision,
        stated_precision=stated,
        loss_limit=_LOSS_LIMIT if is_lower and not loaded.samples else loaded.loss_limit,
        is_mixed=False,
        states_loss=True,
    )


def _before_the_cast(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The float32 weights, for the reference. Large ones wait in files."""
    named = (*module.named_parameters(), *module.named_buffers())
    floats = {name: each.detach() for name, each in named if _is_plain_float32(each)}
    is_large = sum(each.numel() for each in floats.values()) > chunks.LARGE
    return {name: chunks.in_file(each.cpu()) if is_large else each for name, each in floats.items()}


def _is_plain_float32(weight: torch.Tensor) -> bool:
    is_plain = not torch.nn.parameter.is_lazy(weight) and weight.layout == torch.strided
    return is_plain and weight.dtype == torch.float32 and weight.is_contiguous()
