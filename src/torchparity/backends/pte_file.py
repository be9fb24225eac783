"""An ExecuTorch ``.pte`` file that already exists, matched to the PyTorch model."""

import functools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchparity.backends.executorch import Method, delegation, require_runtime
from torchparity.backends.existing import FileBackend, input_type, positional_arguments, serve
from torchparity.backends.protocol import Prepared, Request
from torchparity.calls.quantity import OUTPUT
from torchparity.common import private_api
from torchparity.common.errors import UsageError, describe, unknown
from torchparity.models.case_options import CaseOptions
from torchparity.results.record import Compilation, Stage

if TYPE_CHECKING:
    import torch

    from torchparity.models.dynamic import BoundAxis
    from torchparity.models.inputs import Inputs
    from torchparity.models.loaded import LoadedModel

_XNNPACK = "XnnpackBackend"
_SCALAR_TYPES = {"HALF": "float16", "BFLOAT16": "bfloat16", "FLOAT": "float32", "DOUBLE": "float64"}
_SCALAR_TYPES |= {"INT": "int32", "LONG": "int64"}
_QUANTISED = "quantised"
_XNNPACK_TYPES = {2: "float16", 14: "bfloat16"}  # as its schema numbers them


@dataclass(frozen=True)
class _Tensor:
    sizes: Sequence[int]  # the largest, if it is dynamic
    dtype: str | None
    is_dynamic: bool


@dataclass(frozen=True)
class _Outline:
    """What a file says of one method."""

    args: Sequence[Any]  # nested as they were at export, with None for each value
    kwargs: Mapping[str, Any]
    output: Any
    inputs: Sequence[_Tensor | None]  # for each of those values; None where it is no tensor
    types: set[str]  # of all its values, as far as they tell its precision
    delegates: set[str]
    delegated: int
    kept: Counter[str]


