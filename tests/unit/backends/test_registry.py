import re

import pytest
import torch

from torchparity.backends import registry
from torchparity.common.errors import UsageError


@pytest.mark.parametrize(
    ("spec", "device", "words"),
    [
        ({"base": "inductr"}, "cpu", "Did you mean 'inductor'"),
        ({"base": "aoti"}, "cpu", "Did you mean 'aot-inductor'? Choose from: dynamo-onnx, torchscript-onnx, inductor"),
        ({"base": "aot_inductor"}, "cpu", "Did you mean 'aot-inductor'"),
        ({"base": "openvino"}, "cuda", "openvino runs on cpu, not on cuda"),
        ({"base": "openvino", "device": "CUP"}, "cpu", "Did you mean 'CPU'"),
        ({"base": "openvino", "properties": {"NO_SUCH": 1}}, "cpu", "NO_SUCH"),
        ({"base": "inductor", "mode": "fastest"}, "cpu", "fastest"),
        ({"base": "dynamo-onnx"}, "mps", "no execution provider is known"),
        ({"base": "dynamo-onnx", "providers": ["CPUExecutionProvidr"]}, "cpu", "Did you mean 'CPUExecutionProvider'"),
        ({"base": "dynamo-onnx", "providers": ["QNNExecutionProvider"]}, "cpu", "has no QNNExecutionProvider"),
        ({"base": "dynamo-onnx", "export_options": {"optimise": True}}, "cpu", "Did you mean 'optimize'"),
        ({"base": "dynamo-onnx", "export_options": {"do_constant_folding": False}}, "cpu", "would ignore it"),
        ({"base": "torchscript-onnx", "export_options": {"optimize": False}}, "cpu", "would ignore it"),
        ({"base": "dynamo-onnx", "export_options": {"opset_version": 17}}, "cpu", "base and opset"),
        ({"base": "dynamo-onnx", "session_options": {"enable_mem_patern": True}}, "cpu", "'enable_mem_pattern'"),
        ({"base": "dynamo-onnx", "session_options": {"execution_mode": "ORT_PARALEL"}}, "cpu", "'ORT_PARALLEL'"),
        ({"base": "dynamo-onnx", "session_options": {"intra_op_num_threads": "many"}}, "cpu", "cannot be 'many'"),
        ({"base": "math:pi"}, "cpu", "is no back end"),
    ],
)
def test_a_back_end_that_cannot_run_is_refused(spec, device, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        registry.preflight(registry.create(**spec), torch.device(device))
