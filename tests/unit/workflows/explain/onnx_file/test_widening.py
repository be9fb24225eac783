"""The edit that workaround.py makes."""

import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import onnx
from torchparity.workflows.explain.onnx_file.widening import keep_in_float32

GRAPH = """<ir_version: 8, opset_import: ["" : 17]> graph (float16[1] x, bool choice) => (float16[1] y) {
    square = Mul(x, x)
    y = If(choice) <
        then_branch = first () => (float16[1] root) { root = Sqrt(square) },
        else_branch = second () => (float16[1] negative) { negative = Neg(square) }
    >
}"""
NODES = {"square": ([0, 1], [0]), "root": ([0], [0])}


def test_a_value_reaches_a_branch_in_float32(tmp_path):
    onnx.save(onnx.parser.parse_model(GRAPH), path := tmp_path / "m.onnx")
    keep_in_float32(path, NODES, onnx.TensorProto.FLOAT16)
    onnx.checker.check_model(path, full_check=True)
    with np.errstate(over="ignore"):
        for choice, expected in ((True, 1000), (False, -np.inf)):
            (y,) = ReferenceEvaluator(str(path)).run(None, {"x": np.float16([1000]), "choice": np.array(choice)})
            assert (y.dtype, y.item()) == (np.float16, expected)


def test_another_graph_is_refused_and_left_as_it_is(tmp_path):
    onnx.save(onnx.parser.parse_model(GRAPH.replace("root", "other")), path := tmp_path / "m.onnx")
    before = path.read_bytes()
    with pytest.raises(ValueError, match="has no node root"):
        keep_in_float32(path, NODES, onnx.TensorProto.FLOAT16)
    assert path.read_bytes() == before
