"""A half-precision graph, rewritten to compute in float32 and to round each operator's result to its declared type."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from onnx import AttributeProto, TensorProto, helper, inliner, numpy_helper
from torchparity.backends.onnx.half import types
from torchparity.backends.onnx.half.types import HALF
from torchparity.backends.onnx.reading import graphs
from torchparity.calls.emulation import Activation

_OURS = "torchparity/"
PEAKS = f"{_OURS}peaks"  # a further output, with the largest magnitude of each site
# These copy, select or fill in values, so there is nothing to round.
EXACT = frozenset(
    """
    Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Concat Pad Trilu Where Compress
    Gather GatherElements GatherND DepthToSpace SpaceToDepth ReverseSequence Neg Abs Relu Clip Min Max ReduceMin
    ReduceMax MaxPool GlobalMaxPool TopK Constant ConstantOfShape If Loop Scan SequenceMap SequenceAt SequenceConstruct
    SequenceEmpty SequenceErase SequenceInsert SplitToSequence ConcatFromSequence Optional OptionalGetElement
    """.split()  # noqa: SIM905
)
_CARRY_MASKS = EXACT | {"Add", "Sub", "Mul", "Div", "Cast", "CastLike"}


def switch(number: int) -> str:
    """The name of the boolean input that says whether a site is rounded."""
    return f"{_OURS}round {number}"


class Rewritten:
    """``sites`` are the rounded results in the graph's order. Those inside a loop are rounded, but are not among them.

    With ``switches``, each site has an input that turns its rounding off.
    """

    def __init__(self, model: Any, *, switches: bool) -> None:
        self.model = inliner.inline_local_functions(model) if model.functions else model
        self.sites: list[Activation] = []
        self.types: dict[str, int] = {}  # of the values, as the graph had them
        self._has_switches, self._count = switches, 0
        self._opsets = {entry.domain: entry.version for entry in self.model.opset_import}
        graph = self.model.graph
        self._masked = set() if switches else _before_softmax(graph)
        peaks = self._rewrite(graph, {}, is_measured=True)
        graph.node.append(helper.make_node("Concat", [self._zeros(graph.node, 0), *peaks], [PEAKS], axis=0))
        graph.output.append(helper.make_tensor_value_info(PEAKS, TensorProto.FLOAT, None))
        for number in range(len(self.sites) * switches):
            graph.input.append(helper.make_tensor_value_info(switch(number), TensorProto.BOOL, []))

    def _name(self) -> str:
        self._count += 1
        return f"{_OURS}{self._count}"

    def _add(self, nodes: Any, operator: str, *inputs: str, result: str = "", **attributes: Any) -> str:
        result = result or self._name()
        nodes.append(helper.make_node(operator, inputs, [result], **attributes))
        return result

    def _zeros(self, nodes: Any, count: int) -> str:
        return self._add(nodes, "Constant", value=numpy_helper.from_array(np.zeros(count, np.float32)))

    def _rewrite(self, graph: Any, outer: dict[str, int], *, is_measured: bool) -> list[str]:
        """Returns the names of vectors that hold the peaks of its sites. The outputs' types go into ``outer``."""
        known = outer | types.declared_in(graph)
        nodes, peaks = self._widen_declarations(graph), []
        for node in graph.node:
            own_results = list(node.output)
            peaks += self._rewrite_subgraphs(node, known, is_measured=is_measured)
            for index, name in enumerate(own_results):
                if name and name not in known:
                    known[name] = types.of_result(node, index, known, self._opsets)
            _widen_attributes(node)
            nodes.append(node)
            for index, name in enumerate(own_results):
                if known.get(name) not in HALF or node.op_type in EXACT - {"Constant"}:
                    continue
                node.output[index] = self._name()
                if node.op_type == "Constant":
                    self._add(nodes, "Cast", node.output[index], result=name, to=TensorProto.FLOAT)
                else:
                    peaks += self._round(nodes, node, index, name, known[name], is_measured=is_measured)
        outer.update({value.name: known.get(value.name, 0) for value in graph.output})
        self.types |= known
        del graph.node[:]
        graph.node.extend(nodes)
        return peaks

    def _widen_declarations(self, graph: Any) -> list[Any]:
        """Weights stay as they are stored. Returns the nodes that widen them."""
        nodes: list[Any] = []
        weights = {weight.name: weight for weight in graph.initializer if weight.data_type in HALF}
        for name, weight in weights.items():
            weight.name = self._name()
            self._add(nodes, "Cast", weight.name, result=name, to=TensorProto.FLOAT)
        inputs = [value for value in graph.input if value.name not in weights]
        del graph.input[:]
        graph.input.extend(inputs)
        for value in (*graph.input, *graph.output, *graph.value_info):
            declared = types.tensor_type(value.type)
            if declared.elem_type in HALF:
                declared.elem_type = TensorProto.FLOAT
        return nodes

    def _rewrite_subgraphs(self, node: Any, known: dict[str, int], *, is_measured: bool) -> list[str]:
        """Each branch of an ``If`` returns the peaks of both, with zeros for those of the other."""
        is_measured &= node.op_type == "If"
        inner, peaks, counts = types.subgraphs(node), [], []
        for graph in inner:
            seen, before = dict(known), len(self.sites)
            peaks.append(self._rewrite(graph, seen, is_measured=is_measured))
            counts.append(len(self.sites) - before)
            for name, value in zip(reversed(node.output), reversed(graph.output), strict=False):
                known.setdefault(name, seen[value.name])
        if not sum(counts):
            return []
        for index, graph in enumerate(inner):
            first, last = (self._zeros(graph.node, sum(part)) for part in (counts[:index], counts[index + 1 :]))
            both = self._add(graph.node, "Concat", first, *peaks[index], last, axis=0)
            graph.output.append(helper.make_tensor_value_info(both, TensorProto.FLOAT, None))
        node.output.append(self._name())
        return [node.output[-1]]

    def _round(self, nodes: list[Any], node: Any, index: int, name: str, kind: int, *, is_measured: bool) -> list[str]:
        exact = node.output[index]
        half = self._add(nodes, "Cast", exact, to=kind)
        if is_measured and self._has_switches:
            rounded = self._add(nodes, "Cast", half, to=TensorProto.FLOAT)
            self._add(nodes, "Where", switch(len(self.sites)), rounded, exact, result=name)
        else:
            self._add(nodes, "Cast", half, result=name, to=TensorProto.FLOAT)
        if not is_measured:
            return []
        self.sites.append(Activation(node.name or name, node.op_type, _module_of(node), HALF[kind]))
        magnitude = exact if name in self._masked else self._add(nodes, "Abs", exact)
        shape = self._add(nodes, "Constant", value=numpy_helper.from_array(np.ones(1, np.int64)))
        peak = self._add(nodes, "Reshape", self._add(nodes, "ReduceMax", magnitude, keepdims=0), shape)
        if node.op_type != "ReduceMean":
            return [peak]
        self.sites.append(replace(self.sites[-1], is_sum=True))
        sizes = (self._add(nodes, "Size", each) for each in (node.input[0], exact))
        terms = self._add(nodes, "Div", *[self._add(nodes, "Cast", size, to=TensorProto.FLOAT) for size in sizes])
        return [peak, self._add(nodes, "Mul", peak, terms)]


