"""Dynamic axes: which dimensions they stand for, and inputs at other sizes."""

from dataclasses import dataclass

import torch

from torchparity.errors import UsageError
from torchparity.models.inputs import Inputs
from torchparity.models.target import Axis

BATCH = "batch"
# An axis's `max` is tried only as far as this: the float64 reference has to fit as well.
_MAX_GROWTH, _MAX_SIZE, _MAX_ELEMENTS = 16, 512, 2**22


@dataclass(frozen=True)
class BoundAxis:
    """An axis with its tensors named one by one."""

    axis: Axis
    dims: dict[str, int]

    def size(self, inputs: Inputs) -> int:
        """Its size in the first of its tensors. The others keep their distance from that."""
        name, dim = next(iter(self.dims.items()))
        return inputs.tensors()[name].shape[dim]

    def other_sizes(self, example: Inputs) -> list[int]:
        axis, size = self.axis, self.size(example)
        sizes = list(axis.sizes)
        if not sizes:
            sizes = [size + 3 if axis.max is None else min(size + 3, axis.max), axis.min]
            if axis.max is not None:
                elements = sum(example.tensors()[name].numel() for name in self.dims) // max(size, 1)
                affordable = min(max(size * _MAX_GROWTH, _MAX_SIZE), _MAX_ELEMENTS // max(elements, 1))
                sizes.append(min(axis.max, max(affordable, size)))
        return [other for other in dict.fromkeys(sizes) if other != size]

    def resize(self, inputs: Inputs, size: int) -> Inputs:
        """Cut the tensors, or lengthen them with their own slices."""
        growth = size - self.size(inputs)

        def change(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name not in self.dims:
                return tensor
            dim = self.dims[name]
            old = tensor.shape[dim]
            index = torch.arange(max(old + growth, 0), device=tensor.device)
            resized = tensor.detach().index_select(dim, index % max(old, 1))
            if growth > 0 and tensor.is_floating_point() and "mask" not in name.lower():
                # Equal rows would hide a back end that mixes them up, so each copy is turned a little more.
                for copy, part in enumerate(resized.split(old, dim)):
                    part.copy_(part.roll(copy, -1) if dim != tensor.dim() - 1 else part.roll(copy, 0))
            return _like(resized, tensor)

        return inputs.map(change)


def _like(resized: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    if original.dim() == 4 and not original.is_contiguous():
        return resized.contiguous(memory_format=torch.channels_last)
    return resized


def bind(axis: Axis, example: Inputs) -> BoundAxis:
    tensors = example.tensors()
    dims = {}
    for key, dim in axis.dims.items():
        for name in example.under(key):
            if not -tensors[name].dim() <= dim < tensors[name].dim():
                shape = tuple(tensors[name].shape)
                raise UsageError(f"axis {axis.name!r}: input {name} has shape {shape}, so no dimension {dim}")
            dims[name] = dim % tensors[name].dim()
    return BoundAxis(axis, dims)


def batch_axis(example: Inputs) -> Axis:
    """Dimension 0 of the first tensor, and of every other whose size there is the same."""
    sizes = {name: tensor.shape[0] for name, tensor in example.tensors().items() if tensor.dim()}
    if not sizes:
        raise UsageError("a dynamic batch needs a tensor input with at least one dimension")
    first = next(iter(sizes.values()))
    return Axis(BATCH, {name: 0 for name, size in sizes.items() if size == first})
