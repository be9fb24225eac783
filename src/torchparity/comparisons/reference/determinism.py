"""Whether eager agrees with itself. A model that does not has no reference."""

import torch

from torchparity.calls import state
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind
from torchparity.comparisons.reference.tolerance import as_tensor, margin


def difference(first: Observation, second: Observation, precision: torch.dtype) -> str | None:
    """The first output on which two eager runs differ by more than any order of summation explains."""
    if first.containers != second.containers:
        return "the structure of the output"
    tensors = {name: tensor for name, value in first.values.items() if (tensor := as_tensor(value)) is not None}
    for name, value in first.values.items():
        one, other = tensors.get(name), as_tensor(second.values.get(name))
        if one is None or other is None:
            if repr(value) != repr(second.values.get(name)):
                return str(name)
        elif not state.identical(one, other):
            if one.shape != other.shape or not one.is_floating_point():
                return str(name)
            # A gradient that is zero but for noise is measured against the other gradients.
            peers = [t for key, t in tensors.items() if key.kind == name.kind == Kind.GRADIENT] or [one]
            size = max(float(peer.nan_to_num(0, 0, 0).abs().max()) for peer in peers if peer.numel())
            if not torch.allclose(one, other, 0, size * margin(precision) * torch.finfo(precision).eps, equal_nan=True):
                return str(name)
    return None