def _widen_attributes(node: Any) -> None:
    for attribute in node.attribute:
        if attribute.name in (*types.TYPE_ATTRIBUTES, "stash_type") and attribute.i in HALF:
            attribute.i = TensorProto.FLOAT
        is_fill = node.op_type == "ConstantOfShape" and attribute.type == AttributeProto.TENSOR
        if is_fill and attribute.t.data_type in HALF:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))


def _before_softmax(graph: Any) -> set[str]:
    """The values that may hold an attention mask. However negative they are, that leaves the headroom as it is."""
    found: set[str] = set()
    for node in reversed([node for each in graphs(graph) for node in each.node]):
        is_softmax = node.op_type.endswith(("Softmax", "Attention"))
        if is_softmax or (node.op_type in _CARRY_MASKS and found.intersection(node.output)):
            found.update(node.input)
    return found


def _module_of(node: Any) -> str:
    """The dynamo exporter records it beside the node. TorchScript's names the node so: ``/layer/layer.0/Add``."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            scopes = re.findall("'(.*?)'", entry.value)  # The last one is the node's own.
            return scopes[-2] if len(scopes) > 1 else ""
    parts = node.name.split("/")[1:-1] if node.name.startswith("/") else []
    kept = [
        part for part, following in zip(parts, [*parts[1:], ""], strict=False) if not following.startswith(f"{part}.")
    ]
    return ".".join(kept)
