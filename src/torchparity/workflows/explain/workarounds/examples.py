"""Workarounds that change what the model is exported with: another example, or a dynamic axis."""

from pathlib import Path

import torch

from torchparity.backends.workaround import Change
from torchparity.common import private_api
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
from torch.utils._pytree import keystr, tree_map_with_path


def stored():
    return torch.load(Path(__file__).with_name("{EXAMPLE_DATA}"), weights_only=True)


def example(args, kwargs):
    """The same call, with the stored tensors in the place of its own."""
    tensors = stored()

    def replace(path, old):
        if not torch.is_tensor(old):
            return old
        place = path[0].key + keystr(path[1:])
        if place not in tensors:
            raise ValueError(f"{{place}} is not in the stored example. Pass the tensors as {{', '.join(tensors)}}")
        return tensors[place].to(old.device)

    call = tree_map_with_path(replace, {{"args": args, "kwargs": kwargs}})
    return call["args"], call["kwargs"]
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
    """By their places in the call, since the user's own may give its keywords in another order."""
    pytree = private_api.get("torch.utils._pytree")
    tensors = {
        part + pytree.keystr(path): leaf.detach().cpu().contiguous().clone()
        for part, values in (("args", inputs.args), ("kwargs", inputs.kwargs))
        for path, leaf in pytree.tree_leaves_with_path(values)
        if torch.is_tensor(leaf)
    }
    torch.save(tensors, folder / EXAMPLE_DATA)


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
