"""A model that ships in a lower precision: as a half-precision file, or by ``--precision`` or ``--dtype``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from torchparity.backends.base import BaseBackend
from torchparity.backends.protocol import Prepared
from torchparity.calls import chunks, state
from torchparity.comparisons.reference.tolerance import coarsest
from torchparity.models import tree
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.loaded import AUTOCASTS, CASTS, LoadedModel

_LOSS_LIMIT = 0.05  # of an output's scale


def as_stated(loaded: LoadedModel, backend: BaseBackend, options: CaseOptions) -> LoadedModel:
    """By the user, or else by an existing file."""
    if backend.precision == "float32":  # It matters to what the model computes in float64, and overrides a file's own.
        precision = coarsest([loaded.precision, torch.float32])
        return replace(loaded, precision=precision, finest=torch.float32, states_loss=True)
    if backend.precision:
        return lowered(loaded, CASTS[backend.precision])
    stored = CASTS.get(backend.stored_precision(options) or "")
    if stored and stored != loaded.precision:
        return lowered(loaded, stored)
    is_coarser = backend.adds_in_half_precision and loaded.precision in CASTS.values()
    return lowered(loaded, loaded.precision) if is_coarser else loaded  # Eager's own error is then no measure of it.


def lowered(loaded: LoadedModel, stated: torch.dtype) -> LoadedModel:
    """For a back end that may compute every value in this half-precision type."""
    is_lower = torch.finfo(stated).eps > torch.finfo(loaded.precision).eps
    return replace(
        loaded,
        precision=stated if is_lower else loaded.precision,
        stated_precision=stated,
        finest=stated,
        loss_limit=_LOSS_LIMIT if is_lower and not loaded.samples else None,
        is_mixed=False,
        states_loss=True,
    )


def is_lowered_by_dtype(built: Built, backend: BaseBackend, options: CaseOptions) -> bool:
    is_half = any(weight.dtype in CASTS.values() for weight in state.weights(built.target.module))
    is_for_inference = backend.ships_a_copy and not (built.samples or options.training)
    return is_for_inference and options.dtype in CASTS | AUTOCASTS and not is_half


class Original:
    """The float32 model that ``--dtype`` is about to cast. Eager in half precision may overflow as the export does."""

    def __init__(self, module: torch.nn.Module, dtype: str, load: Callable[[], LoadedModel]) -> None:
        self._module, self._dtype, self._load = module, dtype, load
        weights = _floats(module) if dtype in CASTS else {}
        is_large = sum(each.numel() for each in weights.values()) > chunks.LARGE
        self._weights = {name: _put_aside(each.data) if is_large else each.data for name, each in weights.items()}

    @contextmanager
    def loaded(self) -> Iterator[LoadedModel]:
        with self._holding(self._weights) as self._cast_weights:
            yield lowered(self._load(), (CASTS | AUTOCASTS)[self._dtype])

    @contextmanager
    def _holding(self, weights: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
        """Gives the values that the module had before."""
        tensors = {name: each for name, each in _floats(self._module).items() if name in weights}
        before = {name: each.data for name, each in tensors.items()}
        try:
            for name, tensor in tensors.items():
                tensor.data = weights[name].to(tensor.device)
            yield before
        finally:
            for name, tensor in tensors.items():
                tensor.data = before[name]

    def serving(self, prepared: Prepared, example_output: Any) -> Prepared:
        """The export, as a function that takes and gives what the float32 model does."""
        cast, kinds = CASTS.get(self._dtype), tree.leaves(example_output, "")

        def narrowed(path: str, leaf: Any) -> Any:
            return leaf.to(cast) if cast and _is_float(leaf) else leaf

        def widened(path: str, leaf: Any) -> Any:
            return leaf.to(getattr(kinds.get(path), "dtype", torch.float32)) if _is_float(leaf) else leaf

        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = tree.rebuild((args, kwargs), "", narrowed)
            with self._holding(self._cast_weights):  # A decoder makes its first cache in the dtype of the model.
                return tree.rebuild(prepared.call(*args, **kwargs), "", widened)

        return replace(prepared, call=call)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _floats(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = (*module.named_parameters(), *module.named_buffers(remove_duplicate=False))
    return {name: each for name, each in named if not torch.nn.parameter.is_lazy(each) and each.is_floating_point()}


def _put_aside(weight: torch.Tensor) -> torch.Tensor:
    return chunks.in_file(weight.cpu()) if weight.layout == torch.strided else weight