class PteFile(FileBackend):
    method: str = "forward"
    weights: str | None = None  # a .ptd file; by default the one with the same stem, if there is one

    flag = "pte"
    preload = ["executorch.exir", "executorch.runtime"]

    def validate_for(self, device_type: str) -> None:
        super().validate_for(device_type)
        require_runtime(f"--{self.flag}", device_type)
        if not self.path.is_file() or _identifier(self.path)[:2] != b"ET":
            raise UsageError(f"{self.file} is not an ExecuTorch program")
        if self.weights and not Path(self.weights).is_file():
            raise UsageError(f"{self.file}: there is no file of weights {self.weights}")

    def preflight(self, device: "torch.device") -> None:
        from executorch.runtime import Runtime

        for name in sorted(self._outline().delegates):
            if not Runtime.get().backend_registry.is_available(name):
                raise UsageError(
                    f"{self.file} is delegated to {name}, which ExecuTorch's runtime does not have on this machine"
                )

    def _outline(self) -> _Outline:
        facts = self.path.stat()
        return _read(self.path.absolute(), self.method, (facts.st_mtime_ns, facts.st_size))

    def input_names(self) -> Sequence[str]:
        return list(self._outline().kwargs)

    def input_shapes(self) -> Mapping[str, Sequence[int | None]] | None:
        """A file does not say which dimensions of a dynamic input may change, so the target's axes do."""
        found = self._outline()
        tensors = [tensor for tensor in found.inputs if tensor]
        if any(tensor.is_dynamic for tensor in tensors):
            return None
        is_named = not found.args and len(found.kwargs) == len(tensors) == len(found.inputs)
        names = list(found.kwargs) if is_named else [f"input {index}" for index in range(len(tensors))]
        return {name: tensor.sizes for name, tensor in zip(names, tensors, strict=True)}

    def stored_precision(self, options: CaseOptions) -> str | None:
        return min(self._outline().types & {"bfloat16", "float16"}, default=None)  # bfloat16 is the coarser

    def largest_size(self, loaded: "LoadedModel", bound: "BoundAxis") -> int | None:
        try:
            inputs = dict(zip(self._paths(loaded.module, loaded.example), self._outline().inputs, strict=True))
        except UsageError:  # `prepare` says so, at its own stage.
            return None
        tensors, size = loaded.example.tensors(), bound.size(loaded.example)
        limits: list[int] = []
        for path, dims in bound.dims.items():
            taken = inputs.get(path)
            if taken and taken.is_dynamic and len(taken.sizes) == tensors[path].dim():
                limits += [size + taken.sizes[dim] - tensors[path].shape[dim] for dim in dims]
        return min(limits, default=None)

    def _paths(self, module: "torch.nn.Module", example: "Inputs") -> list[str]:
        """For each input of the method, the path of its value among the model's arguments."""
        from torchparity.backends.flat import identifiers
        from torchparity.models import tree

        found, tensors = self._outline(), example.tensors()
        flat_names = dict(zip(identifiers(tensors), tensors, strict=True))  # as the back end `executorch` writes them
        positional = positional_arguments(module, example, len(found.args), list(found.kwargs), list(flat_names))
        arguments = dict(zip(positional, found.args, strict=True)) | dict(found.kwargs)
        paths = [flat_names.get(path, path) for name, form in arguments.items() for path in tree.leaves(form, name)]
        given = example.leaves()
        for path, taken in zip(paths, found.inputs, strict=True):
            if path not in given or bool(taken) != (path in tensors):
                what = "a tensor" if taken else "a constant"
                raise UsageError(f"the file takes {what} as {path}, but the target gives {', '.join(given)}")
        return paths

    def prepare(self, request: Request) -> Prepared:
        import torch

        from torchparity.backends.flat import identifiers
        from torchparity.models import tree

        flat, example = request.flatten(), request._inputs
        request._enter(Stage.SESSION)
        found, paths = self._outline(), self._paths(request.module, example)
        weights = Path(self.weights) if self.weights else self.path.with_suffix(".ptd")
        files = [self.path, weights] if weights.is_file() else [self.path]
        outputs = [path.removeprefix(f"{OUTPUT}.") for path in tree.leaves(found.output, OUTPUT)]
        names = identifiers([*flat.input_names, *outputs])[len(flat.input_names) :]
        method = Method(self.path, request.threads, len(names), self.method, *files[1:])
        given = example.leaves()
        types = {
            path: input_type(path, getattr(torch, taken.dtype), given[path], request._states_loss)
            for path, taken in zip(paths, found.inputs, strict=True)
            if taken and taken.dtype
        }

        def outputs_of(*tensors: torch.Tensor) -> dict[str, Any]:
            values = flat.arguments(tensors).leaves()
            results = method(*(values[path].to(types[path]) if path in types else values[path] for path in paths))
            return {name: value for name, value in zip(names, results, strict=True) if value is not None}

        prepared = serve(request, flat, outputs_of, [path for path in example.tensors() if path not in paths])
        method.reload()  # The example has run once, and may have changed its buffers.
        notes = [delegation(found.delegated, found.kept)] if found.delegates <= {_XNNPACK} else []
        unchecked = dict(prepared.unchecked)
        if not (request.dynamic_axes or self.static) and any(taken and taken.is_dynamic for taken in found.inputs):
            reason = "the file takes other sizes too, and does not say along which dimensions"
            unchecked[reason] = "Declare them with torchparity.Axis, or keep to the example with --shapes static."
        stats = {"operators": found.delegated + found.kept.total(), "delegated_operators": found.delegated}
        return replace(
            prepared,
            reload=method.reload,
            compilation=lambda: Compilation(seconds=0, stats=stats if found.delegates <= {_XNNPACK} else {}),
            notes=[*notes, *prepared.notes],
            unchecked=unchecked,
            files=files,
            is_quantised=_QUANTISED in found.types,
            frozen_lines=(),
        )


def _identifier(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)[4:]


