"""Test a back end of your own. This one runs an exported graph in ONNX's reference evaluator.

torchparity bench --suite operators -k '^log[0-9]' --backend examples/my_backend.py:Backend
torchparity fuzz --backend examples/my_backend.py:Backend --programs 16
"""

import torch
from onnx.reference import ReferenceEvaluator


class Backend:
    def prepare(self, request):
        flat = request.flatten()  # The model, with positional tensors in and a tuple of tensors out
        path = str(request.folder / "model.onnx")
        torch.onnx.export(
            flat, flat.inputs, path, dynamo=False, input_names=flat.input_names, dynamic_axes=flat.dynamic_axes
        )
        evaluator = ReferenceEvaluator(path)

        def run(*tensors):
            feeds = {name: tensor.numpy() for name, tensor in zip(flat.input_names, tensors, strict=True)}
            return evaluator.run(None, feeds)

        return flat.restore(run)  # Back to the model's own arguments and outputs
