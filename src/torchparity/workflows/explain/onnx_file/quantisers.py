"""The call of ONNX Runtime's quantisers that may have made a file, read from that file, as the text of a script."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import onnx
from torchparity.backends.onnx import reading
from torchparity.workflows.explain.onnx_file.repairs import Script
from torchparity.workflows.explain.record import REPAIRED

_TYPES = {
    "INT8": "QInt8",
    "UINT8": "QUInt8",
    "INT16": "QInt16",
    "UINT16": "QUInt16",
    "INT4": "QInt4",
    "UINT4": "QUInt4",
}
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather", "Attention", "LSTM")
_DYNAMIC_PRODUCTS = {"MatMulInteger", "ConvInteger", "QAttention", "DynamicQuantizeLSTM"}
_LEAST_ALIKE = 0.75  # the share of the weights that must come out as they are in the file

_SCRIPT = '''"""{title}.

Run this file to write {result} beside it. It needs only onnx and onnxruntime, and leaves your files alone.
"""

import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

{imports}

NODES_TO_EXCLUDE = {excluded}
{tables}

def quantise(original, quantised):
{body}


if __name__ == "__main__":
    repaired = Path(__file__).with_name({result!r})
    quantise({original!r}, str(repaired))
    print("wrote", repaired)
'''
_CALIBRATION = '''
# The scale and zero point of each activation, as your calibration has found them.
ACTIVATIONS = {{
{activations}}}


class Zeros(quantization.CalibrationDataReader):
    """The quantiser wants an input, although ACTIVATIONS takes the place of what it measures."""

    def __init__(self):
        self.left = [{{name: np.zeros(shape, dtype) for name, (shape, dtype) in {inputs}.items()}}]

    def get_next(self):
        return self.left.pop() if self.left else None


def overrides():
    return {{
        name: [{{"scale": np.array(scale, np.float32), "zero_point": np.array(zero_point, np.{dtype})}}]
        for name, (scale, zero_point) in ACTIVATIONS.items()
    }}
'''


@dataclass(frozen=True)
class Quantiser:
    function: str
    arguments: Mapping[str, str]  # as source text
    excluded: Sequence[str]  # the nodes that the user's file has in float already
    tables: str = ""

    def call(self, first: str, last: str) -> str:
        arguments = [first, *(f"{name}={value}" for name, value in self.arguments.items()), last]
        return f"{self.function}({', '.join(arguments)})"

    def usage(self, nodes: str) -> list[str]:
        if self.function == "MatMulNBitsQuantizer":
            return [self.call("model", f"nodes_to_exclude={nodes}")]
        reader = ", reader" if self.function == "quantize_static" else ""
        return [self.call(f"float_file, quantised_file{reader}", f"nodes_to_exclude={nodes}")]

    def script(self, summary: str, original: Path, nodes: Sequence[str]) -> Script:
        last = "nodes_to_exclude=list(NODES_TO_EXCLUDE)"
        imports = [
            "from onnxruntime import quantization",
            "from onnxruntime.quantization import QuantFormat, QuantType",
        ]
        if self.function == "MatMulNBitsQuantizer":
            imports = [
                "import onnx",
                "from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer",
            ]
            body = [f"quantiser = {self.call('onnx.load(original)', last)}", "quantiser.process()"]
            body.append("onnx.save(quantiser.model.model, quantised)")
        elif self.function == "quantize_static":
            imports.insert(0, "import numpy as np")
            body = ['options = {"TensorQuantOverrides": overrides()}']
            body.append(f"quantization.{self.call('original, quantised, Zeros()', f'{last}, extra_options=options')}")
        else:
            body = [f"quantization.{self.call('original, quantised', last)}"]
        text = _SCRIPT.format(
            title=summary[0].upper() + summary[1:],
            imports="\n".join(imports),
            excluded="[\n" + "".join(f"    {name!r},\n" for name in (*self.excluded, *nodes)) + "]",
            tables=self.tables,
            body="\n".join(f"    {line}" for line in body),
            original=str(original.absolute()),
            result=REPAIRED,
        )
        return Script(summary, text, REPAIRED)


class Quantised:
    """What a quantised file shows of how it was made."""

    def __init__(self, path: Path) -> None:
        graphs = list(reading.graphs(reading.load(path).graph))
        self._has_subgraphs = len(graphs) > 1
        self._nodes = [node for graph in graphs for node in graph.node]
        self._stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self._operators = Counter(node.op_type for node in self._nodes if node.op_type != "Constant")
        self._weights = {name: t for name, t in self._stored.items() if len(t.dims) > 1 and _type_of(t)}

    def difference(self, again: "Quantised") -> list[str] | None:
        """The few tensors that another file has otherwise. None if it was made in another way altogether."""
        if self._operators != again._operators:
            return None
        differing = [name for name, tensor in self._stored.items() if not _same(tensor, again._stored.get(name))]
        alike = self._weights.keys() - set(differing)
        return differing if len(alike) >= _LEAST_ALIKE * len(self._weights) else None

    def quantisers(self, inputs: Mapping[str, tuple[Sequence[int], str]], original: Path) -> Iterator[Quantiser]:
        """The likeliest first. ``inputs`` are the shapes and types of some that the file takes."""
        if not self._weights:
            return
        if self._operators["MatMulNBits"]:
            yield self._blocked()
        elif self._operators["QuantizeLinear"] and not self._operators.keys() & _DYNAMIC_PRODUCTS:
            yield from self._static(inputs, original)
        else:
            yield from self._dynamic()

    def _left_in_float(self, operators: Sequence[str]) -> list[str]:
        floats = {name for name, tensor in self._stored.items() if tensor.data_type == onnx.TensorProto.FLOAT}
        nodes = (node for node in self._nodes if node.op_type in operators and node.name)
        return [node.name for node in nodes if floats.intersection(node.input[:2])]

    def _blocked(self) -> Quantiser:
        node = next(node for node in self._nodes if node.op_type == "MatMulNBits")
        given = {each.name: str(each.i) for each in node.attribute}
        arguments = {name: given[name] for name in ("block_size", "accuracy_level") if name in given}
        arguments |= {"bits": given["bits"]} if given.get("bits", "4") != "4" else {}
        arguments["is_symmetric"] = str(not any(node.input[3:4]))
        operators = ("MatMul", "Gather") if self._operators["GatherBlockQuantized"] else ("MatMul",)
        arguments |= {"op_types_to_quantize": repr(operators)} if len(operators) > 1 else {}
        return Quantiser("MatMulNBitsQuantizer", arguments, self._left_in_float(operators))

    def _of_weights(self) -> dict[str, str]:
        """A table that only a Gather reads is stored like an activation."""
        tables = {node.input[0] for node in self._nodes if node.op_type == "Gather"}
        tables |= {node.input[0] for node in self._nodes if tables.intersection(node.output[:1])}
        weights = [tensor for name, tensor in self._weights.items() if name not in tables] or [*self._weights.values()]
        kind = Counter(map(_type_of, weights)).most_common(1)[0][0]
        arguments = {"weight_type": f"QuantType.{kind}"}
        scales = (self._stored.get(f"{tensor.name.removesuffix('_quantized')}_scale") for tensor in weights)
        if any(scale and math.prod(scale.dims) > 1 for scale in scales):
            arguments["per_channel"] = "True"
        largest = max(np.abs(onnx.numpy_helper.to_array(tensor).astype(np.int32)).max() for tensor in weights)
        if largest <= {"QInt8": 64, "QUInt8": 127}.get(kind, 0):
            arguments["reduce_range"] = "True"
        return arguments

    def _dynamic(self) -> Iterator[Quantiser]:
        arguments, excluded = self._of_weights(), self._left_in_float(_WITH_WEIGHTS)
        options: dict[str, bool] = {"EnableSubgraph": True} if self._has_subgraphs else {}
        products = (node for node in self._nodes if node.op_type == "MatMulInteger")
        if any(node.input[1] not in self._stored for node in products):
            options["MatMulConstBOnly"] = False
        for more in ({}, {"WeightSymmetric": arguments["weight_type"] != "QuantType.QInt8"}):
            extra = {"extra_options": repr(options | more)} if options | more else {}
            yield Quantiser("quantize_dynamic", arguments | extra, excluded)

    def _static(self, inputs: Mapping[str, tuple[Sequence[int], str]], original: Path) -> Iterator[Quantiser]:
        graph = reading.load(original, with_external_data=False).graph
        values = [*inputs, *(name for node in graph.node for name in node.output)]
        parameters = {name: [f"{name}_scale", f"{name}_zero_point"] for name in values}
        for node in self._nodes:  # Some share those of another value.
            if node.op_type == "QuantizeLinear":
                parameters[node.input[0].removesuffix("_QuantizeLinear_Input")] = node.input[1:]
        known = {
            name: [self._stored[each] for each in parameters[name]]
            for name in values
            if len(parameters[name]) == 2 and all(each in self._stored for each in parameters[name])
        }
        numbers = {name: [onnx.numpy_helper.to_array(each) for each in pair] for name, pair in known.items()}
        if not known or any(each.size > 1 for pair in numbers.values() for each in pair):
            return
        first = next(iter(known))
        lines = (f"    {name!r}: {tuple(each.item() for each in pair)},\n" for name, pair in numbers.items())
        tables = _CALIBRATION.format(activations="".join(lines), inputs=dict(inputs), dtype=numbers[first][1].dtype)
        arguments = self._of_weights() | {"activation_type": f"QuantType.{_type_of(known[first][1])}"}
        if any(name.startswith(("QLinear", "QGemm")) for name in self._operators):
            arguments["quant_format"] = "QuantFormat.QOperator"
        in_graph = [name for name in _WITH_WEIGHTS if any(node.op_type == name for node in graph.node)]
        for operators in (None, in_graph, [*in_graph, "Add"]):
            chosen = {"op_types_to_quantize": repr(operators)} if operators else {}
            yield Quantiser("quantize_static", arguments | chosen, self._left_in_float(_WITH_WEIGHTS), tables)


def _type_of(tensor: Any) -> str:
    """Empty for one that is not quantised."""
    return _TYPES.get(onnx.TensorProto.DataType.Name(tensor.data_type), "")


def _same(one: Any, other: Any | None) -> bool:
    if other is None or one.data_type != other.data_type:
        return False
    ours, theirs = onnx.numpy_helper.to_array(one), onnx.numpy_helper.to_array(other)
    return ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes()
