"""The outputs that the metrics judge, as tensors: the model's own, or what the target's ``postprocess`` makes."""

import inspect
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchparity.calls.observe import Observation
from torchparity.calls.quantity import OUTPUT, Kind
from torchparity.calls.state import identical
from torchparity.common.errors import UsageError, describe
from torchparity.comparisons.base import Sides
from torchparity.models import tree
from torchparity.models.inputs import Inputs
from torchparity.results import provenance


def outputs(sides: Sides, seen: Observation, inputs: Inputs, call: int = 1, like: Any = None) -> dict[str, Tensor]:
    """``like`` is an output with the containers of this one, for when those of the example's are different."""
    reference = sides.reference
    if reference.loaded.generation:  # Each step is a position.
        steps = [(name.path, logits) for name, logits in seen.values.items() if name.kind == Kind.OUTPUT]
        return {steps[0][0]: _as_tensor(torch.stack([logits for _, logits in steps], 1))}
    leaves = {name.path: value for name, value in seen.values.items() if (name.kind, name.call) == (Kind.OUTPUT, call)}
    left_out = set(sides.lacks)
    if reference.loaded.postprocess:
        is_usual = list(leaves) == reference.output_paths or like is None
        copies = {path: value.clone() if isinstance(value, Tensor) else value for path, value in leaves.items()}
        copies |= dict.fromkeys(sides.lacks)
        output = tree.rebuild(reference.example_output if is_usual else like, OUTPUT, lambda path, _: copies.get(path))
        leaves, left_out = _postprocessed(reference.loaded.postprocess, output, inputs), set()
    if reference.chosen_outputs:
        left_out |= set(reference.output_paths) - set(reference.chosen_outputs)
    numbers = {path: value for path, value in leaves.items() if isinstance(value, Tensor | int | float | complex)}
    return {path: _as_tensor(value) for path, value in numbers.items() if path not in left_out}


def unread(sides: Sides, seen: Observation, inputs: Inputs) -> list[str]:
    """The chosen outputs without which the postprocess gives the same result."""

    def result_without(*paths: str) -> dict[str, Tensor]:
        return outputs(replace(sides, lacks=sides.lacks.union(paths)), seen, inputs, like=seen.output)

    if not (sides.reference.loaded.postprocess and sides.reference.chosen_outputs):
        return []
    whole, found = result_without(), []
    for path in sides.reference.chosen_outputs:
        with suppress(UsageError):  # It raises because it reads that output.
            part = result_without(path)
            if part.keys() == whole.keys() and all(identical(part[name], whole[name]) for name in whole):
                found.append(path)
    return found


def _as_tensor(value: Tensor | complex) -> Tensor:
    tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if not tensor.is_floating_point():
        return tensor.long()
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _postprocessed(function: Callable[..., Any], output: Any, inputs: Inputs) -> dict[str, Any]:
    try:
        with provenance.users_code(), torch.no_grad():
            if _takes_inputs(function):
                result = function(output, inputs.map_values(lambda tensor: tensor.to("cpu", copy=True)).by_name())
            else:
                result = function(output)
    except Exception as error:
        raise UsageError(f"the target's postprocess raised {describe(error)}") from None
    seen = Observation()
    seen.record(_with_tensors(result), Kind.OUTPUT, 1)
    for name, value in seen.values.items():
        if not isinstance(value, Tensor | int | float | complex | None):
            raise UsageError(
                f"the target's postprocess returned a {type(value).__name__} as {name.path}, which cannot be "
                "compared; return tensors, arrays, numbers, or lists of numbers or texts"
            )
    return {name.path: value for name, value in seen.values.items()}


def _takes_inputs(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # One of torch's own functions has no signature.
        return False
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return sum(each.default is each.empty for each in positional) > 1


def _with_tensors(node: Any) -> Any:
    """A list of numbers or texts, such as a label for each example, is one output. A text counts as its checksum."""
    if isinstance(node, np.generic) or (isinstance(node, np.ndarray) and node.dtype.kind in "UO"):
        node = node.tolist()
    if isinstance(node, str):
        return zlib.crc32(node.encode(errors="replace"))
    if isinstance(node, dict):
        return {key: _with_tensors(value) for key, value in node.items()}
    if type(node) not in (list, tuple):
        return node
    items = [_with_tensors(item) for item in node]
    if isinstance(node, tuple):
        return items
    if _are_numbers(items):
        return torch.tensor(items)
    # A dict for each example, such as its label and its score, gives an output for each key.
    if all(isinstance(item, dict) and item.keys() == items[0].keys() and _are_numbers(item.values()) for item in items):
        return {key: torch.tensor([item[key] for item in items]) for key in items[0]}
    return items


def _are_numbers(items: Iterable[Any]) -> bool:
    return all(isinstance(item, int | float) for item in items)
