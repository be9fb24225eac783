"""Two ways to do the bookkeeping of mixed precision, which must give the same bits."""

from collections import defaultdict
from typing import Protocol

import torch
from torch import Tensor

from torchparity.common import private_api

# Each is exact in half precision. On a CPU `_foreach_mul_` rounds its scalar to the tensors' dtype and
# `mul_` does not, so the usual momentum of 0.9 would part the two ways at O3 with no kernel at fault.
MOMENTUM, LEARNING_RATE, WEIGHT_DECAY = 0.875, 2.0**-5, 2.0**-13


class Kernels(Protocol):
    def copy(self, targets: list[Tensor], sources: list[Tensor]) -> None: ...

    def unscale(self, gradients: list[Tensor], scale: float) -> bool:
        """Divide in place, and say whether every value was finite."""

    def optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer: ...


class PerTensor:
    def copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    def unscale(self, gradients: list[Tensor], scale: float) -> bool:
        finite = all(gradient.isfinite().all() for gradient in gradients)
        for gradient in gradients:
            gradient.mul_(1 / scale)
        return finite

    def optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, foreach=False)


class MultiTensor:
    def copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        if targets:
            private_api.get("torch:_foreach_copy_")(targets, sources)

    def unscale(self, gradients: list[Tensor], scale: float) -> bool:
        device = gradients[0].device
        overflowed, inverse = torch.zeros(1, device=device), torch.full((1,), 1 / scale, device=device)
        by_dtype = defaultdict(list)
        for gradient in gradients:
            by_dtype[gradient.dtype].append(gradient)
        for group in by_dtype.values():
            private_api.get("torch:_amp_foreach_non_finite_check_and_unscale_")(group, overflowed, inverse)
        return not overflowed.item()

    def optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, foreach=True)


class FusedAdam(MultiTensor):
    def optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, fused=True)
