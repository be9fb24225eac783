"""The values inside an existing ONNX file on one input, and which was computed from which."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch

import onnx
from torchparity.backends.onnx import reading
from torchparity.backends.onnx.layout import BRANCH

# For operators whose result stays an integer: where its scale is among the inputs. Its zero point follows.
_OUTPUT_SCALE = {"QLinearConv": 6, "QLinearMatMul": 6, "QLinearAdd": 6, "QLinearMul": 6, "QGemm": 7}
_OUTPUT_SCALE |= dict.fromkeys(
    ("QLinearGlobalAveragePool", "QLinearAveragePool", "QLinearSigmoid", "QLinearSoftmax"), 3
)
_WITH_WEIGHTS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Gather", "Attention", "LSTM"}
_INTEGER = {"MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention", "QGemm"}
_INTEGER |= {"QLinearConv", "QLinearMatMul", "DynamicQuantizeLSTM"}
_BLOCKED = {"MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"}
_SAMPLE = 4096
_FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
_BITS = {onnx.TensorProto.INT8: 8, onnx.TensorProto.UINT8: 8, onnx.TensorProto.INT4: 4, onnx.TensorProto.UINT4: 4}
_BITS |= {onnx.TensorProto.INT16: 16, onnx.TensorProto.UINT16: 16}


@dataclass(frozen=True)
class Value:
    tensor: torch.Tensor
    node: int  # the one that computes it
    name: str


class Values:
    def __init__(self, path: Path, feeds: Mapping[str, torch.Tensor], folder: Path) -> None:
        model = reading.load(path)
        _inline_branch(model.graph, feeds)
        given = {name: tensor for name, tensor in feeds.items() if tensor.is_floating_point() and tensor.numel()}
        self.nodes = [*(onnx.NodeProto(op_type="input", output=[name]) for name in given), *model.graph.node]
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._makers = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self.ancestors: list[int] = []  # for each node, a bit for itself and each node before it on some path
        varying = {value.name for value in model.graph.input} - self._weights.keys()
        for index, node in enumerate(self.nodes):
            self.ancestors.append(1 << index)
            for maker in (self._makers[name] for name in node.input if self._makers.get(name, index) < index):
                self.ancestors[index] |= self.ancestors[maker]
            varying |= set(node.output) if varying & set(node.input) else set()
        names = [name for name in self._makers if name in varying and name not in given]
        self.values = [Value(tensor.float().cpu(), self._makers[name], name) for name, tensor in given.items()]
        self.values += [
            Value(tensor, self._makers[name], name)
            for name, array in zip(names, _run(model, names, feeds, folder), strict=True)
            if (tensor := self._as_floats(name, array)) is not None
        ]
        self._by_shape: dict[torch.Size, tuple[list[Value], torch.Tensor, torch.Tensor]] = {}

    def like(self, shape: torch.Size) -> tuple[list[Value], torch.Tensor, torch.Tensor]:
        """The values that could have this shape, some places in them, and a row of the elements there for each."""
        if shape not in self._by_shape:
            sized = (v for v in self.values if v.tensor.numel() == shape.numel())
            alike = [v for v in sized if v.tensor.dim() != len(shape) or v.tensor.shape == shape]
            places = torch.randperm(shape.numel(), generator=torch.Generator().manual_seed(0))[:_SAMPLE].sort().values
            rows = [v.tensor.reshape(-1)[places].nan_to_num(0, 0, 0) for v in alike]
            self._by_shape[shape] = alike, places, torch.stack(rows) if rows else torch.empty(0)
        return self._by_shape[shape]

    def _as_floats(self, name: str, array: Any) -> torch.Tensor | None:
        if not isinstance(array, np.ndarray) or not array.size:
            return None
        if array.dtype.kind == "f":
            return torch.from_numpy(array).float()
        node = self.nodes[self._makers[name]]
        given = node.input[_OUTPUT_SCALE.get(node.op_type, len(node.input)) :][:2]
        if len(given) < 2 or not all(each in self._weights for each in given):
            return None
        scale, zero = (onnx.numpy_helper.to_array(self._weights[each]).astype(np.float32) for each in given)
        return torch.from_numpy((array.astype(np.float32) - zero) * scale)

    def follows(self, node: int, earlier: int) -> bool:
        return node != earlier and bool(self.ancestors[node] >> earlier & 1)

    def has(self, operator: str) -> bool:
        return any(node.op_type == operator for node in self.nodes)

    def stores_any(self, weights: Sequence[torch.Tensor]) -> bool:
        """Told by their least and greatest values, since a file may transpose a weight, or round it."""
        wanted = {
            tuple(torch.stack(weight.aminmax()).to(dtype).tolist())
            for weight in weights
            if weight.is_floating_point()
            for dtype in (weight.dtype, torch.float16, torch.bfloat16)
        }
        arrays = (onnx.numpy_helper.to_array(each) for each in self._weights.values() if each.data_type in _FLOATS)
        return any((float(array.min()), float(array.max())) in wanted for array in arrays if array.size)

    def weight_bits(self, index: int) -> int | None:
        """None for a node that has no quantised weights."""
        node = self.nodes[index]
        if node.op_type in _BLOCKED:
            return next((int(each.i) for each in node.attribute if each.name == "bits"), 4)
        bits = next((_BITS[each.data_type] for each in self._stored(node)), None)
        return bits if node.op_type in _WITH_WEIGHTS | _INTEGER else None

    def _stored(self, node: Any) -> list[Any]:
        """Its quantised weights."""
        makers = (self.nodes[self._makers[name]] for name in node.input if name in self._makers)
        sources = [*node.input, *(maker.input[0] for maker in makers if maker.op_type == "DequantizeLinear")]
        stored = (
            self._weights[name] for name in sources if name in self._weights and len(self._weights[name].dims) > 1
        )
        return [each for each in stored if each.data_type in _BITS]

    def float_bytes(self, index: int) -> int:
        """How much larger the weights of a quantised node are in float32."""
        node, bits = self.nodes[index], self.weight_bits(index) or 8
        stored = [self._weights[name] for name in node.input[:2] if name in self._weights]
        is_packed = node.op_type in _BLOCKED and stored and stored[0].data_type == onnx.TensorProto.UINT8
        weights = (self._stored(node) or stored)[:1]
        count = sum(math.prod(each.dims) for each in weights) * (8 // bits if is_packed else 1)
        return count * (32 - bits) // 8

    def scale_count(self, index: int) -> int:
        """How many scales the weights of a node have, where the names that ONNX Runtime's quantisers give tell that."""
        stems = (re.sub(r"_(quantized|DequantizeLinear_Output)$", "_scale", name) for name in self.nodes[index].input)
        return max(
            (math.prod(self._weights[n].dims) for n in stems if n.endswith("_scale") and n in self._weights), default=1
        )

    def original_name(self, index: int) -> str:
        """ONNX Runtime's quantisers add an ending to the name of a node that they replace."""
        return re.sub(r"_(quant|Q[248]|Bnb4|matmul_Q4)$", "", self.nodes[index].name)


