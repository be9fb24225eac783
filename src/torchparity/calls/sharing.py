"""Which memory the outputs of a call share: with its arguments, with the model's buffers, and with each other."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchparity.calls.quantity import Kind, Quantity
from torchparity.models.inputs import Inputs


def _address(value: Any) -> int:
    """Of a tensor's storage, or 0."""
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
    return value.untyped_storage().data_ptr() if is_dense and value.numel() else 0


def aliases(outputs: Mapping[Quantity, Any], given: Inputs, buffers: Mapping[str, Any]) -> dict[Quantity, str]:
    """The argument or buffer whose memory an output shares."""
    owners = {_address(tensor): f"buffer {name}" for name, tensor in buffers.items()}
    owners |= {_address(tensor): f"argument {name}" for name, tensor in given.tensors().items()}
    addresses = {name._replace(kind=Kind.ALIAS): _address(leaf) for name, leaf in outputs.items()}
    return {name: owners[address] for name, address in addresses.items() if address and address in owners}


def overlaps(outputs: Mapping[Quantity, Any]) -> set[tuple[Quantity, str]]:
    """Each output with the path of an earlier one that has an element in the same place.

    Separate parts of one block of memory do not count: a write to one leaves the other as it is.
    """
    dense = [(name, leaf) for name, leaf in outputs.items() if _address(leaf)]
    found: set[tuple[Quantity, str]] = set()
    reaching: list[int] = []  # the outputs that begin before this one, and end after its beginning
    for index in sorted(range(len(dense)), key=lambda index: dense[index][1].data_ptr()):
        tensor = dense[index][1]
        reaching = [other for other in reaching if _end(dense[other][1]) > tensor.data_ptr()]
        for other in reaching:
            if _have_a_common_element(dense[other][1], tensor):
                earlier, later = dense[min(index, other)][0], dense[max(index, other)][0]
                found.add((later._replace(kind=Kind.ALIAS), earlier.path))
        reaching.append(index)
    return found


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _have_a_common_element(first: torch.Tensor, second: torch.Tensor) -> bool:
    """``second`` begins within the span of ``first``. Both are laid over a blank block, wherever their memory is."""
    start = first.data_ptr()
    blank = np.empty(max(_end(first), _end(second)) - start, np.uint8)  # It is never read, so it takes no memory.

    def laid_over(tensor: torch.Tensor) -> np.ndarray:
        size = tensor.element_size()
        strides = [step * size for step in tensor.stride()]
        return np.ndarray(tensor.shape, f"V{size}", blank, tensor.data_ptr() - start, strides)

    return first.device == second.device and np.shares_memory(laid_over(first), laid_over(second))
