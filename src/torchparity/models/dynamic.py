"""Dynamic axes: which dimensions they stand for, and inputs at other sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

import torch

from torchparity.common.errors import UsageError
from torchparity.models.axis import Axis
from torchparity.models.inputs import Inputs

BATCH = "batch"
# The dimension, and the changes of its size in order of preference. Many models need a multiple of 32.
_IMAGE_STEPS = {"height": (-2, (32,)), "width": (-1, (-27, -32))}


@dataclass(frozen=True)
class BoundAxis:
    """An axis with its tensors named one by one."""

    axis: Axis
    dims: dict[str, tuple[int, ...]]
    given_size: int | None = None  # where the user's example had 0 or 1, and has been enlarged
    is_from_file: bool = False  # An existing file declares it, and the user did not.
    may_be_refused: bool = False  # That file may raise an error at some of its sizes.
    is_cut_short: bool = False  # Its `max` is the back end's, and not the user's.
    # Dimensions that grow faster or more slowly than the first, as where a file takes the sizes n and 2 * n.
    rates: Mapping[tuple[str, int], Fraction] = field(default_factory=dict)

    def size(self, inputs: Inputs) -> int:
        """Its size in the first of its tensors. The others keep their distance from that."""
        name, dims = next(iter(self.dims.items()))
        return inputs.tensors()[name].shape[dims[0]]

    def other_sizes(self, example: Inputs) -> list[int]:
        """Those that get a full reference. The search tries `max`, and the sizes between."""
        axis, size = self.axis, self.size(example)
        sizes = axis.sizes or [size + 3 if axis.max is None else min(size + 3, axis.max), axis.min]
        return [other for other in dict.fromkeys(sizes) if other != size]

    def was_asked_for(self, size: int) -> bool:
        """A `min` of 1 is only the default."""
        if self.is_from_file:
            return False
        largest = None if self.is_cut_short else self.axis.max
        return size in (*self.axis.sizes, largest) or size == self.axis.min != 1

    def resize(self, inputs: Inputs, size: int, *, turn: bool = True) -> Inputs:
        """Cut the tensors, or lengthen them with their own slices. Without ``turn``, those are exact copies."""
        growth = size - self.size(inputs)

        def change(name: str, tensor: torch.Tensor) -> torch.Tensor:
            for dim in self.dims.get(name, ()):
                tensor = along(dim, name, tensor)
            return tensor

        def along(dim: int, name: str, tensor: torch.Tensor) -> torch.Tensor:
            old = tensor.shape[dim]
            index = torch.arange(max(old + int(growth * self.rates.get((name, dim), 1)), 0), device=tensor.device)
            if not old:  # There is nothing to repeat.
                shape = [*tensor.shape[:dim], len(index), *tensor.shape[dim + 1 :]]
                noise = torch.randn(shape, generator=torch.Generator().manual_seed(size))
                return noise.to(tensor) if tensor.is_floating_point() else tensor.new_ones(shape)
            resized = tensor.detach().index_select(dim, index % old)
            if growth > 0 and tensor.is_floating_point() and "mask" not in name.lower():
                # Equal rows would hide a back end that mixes them up, so each copy is turned a little more.
                across = tensor.dim() - 1 if dim != tensor.dim() - 1 else 0
                shape = [-1 if axis == dim else 1 for axis in range(tensor.dim())]
                turns = (index // max(old, 1)).view(shape)
                places = torch.arange(resized.shape[across], device=tensor.device)
                places = places.view([-1 if axis == across else 1 for axis in range(tensor.dim())])
                if resized.numel() and turn:
                    resized = resized.gather(across, ((places - turns) % resized.shape[across]).expand(resized.shape))
            return _like(resized, tensor)

        return inputs.map(change)


def _like(resized: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    if original.dim() == 4 and not original.is_contiguous():
        return resized.contiguous(memory_format=torch.channels_last)
    return resized


def bind(axis: Axis, example: Inputs) -> BoundAxis:
    tensors = example.tensors()
    dims = {}
    for key, given in axis.dims.items():
        wanted = given if isinstance(given, tuple | list) else (given,)
        for name in example.under(key):
            shape = tuple(tensors[name].shape)
            for dim in wanted:
                if not -len(shape) <= dim < len(shape):
                    raise UsageError(f"axis {axis.name!r}: input {name} has shape {shape}, so no dimension {dim}")
            dims[name] = tuple(dict.fromkeys(dim % len(shape) for dim in wanted))
    return BoundAxis(axis, dims)


def batch_axis(example: Inputs) -> Axis:
    """Dimension 0 of the first tensor, and of every other whose size there is the same."""
    sizes = {name: tensor.shape[0] for name, tensor in example.tensors().items() if tensor.dim()}
    if not sizes:
        raise UsageError("a dynamic batch needs a tensor input with at least one dimension")
    first = next(iter(sizes.values()))
    return Axis(BATCH, {name: 0 for name, size in sizes.items() if size == first})


def image_axes(module: torch.nn.Module, example: Inputs, name: str) -> list[Axis]:
    """The height and the width of these images, each if the model runs at a second size of it."""
    axes = []
    for axis, (dim, steps) in _IMAGE_STEPS.items():
        size = example.tensors()[name].shape[dim]
        bound = bind(Axis(axis, {name: dim}), example)
        for other in (size + step for step in steps if size + step > 1):
            if _runs(module, bound.resize(example, other)):
                axes.append(Axis(axis, {name: dim}, sizes=[other]))
                break
    return axes


def _runs(module: torch.nn.Module, inputs: Inputs) -> bool:
    """It leaves the module in inference, where a call changes no statistics. Its mode is set when it is loaded."""
    try:
        with torch.no_grad():
            module.eval()(*inputs.args, **inputs.kwargs)
    except (RuntimeError, ValueError, AssertionError):
        return False
    return True