def _inline_branch(graph: Any, feeds: Mapping[str, torch.Tensor]) -> None:
    """A merged decoder is one `If`, and the values inside a branch cannot be made outputs."""
    choice = next((node for node in graph.node if node.op_type == "If" and node.input[0] == BRANCH), None)
    if choice is None:
        return
    branch = next(
        each.g for each in choice.attribute if each.name == ("then_branch" if feeds[BRANCH].all() else "else_branch")
    )
    renamed = [
        (inner.name, outer) for inner, outer in zip(branch.output, choice.output, strict=True) if inner.name != outer
    ]
    inner = [*branch.node, *(onnx.helper.make_node("Identity", [old], [new]) for old, new in renamed)]
    nodes = [
        onnx.NodeProto.FromString(n.SerializeToString())
        for node in graph.node
        for n in (inner if node is choice else [node])
    ]
    graph.initializer.extend(branch.initializer)
    del graph.node[:]
    graph.node.extend(nodes)


def _run(model: Any, names: list[str], feeds: Mapping[str, torch.Tensor], folder: Path) -> list[Any]:
    """Without the runtime's optimizations, which would fuse the values away."""
    known = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    folder.mkdir(parents=True, exist_ok=True)
    options, path = ort.SessionOptions(), folder / "opened.onnx"
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    options.intra_op_num_threads = torch.get_num_threads()
    copy = onnx.ModelProto()
    copy.CopyFrom(model)  # Saving moves the weights out of it.
    onnx.save(copy, path, save_as_external_data=True, location="opened.data")
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    arrays = {value.name: feeds[value.name].cpu().contiguous().numpy() for value in session.get_inputs()}
    return list(session.run(names, arrays))
