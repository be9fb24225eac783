"""Reading an existing file as an ONNX model, wherever its weights are and in either format."""

import graphlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_ORT_MARK = b"ORTM"  # bytes 4 to 7 of a file in ONNX Runtime's own format
_SHAPED_BY_VALUES = ("NonZero", "Compress", "Unique", "NonMaxSuppression")


def graphs(graph: Any) -> Iterator[Any]:
    """A graph, and the branches and loops inside it."""
    yield graph
    for inner in (each.g for node in graph.node for each in node.attribute if each.HasField("g")):
        yield from graphs(inner)


def branches_on_values(graph: Any, varying: set[str], has_varying_shapes: bool = False) -> bool:
    """Whether an If or a Loop depends on these values. A traced graph has some that depend on shapes, too."""
    for node in graph.node:
        reads_values = not varying.isdisjoint(node.input)
        inner = [each.g for each in node.attribute if each.HasField("g")]
        if inner and (reads_values or any(branches_on_values(each, varying, has_varying_shapes) for each in inner)):
            return True
        has_varying_shapes |= reads_values and node.op_type in _SHAPED_BY_VALUES
        if inner or (reads_values and (has_varying_shapes or node.op_type not in ("Shape", "Size"))):
            varying.update(filter(None, node.output))
    return False


def external_tensors(graph: Any) -> Iterator[Any]:
    for each in graphs(graph):
        constants = (attribute.t for node in each.node for attribute in node.attribute if attribute.HasField("t"))
        yield from (t for t in (*each.initializer, *constants) if t.data_location == t.EXTERNAL)


def place_of(tensor: Any) -> dict[str, str]:
    """The ``location`` of an external tensor, and perhaps its ``offset`` and ``length``."""
    return {entry.key: entry.value for entry in tensor.external_data}


def weight_file(path: Path, tensor: Any) -> Path:
    location = Path(place_of(tensor)["location"])
    if location.is_absolute() or ".." in location.parts:
        raise ValueError(f"{path} names the weights {location}, which are outside its folder")
    return path.parent / location


def load(path: Path, *, with_external_data: bool = True) -> Any:
    """Unlike ``onnx.load``, this takes an ``.ort`` file, and weights behind links, as in the hub's cache."""
    import onnx

    content = path.read_bytes()
    if content[4:8] == _ORT_MARK:
        return _from_ort_format(content)
    model = onnx.ModelProto.FromString(content)
    if not with_external_data:
        return model
    for tensor in external_tensors(model.graph):
        place = place_of(tensor)
        with weight_file(path, tensor).open("rb") as stream:
            stream.seek(int(place.get("offset", 0)))
            tensor.raw_data = stream.read(int(place.get("length", -1)))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model


def _schema(name: str) -> Any:
    """A class of the format's flatbuffers schema, which ONNX Runtime's tools put on the path."""
    import importlib

    importlib.import_module("onnxruntime.tools.ort_format_model")
    return getattr(importlib.import_module(f"ort_flatbuffers_py.fbs.{name}"), name)


def _listed(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(index) for index in range(getattr(table, f"{field}Length")())]


def _from_ort_format(content: bytes) -> Any:
    import onnx

    stored = _schema("InferenceSession").GetRootAs(content).Model()
    opsets = [onnx.OperatorSetIdProto(domain=o.Domain(), version=o.Version()) for o in _listed(stored, "OpsetImport")]
    return onnx.ModelProto(ir_version=stored.IrVersion(), opset_import=opsets, graph=_graph(stored.Graph()))


def _graph(stored: Any) -> Any:
    import onnx

    values = {value.Name(): value for value in _listed(stored, "NodeArgs")}
    nodes = _listed(stored, "Nodes")
    makers = {name: number for number, node in enumerate(nodes) for name in _listed(node, "Outputs") if name}
    needs = {
        number: [makers[name] for name in _listed(node, "Inputs") + _listed(node, "ImplicitInputs") if name in makers]
        for number, node in enumerate(nodes)
    }
    return onnx.GraphProto(
        name="graph",
        input=[_value(values[name]) for name in _listed(stored, "Inputs")],
        output=[_value(values[name]) for name in _listed(stored, "Outputs")],
        initializer=map(_tensor, _listed(stored, "Initializers")),
        node=[_node(nodes[number]) for number in graphlib.TopologicalSorter(needs).static_order()],
    )


def _value(stored: Any) -> Any:
    import onnx

    kind = stored.Type()
    if kind is None or kind.ValueType() != _schema("TypeInfoValue").tensor_type:
        return onnx.ValueInfoProto(name=stored.Name())
    tensor = _schema("TensorTypeAndShape")()
    tensor.Init(kind.Value().Bytes, kind.Value().Pos)
    shape = [_size(dim.Value()) for dim in _listed(tensor.Shape(), "Dim")] if tensor.Shape() else None
    return onnx.helper.make_tensor_value_info(stored.Name(), tensor.ElemType(), shape)


def _size(stored: Any) -> int | str | None:
    if stored is None:
        return None
    return stored.DimParam().decode() if stored.DimParam() else stored.DimValue() or None


def _tensor(stored: Any) -> Any:
    import onnx

    tensor = onnx.TensorProto(name=stored.Name(), dims=_listed(stored, "Dims"), data_type=stored.DataType())
    tensor.string_data.extend(_listed(stored, "StringData"))
    if stored.RawDataLength():
        tensor.raw_data = stored.RawDataAsNumpy().tobytes()
    return tensor


def _node(stored: Any) -> Any:
    import onnx

    return onnx.NodeProto(
        name=stored.Name(),
        op_type=stored.OpType(),
        domain=stored.Domain(),
        input=_listed(stored, "Inputs"),
        output=_listed(stored, "Outputs"),
        attribute=map(_attribute, _listed(stored, "Attributes")),
    )


def _attribute(stored: Any) -> Any:
    """The format leaves out a number that is 0, so only the attribute's type tells which field holds it."""
    import onnx

    kinds = onnx.AttributeProto
    field, read = {
        kinds.FLOAT: ("f", stored.F),
        kinds.INT: ("i", stored.I),
        kinds.STRING: ("s", stored.S),
        kinds.TENSOR: ("t", lambda: _tensor(stored.T())),
        kinds.GRAPH: ("g", lambda: _graph(stored.G())),
        kinds.FLOATS: ("floats", lambda: _listed(stored, "Floats")),
        kinds.INTS: ("ints", lambda: _listed(stored, "Ints")),
        kinds.STRINGS: ("strings", lambda: _listed(stored, "Strings")),
        kinds.TENSORS: ("tensors", lambda: map(_tensor, _listed(stored, "Tensors"))),
    }[stored.Type()]
    return onnx.AttributeProto(name=stored.Name(), type=stored.Type(), **{field: read()})
