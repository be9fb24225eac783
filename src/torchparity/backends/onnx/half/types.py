"""Which values of a graph are declared float16 or bfloat16.

ONNX's own inference stops at the runtime's fused operators, which most published half-precision files have.
"""

from typing import Any

from onnx import AttributeProto, TensorProto, defs
from torchparity.backends.onnx.reading import graphs

HALF: dict[int, str] = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_INTEGER_RESULTS = {("EmbedLayerNormalization", 1)}  # of operators without a schema in ONNX


def subgraphs(node: Any) -> list[Any]:
    return [each.g for each in node.attribute if each.type == AttributeProto.GRAPH]


def tensor_type(declared: Any) -> Any:
    """That of the elements, for a sequence or an optional value."""
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return tensor_type(getattr(declared, kind).elem_type)
    return declared.tensor_type


def named_by(node: Any) -> int | None:
    """The type that a node's attributes give its result."""
    for attribute in node.attribute:
        if attribute.name in TYPE_ATTRIBUTES and attribute.type == AttributeProto.INT and attribute.i:
            return int(attribute.i)
        if attribute.name == "value" and attribute.type == AttributeProto.TENSOR:
            return int(attribute.t.data_type)
    return None


def was_widened(model: Any) -> bool:
    """Whether ONNX Runtime has saved it after turning float16 nodes into float32 ones. Their values keep a mark."""
    results = (name for each in graphs(model.graph) for node in each.node for name in node.output)
    return any(name.startswith("InsertedPrecisionFreeCast_") for name in results)


def half_types_in(model: Any) -> frozenset[str]:
    """Every half-precision value starts as an input or a weight, or at a node that names its type.

    A cast there and straight back, as of a cache, only loses digits. It makes no float32 graph a half-precision one.
    """
    found: set[int | None] = set()
    used = {name for each in graphs(model.graph) for node in each.node if node.op_type != "Cast" for name in node.input}
    used |= {value.name for each in graphs(model.graph) for value in each.output}
    for graph in graphs(model.graph):
        found |= {tensor_type(value.type).elem_type for value in graph.input}
        found |= {weight.data_type for weight in graph.initializer}
        found |= {named_by(node) for node in graph.node if node.op_type != "Cast" or node.output[0] in used}
    found |= {named_by(node) for function in model.functions for node in function.node}
    if was_widened(model):
        found.add(TensorProto.FLOAT16)
    return frozenset(name for kind, name in HALF.items() if kind in found)


def declared_in(graph: Any) -> dict[str, int]:
    values = (*graph.value_info, *graph.input, *graph.output)
    found = {value.name: tensor_type(value.type).elem_type for value in values}
    found |= {weight.name: weight.data_type for weight in graph.initializer}
    return {name: kind for name, kind in found.items() if kind}


def of_result(node: Any, index: int, known: dict[str, int], opsets: dict[str, int]) -> int:
    """The type of a result that the graph does not declare. It is 0 for some of those that are not half precision."""
    named = named_by(node)
    if named:
        return named
    given = [known.get(name, 0) for name in node.input]
    first_half = next((kind for kind in given if kind in HALF), 0)
    if not defs.has(node.op_type, opsets.get(node.domain, 1), node.domain):
        return 0 if (node.op_type, index) in _INTEGER_RESULTS else first_half
    schema = defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
    result = schema.outputs[min(index, len(schema.outputs) - 1)]
    for place, kind in enumerate(given):
        if node.input[place] and schema.inputs[min(place, len(schema.inputs) - 1)].type_str == result.type_str:
            return kind
    return first_half if any(f"({HALF.get(first_half)})" in allowed for allowed in result.types) else 0
