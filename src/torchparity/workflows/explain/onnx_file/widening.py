"""Making some nodes of a half-precision graph compute in float32. All below this line is copied into workaround.py."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx.inliner

import onnx

Nodes = Mapping[str, Sequence[Sequence[int]]]


def keep_in_float32(path: str | Path, nodes: Nodes, half: int, prefix: str = "") -> None:
    """Edit the file in place. Its weights, inputs and outputs keep their types. Its names may lack the prefix."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    if prefix and not any(node.name in nodes for node in model.graph.node if node.name.startswith(prefix)):
        nodes = {name.removeprefix(prefix): places for name, places in nodes.items()}
    missing = nodes.keys() - _widen(model.graph, nodes, half, {})
    if missing:
        raise ValueError(f"{path} has no node {min(missing)}, so this repair was made for another graph")
    Path(path).write_bytes(model.SerializeToString())


def _widen(graph: Any, nodes: Nodes, half: int, outer: Mapping[str, str]) -> set[str]:
    """Returns the nodes that it has found. ``outer`` names the float32 form of the values of enclosing graphs."""
    wide, found, edited, narrowing = dict(outer), set(), [], set()
    names = [node.name or node.output[0] for node in graph.node]
    for name, node in zip(names, graph.node, strict=True):  # Converters leave the nodes in any order.
        for place in nodes[name][1] if name in nodes else ():
            wide[node.output[place]] = f"{node.output[place]}_in_float32"
    for name, node in zip(names, graph.node, strict=True):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                found |= _widen(attribute.g, nodes, half, wide)
        if name not in nodes:
            edited.append(node)
            continue
        found.add(name)
        inputs, outputs = nodes[name]
        for place in inputs:
            value = node.input[place]
            if value not in wide:
                wide[value] = f"{value}_as_float32"
                edited.append(onnx.helper.make_node("Cast", [value], [wide[value]], to=onnx.TensorProto.FLOAT))
            node.input[place] = wide[value]
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype", "output_dtype") and attribute.i == half:
                attribute.i = onnx.TensorProto.FLOAT
        edited.append(node)
        for place in outputs:
            value = node.output[place]
            node.output[place] = wide[value]
            edited.append(onnx.helper.make_node("Cast", [wide[value]], [value], to=half))
            narrowing.add(value)
    unused = narrowing - _read_in(edited) - {value.name for value in graph.output}
    kept = [onnx.NodeProto.FromString(node.SerializeToString()) for node in edited if unused.isdisjoint(node.output)]
    del graph.node[:]
    graph.node.extend(kept)
    return found


def _read_in(nodes: Sequence[Any]) -> set[str]:
    names = {name for node in nodes for name in node.input}
    for inner in (attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")):
        names |= _read_in(inner.node) | {value.name for value in inner.output}
    return names
