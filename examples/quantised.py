"""Check a quantised file. Run as a script, this writes float.onnx, int8.onnx and inputs.npz into the current folder.

python examples/quantised.py
torchparity check examples/quantised.py:build --onnx int8.onnx --data inputs.npz --require 'cosine>=0.99'
"""

import numpy as np
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic


def build():
    torch.manual_seed(0)  # A real target would load its weights here.
    layers = [torch.nn.Linear(32, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)]
    return torch.nn.Sequential(*layers).eval(), (torch.randn(16, 32),)


if __name__ == "__main__":
    model, example = build()
    torch.onnx.export(
        model, example, "float.onnx", dynamo=False, input_names=["input"], dynamic_axes={"input": {0: "batch"}}
    )
    quantize_dynamic("float.onnx", "int8.onnx", weight_type=QuantType.QUInt8)
    # An array for each argument of the model, with a row for each example. Use real inputs for a real model.
    np.savez("inputs.npz", input=torch.randn(256, 32).numpy())
