"""A failing input as a safetensors file, which loads without pickle.

Each tensor has its argument's name; those of later calls begin with ``call2/`` and so on. The metadata holds the
format's version, how the input was made, the Python numbers among the arguments, each tensor's place and strides in
memory, the output that the loss uses, if it is only one, and whether the outputs' gradients are strided.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from torchparity.common.errors import UsageError, describe
from torchparity.models.inputs import Calls
from torchparity.models.loaded import LoadedModel

FORMAT = 1
_KEY = "torchparity"


def _prefix(call: int) -> str:
    return f"call{call + 1}/" if call else ""


def save(folder: Path, name: str, calls: Calls) -> Path:
    """The file is named by its contents, so it never replaces another."""
    tensors: dict[str, torch.Tensor] = {}
    numbers: dict[str, Any] = {}
    views: dict[str, Any] = {}
    for call, inputs in enumerate(each.clone() for each in calls.inputs):  # as the model gets them
        dense = [tensor for tensor in inputs.tensors().values() if tensor.layout == torch.strided and tensor.numel()]
        addresses = [tensor.untyped_storage().data_ptr() for tensor in dense]
        for path, leaf in inputs.leaves().items():
            key = _prefix(call) + path
            if isinstance(leaf, torch.Tensor):
                value = leaf.detach().to_dense().resolve_conj().to("cpu", copy=True).contiguous()
                tensors[key] = torch.view_as_real(value) if value.is_complex() else value
                if any(leaf is each for each in dense):
                    memory = addresses.index(leaf.untyped_storage().data_ptr())
                    views[key] = [f"{call}/{memory}", leaf.storage_offset(), leaf.stride()]
            elif type(leaf) in (bool, int, float):
                numbers[key] = leaf
    about = {"format": FORMAT, "name": name, "calls": len(calls.inputs), "feedback": bool(calls.feedback)}
    about |= {"numbers": numbers, "views": views, "loss_on": calls.loss_on}
    if calls.has_strided_gradients:
        about["has_strided_gradients"] = True
    data = safetensors.torch.save(tensors, {_KEY: json.dumps(about)})
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / f"{hashlib.sha256(data).hexdigest()[:16]}.safetensors").write_bytes(data)
    return file


def load(path: Path, loaded: LoadedModel) -> tuple[str, Calls]:
    """The input's name, and its calls. Any safetensors file that has the arguments' names will do."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {}).get(_KEY, "{}"))
        tensors = safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise UsageError(f"{path} is not a safetensors file: {describe(error, 100)}") from None
    if about.get("format", FORMAT) > FORMAT:
        raise UsageError(f"{path} has format {about['format']}, but this torchparity reads up to {FORMAT}: upgrade it")
    example, calls = loaded.example, []
    if missing := [name for name in example.tensors() if name not in tensors]:
        raise UsageError(f"{path} has no tensor for {', '.join(missing)}; it has {', '.join(tensors) or 'none'}")
    for call in range(about.get("calls", 1)):
        leaves = {
            name: about.get("numbers", {}).get(_prefix(call) + name, old) for name, old in example.leaves().items()
        }
        leaves |= {name: _like(tensors[_prefix(call) + name], old) for name, old in example.tensors().items()}
        views = {name: view for name in leaves if (view := about.get("views", {}).get(_prefix(call) + name))}
        calls.append(example.with_leaves(leaves | _sharing(leaves, views)))
    feedback = loaded.feedback if about.get("feedback") else None
    is_strided = bool(about.get("has_strided_gradients"))
    return about.get("name", path.name), Calls(tuple(calls), feedback, about.get("loss_on"), is_strided)


def _like(value: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    value = (torch.view_as_complex(value) if old.is_complex() else value).to(old.device, old.dtype)
    return torch.empty_like(old).copy_(value) if value.shape == old.shape and old.layout == torch.strided else value


def _sharing(leaves: dict[str, Any], views: dict[str, Any]) -> dict[str, torch.Tensor]:
    shared = {}
    for group in {view[0] for view in views.values()}:
        members = {
            name: (leaves[name], offset, stride) for name, (key, offset, stride) in views.items() if key == group
        }
        ends = (
            offset + 1 + sum((size - 1) * step for size, step in zip(value.shape, stride, strict=True))
            for value, offset, stride in members.values()
        )
        memory = next(iter(members.values()))[0].new_zeros(max(ends))
        for name, (value, offset, stride) in members.items():
            places = torch.arange(len(memory), device=memory.device).as_strided(value.shape, stride, offset)
            memory[places] = value
            shared[name] = memory.as_strided(value.shape, stride, offset)
    return shared
