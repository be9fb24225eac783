"""A model with positional tensors in and a tuple of tensors out, and the way back."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from types import MethodType
from typing import Any

import numpy as np
import torch

from torchparity.common.errors import UsageError
from torchparity.models import tree
from torchparity.models.inputs import Inputs

_ROOT = "out"
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def with_own_names(message: str, paths: Sequence[str]) -> str:
    """An exporter's message, with the model's own arguments in place of those of the flat model.

    Example:
        >>> with_own_names("inputs[1].shape[0] and L['tensors']['batch_ids'].size()[0]", ["x", "batch.ids"])
        'batch.ids.shape[0] and batch.ids.size()[0]'
    """
    by_key = dict(zip(identifiers(paths), paths, strict=True)) | {str(i): path for i, path in enumerate(paths)}
    flat = r"(?:\b(?:L|inputs)\['tensors'\]|\binputs|\btensors)\['?(\w+)'?\]"
    return re.sub(flat, lambda match: by_key.get(match[1], match[0]), message)


class FlatModel(torch.nn.Module):
    """Python numbers among the outputs become tensors, so that one frozen at export is found out."""

    def __init__(
        self,
        model: torch.nn.Module,
        example: Inputs,
        example_output: Any,
        device: torch.device,
        autocast_dtype: torch.dtype | None,
        dynamic_axes: Mapping[str, Mapping[int, str]],
    ) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        # Exporters inspect, copy and put back a module's tensor attributes, but leave a closure alone.
        self._example = lambda: (example, example_output)
        self._device, self._autocast_dtype = device, autocast_dtype
        leaves = tree.leaves(example_output, _ROOT)
        self._input_paths = list(example.tensors())
        self.output_paths = [
            p for p, leaf in leaves.items() if isinstance(leaf, torch.Tensor) or type(leaf) in _NUMBER_TYPES
        ]
        self._number_types = {path: _NUMBER_TYPES.get(type(leaves[path])) for path in self.output_paths}
        names = identifiers([*self._input_paths, *(path.removeprefix(f"{_ROOT}.") for path in self.output_paths)])
        self.input_names, self.output_names = names[: len(self._input_paths)], names[len(self._input_paths) :]
        named = zip(self._input_paths, self.input_names, strict=True)
        self.dynamic_axes = {name: dict(dynamic_axes[path]) for path, name in named if path in dynamic_axes}

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        return tuple(self._example()[0].clone().tensors().values())

    @property
    def example_outputs(self) -> list[Any]:
        leaves = tree.leaves(self._example()[1], _ROOT)
        return [leaves[path] for path in self.output_paths]

    def arguments(self, tensors: Sequence[torch.Tensor]) -> Inputs:
        """The model's own arguments, holding these tensors."""
        given = dict(zip(self._input_paths, tensors, strict=True))
        return self._example()[0].substitute(lambda path, _: given[path])

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = self.arguments(tensors)
        with torch.autocast(self._device.type, self._autocast_dtype) if self._autocast_dtype else nullcontext():
            leaves = tree.leaves(self.model(*inputs.args, **inputs.kwargs), _ROOT)
        return tuple(_as_tensor(leaves[path], kind) for path, kind in self._number_types.items())

    @property
    def is_scripted(self) -> bool:
        return isinstance(self.model, torch.jit.ScriptModule)

    def refuse_scripted(self) -> None:
        if self.is_scripted:
            raise UsageError("torch.export takes no scripted module; give the module itself, or use torchscript-onnx")

    def exported(
        self, largest: Mapping[str, Mapping[int, int]] | None = None, **options: Any
    ) -> torch.export.ExportedProgram:
        """From ``torch.export``. The program takes its tensors by keyword and returns a dict, so it keeps the names.

        ``largest`` bounds the dynamic dimensions of each input, which is named by its path.
        """
        self.refuse_scripted()
        named, shapes = dict(zip(self.input_names, self.inputs, strict=True)), torch.export.ShapesCollection()
        paths = dict(zip(self.input_names, self._input_paths, strict=True))
        for name, dims in self.dynamic_axes.items():
            bounds = (largest or {}).get(paths[name], {})
            shapes[named[name]] = {dim: torch.export.Dim.DYNAMIC(max=bounds.get(dim)) for dim in dims}
        dynamic_shapes = shapes if self.dynamic_axes else None
        return torch.export.export(_Named(self), (), named, dynamic_shapes=dynamic_shapes, **options)

    def size_limits(self, program: torch.export.ExportedProgram) -> dict[str, list[int]]:
        """For each axis, the sizes just outside the range that ``torch.export`` assumed, as for a branch on a size."""
        user_inputs, limits = program.graph_signature.user_inputs, dict[str, list[int]]()
        values = [
            node.meta.get("val")
            for node in program.graph.nodes
            if node.op == "placeholder" and node.name in user_inputs
        ]
        for name, value in zip(self.input_names, values, strict=False):
            for dim, axis in self.dynamic_axes.get(name, {}).items() if isinstance(value, torch.Tensor) else ():
                symbol = getattr(getattr(value.shape[dim], "node", None), "expr", None)
                if bounds := program.range_constraints.get(symbol):
                    ends = (bounds.upper + 1, bounds.lower - 1)
                    limits.setdefault(axis, []).extend(int(end) for end in ends if 1 < end < 2**31)
        return limits

    def run_program(self, program: Callable[..., Mapping[str, Any]]) -> Callable[..., list[Any]]:
        """What ``restore`` takes, from a function that is called like the result of ``exported``."""
        return lambda *tensors: list(program(**dict(zip(self.input_names, tensors, strict=True))).values())

    def restore(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """``run`` takes the input tensors and returns the outputs, as tensors or NumPy arrays."""
        example, template = self._example()

        def call(*args: Any, **kwargs: Any) -> Any:
            given = Inputs(args, kwargs, example.arg_names).tensors()
            if given.keys() != set(self._input_paths):
                raise ValueError(f"the export takes {self._input_paths}, but this input has {list(given)}")
            outputs = run(*(given[path] for path in self._input_paths))
            outputs = [outputs] if isinstance(outputs, torch.Tensor | np.ndarray) else list(outputs)
            if len(outputs) != len(self.output_paths):
                raise ValueError(f"the back end returned {len(outputs)} outputs, the model {len(self.output_paths)}")
            values = dict(zip(self.output_paths, outputs, strict=True))
            return tree.rebuild(template, _ROOT, lambda path, old: _like(values[path], old) if path in values else old)

        return call


class _Named(torch.nn.Module):
    def __init__(self, flat: FlatModel) -> None:
        super().__init__()
        self.flat, self.training = flat, flat.training

        def forward(self: "_Named", /, **tensors: torch.Tensor) -> dict[str, torch.Tensor]:
            outputs = self.flat(*(tensors[name] for name in self.flat.input_names))
            return dict(zip(self.flat.output_names, outputs, strict=True))

        # A program cannot evaluate its conditions on the sizes of what came through `**tensors`, so each is named.
        with suppress(ValueError):  # A key such as "class" is no parameter's name.
            names = ["self", *flat.input_names]
            parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
            vars(forward)["__signature__"] = inspect.Signature(parameters)
        self.forward = MethodType(forward, self)


def _as_tensor(value: Any, kind: torch.dtype | None) -> torch.Tensor:
    if isinstance(value, bool):  # The TorchScript tracer cannot pass one to an operator, so it becomes a constant.
        return torch.tensor(value)
    return value if isinstance(value, torch.Tensor) else torch.scalar_tensor(value, dtype=kind)


def _like(value: Any, eager: Any) -> Any:
    value = torch.as_tensor(value) if isinstance(value, np.ndarray | np.generic) else value
    is_number = type(eager) in _NUMBER_TYPES and isinstance(value, torch.Tensor) and value.numel() == 1
    return value.item() if is_number else value


def identifiers(paths: Iterable[str]) -> list[str]:
    """Distinct names that any format accepts: ``out[0].keys`` becomes ``out_0_keys``."""
    names: dict[str, None] = {}
    for path in paths:
        name = re.sub(r"\W+", "_", path, flags=re.ASCII).strip("_") or "value"
        while name in names:
            name += "_out"
        names[name] = None
    return list(names)
