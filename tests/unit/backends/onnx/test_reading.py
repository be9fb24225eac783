import numpy as np
import onnx.parser
import onnxruntime
import pytest

import onnx
from torchparity.backends.onnx import reading
from torchparity.backends.onnx.layout import outline

GRAPH = """<ir_version: 8, opset_import: ["" : 17]>
graph (float[rows, 2] x, bool flag) => (float[rows, 2] y) <uint8[2] stored = {3, 5}, float scale = {0.5}> {
    weights = DequantizeLinear(stored, scale)
    shifted = Add(x, weights)
    y = If(flag) <
        then_branch = one () => (float[rows, 2] a) { a = Softmax<axis = 0>(shifted) },
        else_branch = other () => (float[rows, 2] b) { b = LeakyRelu<alpha = 0.25>(x) }
    >
}"""


def test_an_ort_file_is_read_as_the_model_that_it_was_made_from(tmp_path):
    onnx.save(onnx.parser.parse_model(GRAPH), tmp_path / "m.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    original = onnxruntime.InferenceSession(tmp_path / "m.onnx", options)
    found = outline(tmp_path / "m.ort")
    assert (found.inputs, found.outputs, found.is_quantised) == ({"x": [None, 2], "flag": None}, ["y"], True)
    again = onnxruntime.InferenceSession(reading.load(tmp_path / "m.ort").SerializeToString())
    for flag in (True, False):
        feeds = {"x": np.array([[1, -2], [3, 4], [-5, 6]], "float32"), "flag": np.array(flag)}
        assert np.array_equal(again.run(None, feeds), original.run(None, feeds))


def test_weights_outside_the_folder_are_not_read(tmp_path):
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    model.graph.initializer[0].external_data.add(key="location", value="../weights")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside its folder"):
        reading.load(tmp_path / "m.onnx")
    assert outline(tmp_path / "m.onnx").weight_files == []