@functools.lru_cache(maxsize=4)
def _read(path: Path, method: str, version: object) -> _Outline:
    """``version`` tells a file from an earlier one of its name."""
    from executorch.exir import schema

    deserialize = private_api.get("executorch.exir._serialize:_deserialize_pte_binary")
    try:
        program = deserialize(path.read_bytes()).program
    except Exception as error:
        raise UsageError(f"{path} is damaged, or from a newer ExecuTorch: {describe(error, 200)}") from None
    plans = {plan.name: plan for plan in program.execution_plan}
    if method not in plans:
        raise unknown("method", method, plans, f"{path} (its key in the config is `method`)")
    plan = plans[method]
    tensors = {
        index: _Tensor(each.val.sizes, _SCALAR_TYPES.get(each.val.scalar_type.name), bool(each.val.shape_dynamism))
        for index, each in enumerate(plan.values)
        if isinstance(each.val, schema.Tensor)
    }
    calls = [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]
    operators = [plan.operators[call.op_index].name for call in calls if isinstance(call, schema.KernelCall)]
    types = {tensor.dtype for tensor in tensors.values() if tensor.dtype}
    if any(name.startswith(("quantized_decomposed::", "torchao::")) for name in operators):
        types.add(_QUANTISED)
    delegated = 0
    for delegate in plan.delegates:
        if delegate.id == _XNNPACK:
            nodes, own_types = _xnnpack_graph(program.backend_delegate_data[delegate.processed.index].data)
            delegated += nodes
            types |= own_types
    specs = plan.container_meta_type
    args, kwargs = _nesting(json.loads(specs.encoded_inp_str)[1])
    return _Outline(
        args=args,
        kwargs=kwargs,
        output=_nesting(json.loads(specs.encoded_out_str)[1]),
        inputs=[tensors.get(index) for index in plan.inputs],
        types=types,
        delegates={delegate.id for delegate in plan.delegates},
        delegated=delegated,
        kept=Counter(name.rpartition("::")[2] for name in operators if not name.startswith("executorch_prim::")),
    )


def _nesting(spec: Mapping[str, Any]) -> Any:
    """A serialized pytree as tuples and dicts. Torch would load it only where each of its classes is registered."""
    if spec["type"] is None:
        return None
    children, keys = [_nesting(child) for child in spec["children_spec"]], spec["context"]
    if isinstance(keys, str) and keys.startswith("["):
        keys = json.loads(keys)
        if len(keys) == 2 and all(isinstance(part, list) for part in keys):  # A dataclass lists its empty fields too.
            keys = keys[0]
    has_keys = isinstance(keys, list) and len(keys) == len(children) and all(isinstance(k, str | int) for k in keys)
    return dict(zip(keys, children, strict=True)) if has_keys else tuple(children)


def _xnnpack_graph(data: bytes) -> tuple[int, set[str]]:
    """The number of nodes in a delegate's graph, and its reduced types. ExecuTorch has no reader for it in Python."""
    from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
    from flatbuffers import number_types
    from flatbuffers.table import Table

    start = XNNHeader.from_bytes(bytes(data[: XNNHeader.EXPECTED_LENGTH])).flatbuffer_offset
    graph = Table(data, Table(data, 0).Indirect(start))
    nodes, values = graph.Offset(6), graph.Offset(8)  # The fields of a table are at 4, 6, 8 and so on.
    types = set()
    for index in range(graph.VectorLen(values) if values else 0):
        value = Table(data, graph.Indirect(graph.Vector(values) + 4 * index))
        if value.GetSlot(4, 0, number_types.Uint8Flags) != 1:  # Only the first kind of value is a plain tensor.
            types.add(_QUANTISED)
            continue
        tensor = Table(data, value.Indirect(value.Pos + value.Offset(6)))
        types.add(_XNNPACK_TYPES.get(tensor.GetSlot(4, 0, number_types.Int16Flags), "float32"))
    return graph.VectorLen(nodes) if nodes else 0, types
