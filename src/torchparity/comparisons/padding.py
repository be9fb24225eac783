"""Given a padding mask and no gradients, eager's ``nn.TransformerEncoder`` skips the padded positions and returns zeros
there. No export or compilation does. That is harmless as long as the difference stays at those positions.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls.flow import Monitor
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind, Quantity
from torchparity.calls.trial import Trial
from torchparity.comparisons.base import Comparison
from torchparity.comparisons.conclusion import Conclusion
from torchparity.comparisons.reference.reference import Reference
from torchparity.comparisons.reference.tolerance import margin
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel

_CAUSE = "eager's TransformerEncoder returns zeros at padded positions, which no export or compilation does"
NOTE = f"the outputs differ at padded positions only: {_CAUSE}"
LEADING_NOTE = "the outputs differ only at the padding before a sequence, where attention has no token to attend to"
_ADVICE = "Mask the padded positions before you use them, or build the encoder with enable_nested_tensor=False."
_PLAIN_SHARE = 1e-3  # of an output's largest value: a difference that no rounding explains


def _skipping_encoders(loaded: LoadedModel) -> list[torch.nn.Module]:
    layers = () if loaded.training else loaded.module.modules()
    encoders = [layer for layer in layers if isinstance(layer, torch.nn.TransformerEncoder)]
    return [encoder for encoder in encoders if getattr(encoder, "use_nested_tensor", False)]


def _without_skipping(reference: Reference, trial: Trial) -> tuple[Observation, list[torch.Tensor]]:
    """Eager's answer when it computes every position, as it does under any monitor, and the encoders' masks."""
    masks = []

    def keep_mask(encoder: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mask = Inputs.of(encoder, args, kwargs).by_name().get("src_key_padding_mask")
        if isinstance(mask, torch.Tensor) and mask.dim() == 2:
            masks.append(mask.cpu() != 0)

    with ExitStack() as hooks:
        for encoder in _skipping_encoders(reference.loaded):
            hooks.enter_context(encoder.register_forward_pre_hook(keep_mask, with_kwargs=True))
        return reference.observe(reference.loaded.module, trial.calls, Monitor()), masks


def _placements(mask: torch.Tensor, shape: torch.Size) -> Iterator[torch.Tensor]:
    """Each way in which the mask's positions may lie in an output, which may have dropped a leading class token."""
    for part in (mask, mask[:, 1:]):
        for dim, size in enumerate(shape):
            if size == part.numel():
                yield part.reshape([-1 if each == dim else 1 for each in range(len(shape))])
        for batch, length in itertools.permutations(range(len(shape)), 2):
            if (shape[batch], shape[length]) == part.shape:
                sizes = [size if dim in (batch, length) else 1 for dim, size in enumerate(shape)]
                yield (part if batch < length else part.T).reshape(sizes)


def _differing(skipped: Any, computed: Any, share: float) -> torch.Tensor | None:
    """Where two answers are further apart than this share of the largest value."""
    if not (isinstance(skipped, torch.Tensor) and isinstance(computed, torch.Tensor)):
        return None
    if skipped.shape != computed.shape or not skipped.numel():
        return None
    if not skipped.is_floating_point():
        return skipped != computed
    allowed = share * float(skipped.nan_to_num(0, 0, 0).abs().max())
    return ~torch.isclose(skipped, computed, 0, allowed, equal_nan=True)


def without_padding(reference: Reference, trial: Trial, got: Observation) -> Observation | None:
    """The back end's answer with eager's values at the padded positions that eager has skipped, if there are any."""
    if not _skipping_encoders(reference.loaded):
        return None
    computed, masks = _without_skipping(reference, trial)
    rounding = torch.finfo(reference.loaded.precision).eps
    mended: dict[Quantity, torch.Tensor] = {}
    for name, eager in trial.eager.values.items():
        differing, theirs = _differing(eager, computed.values.get(name), rounding), got.values.get(name)
        if differing is None or not isinstance(theirs, torch.Tensor):
            continue
        padded = torch.zeros_like(differing)
        for mask in masks:
            for placed in _placements(mask, eager.shape):
                padded |= placed
        if (theirs.shape, theirs.dtype) == (eager.shape, eager.dtype) and (padded & differing).any():
            mended[name] = torch.where(padded & differing, eager, theirs)
    return replace(got, values=got.values | mended) if mended else None


def without_leading_padding(trial: Trial, got: Observation) -> Observation | None:
    """The back end's answer with eager's values at the padding before each sequence, if there is any.

    Under a causal mask such a position sees no token at all, and each implementation of attention has its own answer.
    """
    mask = trial.inputs.by_name().get("attention_mask")
    if not isinstance(mask, torch.Tensor) or mask.dim() != 2 or len(trial.calls.inputs) > 1:
        return None
    is_real = mask.cpu() == 1
    leading = (is_real.cumsum(1) == 0) & is_real.any(1, keepdim=True)
    mended: dict[Quantity, torch.Tensor] = {}
    for name, eager in trial.eager.values.items() if leading.any() and (is_real | (mask.cpu() == 0)).all() else ():
        theirs = got.values.get(name)
        if name.kind != Kind.OUTPUT or not (isinstance(eager, torch.Tensor) and isinstance(theirs, torch.Tensor)):
            continue
        is_alike = (theirs.shape, theirs.dtype) == (eager.shape, eager.dtype) and eager.dim() in (3, 4)
        if is_alike and (len(eager), eager.shape[-2]) == leading.shape:  # hidden states and logits, or a cache
            places = leading.view(len(leading), *[1] * (eager.dim() - 3), -1, 1)
            mended[name] = torch.where(places & theirs.isfinite(), eager, theirs)
    return replace(got, values=got.values | mended) if mended else None


class Padding(Comparison):
    """Names the cause where the zeros reach other positions, as through a sum over the sequence."""

    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return bool(_skipping_encoders(loaded))

    def reword(self, conclusion: Conclusion) -> Conclusion:
        trial = conclusion.trial
        if trial is None or not conclusion.quantities:
            return conclusion
        name, precision = conclusion.quantities[0], self.loaded.precision
        computed, _ = _without_skipping(self.reference, trial)
        share = max(_PLAIN_SHARE, margin(precision) * torch.finfo(precision).eps)
        differing = _differing(trial.eager.values.get(name), computed.values.get(name), share)
        if differing is None or len(conclusion.place) != differing.dim() or not differing[conclusion.place]:
            return conclusion
        reason = f"{conclusion.reason}. That value depends on padding: {_CAUSE}"
        return replace(conclusion, reason=reason, advice=_ADVICE)
