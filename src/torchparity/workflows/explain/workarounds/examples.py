"""Workarounds that change what the model is exported with: another example, or a dynamic axis."""

from pathlib import Path

import torch

from torchparity.backends.workaround import Change
from torchparity.models.inputs import Inputs
from torchparity.workflows.explain.record import EXAMPLE_DATA

_USAGE = ("import workaround", "args, kwargs = workaround.example(args, kwargs)  # and export with these")
_DISTINCT = '''\
import torch
from torch.utils._pytree import tree_map_only


def example(args, kwargs):
    """An export reads only one of two inputs that are the same tensor."""
    return tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
'''
_STORED = f'''\
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only


def example(args, kwargs):
    """The same call, with the stored tensors in the place of its own, in their order."""
    stored = iter(torch.load(Path(__file__).with_name("{EXAMPLE_DATA}"), weights_only=True))
    return tree_map_only(torch.Tensor, lambda old: next(stored).to(old.device), (args, kwargs))
'''


def distinct(example: Inputs) -> Change:
    names = " and ".join(example.repeats())
    return Change(f"export with an example in which {names} is a tensor of its own", _USAGE, code=_DISTINCT)


def like(other: Inputs, name: str, example: Inputs) -> Change:
    """``store`` writes its tensors."""
    usual = example.tensors()
    shapes = [
        f"{path} has the shape {list(tensor.shape)}"
        for path, tensor in other.tensors().items()
        if path in usual and usual[path].shape != tensor.shape
    ]
    which = f"an example in which {' and '.join(shapes)}" if shapes else f"the input '{name}' as the example"
    return Change(f"export with {which}", _USAGE, code=_STORED)


def store(inputs: Inputs, folder: Path) -> None:
    torch.save(
        [tensor.detach().cpu().contiguous().clone() for tensor in inputs.tensors().values()], folder / EXAMPLE_DATA
    )


def dynamic_axes(other: Inputs, example: Inputs, declared: dict[str, dict[int, str]]) -> Change | None:
    """For an input of another size along a dimension that the export fixes."""
    axes: dict[str, dict[int, str]] = {}
    names: dict[tuple[int, int], str] = {}
    for path, usual in example.tensors().items():
        for dim, sizes in enumerate(zip(usual.shape, other.tensors().get(path, usual).shape, strict=False)):
            if sizes[0] != sizes[1] and dim not in declared.get(path, ()):
                axes.setdefault(path, {})[dim] = names.setdefault(sizes, f"size{len(names)}")
    if not axes:
        return None
    places = " and ".join(f"dimension {dim} of {path}" for path, dims in axes.items() for dim in dims)
    usage = [f"dynamic = {axes}  # for the exporter's dynamic_shapes or dynamic_axes"]
    return Change(f"export with {places} dynamic", usage, code=f"DYNAMIC_AXES = {axes}")
