"""The least that the quick bench could do: import, export and run its two models, one on each core.

It shares no code with torchparity, and checks nothing. ``bench_quick.py`` times it as the baseline.
"""

import multiprocessing
import tempfile
from typing import Any

import onnxruntime
import onnxscript  # noqa: F401 (imported once, before the fork)
import timm
import torch
from transformers import ElectraConfig, ElectraForQuestionAnswering

CALLS = 1 + 5  # one for accuracy, five for timing


def work(name: str) -> None:
    torch.set_num_threads(1)
    model: Any
    if name == "electra":
        model = ElectraForQuestionAnswering(ElectraConfig(use_cache=False, return_dict=False)).eval()
        inputs = {"input_ids": torch.randint(30_000, (1, 512)), "attention_mask": torch.ones(1, 512, dtype=torch.long)}
    else:
        model, inputs = timm.create_model(name).eval(), {"x": torch.randn(1, 3, 224, 224)}
    args = tuple(inputs.values())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for dynamo in (True, False):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            torch.onnx.export(
                model, args, f"{folder}/model.onnx", dynamo=dynamo, input_names=list(inputs), verbose=False
            )
            session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
            for _ in range(CALLS):
                model(*args)
                session.run(None, {key: value.numpy() for key, value in inputs.items()})


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(work, ["electra", "lcnet_050"], chunksize=1)
